"""Help for the exceptions that Python raises in a kernel, many of which come from Triton's or torch's spellings."""

from __future__ import annotations

import difflib
import inspect
import re
import traceback
from types import ModuleType
from typing import Any

import tiledsl.frontend.library as library
from tiledsl.frontend.arrays import Array, Ref
from tiledsl.frontend.ranges import Span
from tiledsl.frontend.schedules import Buffer, Future
from tiledsl.frontend.tiles import Tile
from tiledsl.ir.dtypes import DType


def _by_word(table: dict[str, str]) -> dict[str, str]:
    return {word: help for words, help in table.items() for word in words.split()}


_NAMES = _by_word(
    {
        "program_id num_programs": "the grid is a loop in the kernel, as in `for i in tile.grid(count)`",
        "jit": "a kernel is marked `@tile.kernel`, and a helper `@tile.function`",
        "autotune": "give a constant `tile.choice(...)`, and call `kernel.tune`",
        "constexpr": "annotate the parameter as `tile.Const[int]`",
        "range": "use Python's `range`, or `tile.tiles`",
        "static_range": "use `tile.unroll(range(...))`",
        "static_assert device_assert assume multiple_of max_contiguous": "use `assert`",
        "static_print device_print": "use `print`",
        "debug_barrier": "leave it out: within an iteration, memory operations take effect in source order",
        "make_block_ptr make_tensor_descriptor advance": "index the array with spans, from `tile.tiles` or `tile.span`",
        "stride strides data_ptr": "index the array by its axes, as in `x[m, n]`; any strides work",
        "next_power_of_2": "leave it out: a tile's sizes need not be powers of two",
        "math extra libdevice": "the maths functions are in `tile` itself, as in `tile.exp2`",
        "inline_asm_elementwise": "use `tile.inline_ptx`",
        "to cast float half": "convert a tile with `.astype(dtype)`",
        "type element_ty": "the dtype of an array or a tile is its `.dtype`",
        "numel": "use `.size`",
        "int1": "use `tile.bool_`",
        "clamp": "use `tile.clip`",
        "trans permute": "use `.T` or `.transpose(...)`",
        "unsqueeze": "index with `None`",
        "cat": "use `tile.concatenate`",
        "join": "use `tile.stack((a, b), axis=-1)`",
        "interleave": "use `tile.stack((a, b), axis=-1)`, and reshape it",
        "associative_scan": "use `tile.scan(fn, tiles, axis)`",
        "atomic_xchg": "use `tile.atomic_exchange`",
        "rand randn randint": "use `tile.random.uniform`, `tile.random.normal` or `tile.random.bits`",
    }
)
_KEYWORDS = _by_word(
    {
        "other padding_option": "use `fill=`",
        "keep_dims keepdim": "use `keepdims=`",
        "dim": "use `axis=`",
        "sem": "use `order=`",
        "bitcast": "use `.view(dtype)`",
        "return_indices": "use `tile.argmax` or `tile.argmin` for the positions",
        "allow_tf32 input_precision": 'use `precision="tf32"`, or leave it out for true float32',
        "out_dtype": "convert the result with `.astype`",
        "boundary_check": "leave it out: bounds are always checked",
        "cache_modifier eviction_policy": "leave it out: there are no cache hints",
        "num_stages": "leave it out, or use `kernel.with_options(stages=...)`",
    }
)
_WRONG_CALL = re.compile(r"(\w+)\(\) (?:got an unexpected keyword argument '(\w+)'|got multiple|takes|missing)")


def help_for(fault: Exception) -> str | None:
    if isinstance(fault, AttributeError) and fault.name and (help := _missing(fault.obj, fault.name)):
        return help
    if isinstance(fault, TypeError) and (call := _WRONG_CALL.match(str(fault))):
        return _wrong_call(fault, call[1], call[2])
    kinds: list[Any] = [Array, Ref, Span, Buffer, Future]
    misused = [kind for kind in kinds if f"'{kind.__name__}'" in str(fault)]
    return misused[0].AS_TILE if misused and isinstance(fault, TypeError | AttributeError) else None


def _missing(owner: object, name: str) -> str | None:
    is_package = isinstance(owner, ModuleType) and owner.__name__ == "tiledsl"
    if name in _NAMES and (is_package or isinstance(owner, Tile | Array | DType)):
        return _NAMES[name]
    if isinstance(owner, Tile) and name in library.__all__:
        return f"use the function `tile.{name}`"
    if isinstance(owner, ModuleType | Tile):
        close = difflib.get_close_matches(name, [known for known in dir(owner) if known[0] != "_"], 1, 0.75)
        return f"did you mean `{close[0]}`?" if close else None
    return None


def _wrong_call(fault: TypeError, name: str, keyword: str | None) -> str | None:
    function = getattr(library, name) if name in library.__all__ else None
    *_, (caller, _) = traceback.walk_tb(fault.__traceback__)
    wrapped = getattr(function, "__wrapped__", None)
    # The user's own function may have the name of one of ours.
    if name != "range" and (function is None or caller.f_globals.get(name, function) not in (function, wrapped)):
        return None
    if keyword in _KEYWORDS:
        return _KEYWORDS[keyword]
    if not inspect.isfunction(function):
        return None
    parameters = [
        "x, index" if parameter.name == "place" else str(parameter.replace(annotation=parameter.empty))
        for parameter in inspect.signature(function).parameters.values()
    ]
    return f"it is `tile.{name}({', '.join(parameters)})`"
