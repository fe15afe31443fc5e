"""What a kernel calls as `tile.*`. Each function is built from the operations of the IR's table.

`__all__` alone decides which of the names imported here are public.
"""

# ruff: noqa: F403, F405

import tiledsl.frontend.library.random as random
from tiledsl.frontend.arguments import Const, choice
from tiledsl.frontend.arrays import Array, scratch
from tiledsl.frontend.checks import print
from tiledsl.frontend.library.arithmetic import *
from tiledsl.frontend.library.conversions import *
from tiledsl.frontend.library.creation import *
from tiledsl.frontend.library.dot import *
from tiledsl.frontend.library.memory import *
from tiledsl.frontend.library.reductions import *
from tiledsl.frontend.library.shapes import *
from tiledsl.frontend.library.sorting import *
from tiledsl.frontend.ranges import Span, grid, span, tiles, unroll
from tiledsl.frontend.schedules import *
from tiledsl.frontend.tiles import LIBRARY, Tile

absolute, matmul, mod = abs, dot, remainder

__all__ = [
    "Array", "Const", "Span", "Tile", "abs", "absolute", "add", "all", "any", "arange", "arctan2", "argmax", "argmin",
    "argsort", "asarray", "astype", "atomic_add", "atomic_and", "atomic_cas", "atomic_exchange", "atomic_max",
    "atomic_min", "atomic_or", "atomic_xor", "bitwise_and", "bitwise_or", "bitwise_xor", "broadcast_to", "cdiv",
    "ceil", "choice", "clip", "cluster_reduce", "concatenate", "copy_async", "cos", "cumprod", "cumsum", "divide",
    "divmod", "dot", "dot_async", "equal", "erf", "exp", "exp2", "expand_dims", "expm1", "eye", "finfo", "flip",
    "floor", "floor_divide", "fma", "fmax", "fmin", "full", "full_like", "gather", "greater", "greater_equal", "grid",
    "iinfo", "inline_ptx", "invert", "isfinite", "isinf", "isnan", "left_shift", "less", "less_equal", "load", "log",
    "log1p", "log2", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "matrix_transpose", "max",
    "maximum", "mean", "min", "minimum", "mod", "moveaxis", "multiply", "negative", "not_equal", "ones", "ones_like",
    "pack", "pass_turn", "pipeline", "positive", "power", "print", "prod", "random", "ravel", "ready", "reduce",
    "remainder", "repeat", "reshape", "right_shift", "rint", "role", "roll", "rsqrt", "scan", "scatter", "scratch",
    "shared", "sigmoid", "sign", "sin", "sort", "span", "split", "sqrt", "square", "squeeze", "stack", "store",
    "subtract", "sum", "swapaxes", "take_along_axis", "take_turn", "tan", "tanh", "tiles", "topk", "transpose",
    "traversal", "tril", "triu", "trunc", "unpack", "unroll", "where", "zeros", "zeros_like",
]  # fmt: skip

# `x[...]` and `x.view` have no `tile.*` spelling.
LIBRARY.update({name: globals()[name] for name in __all__}, subscript=subscript, view=view)
