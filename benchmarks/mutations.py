"""Every small mistake of some common kinds that can be made in a kernel's source."""

import ast
import copy
import inspect
from typing import NamedTuple

_OPPOSITES = {"maximum": "minimum", "minimum": "maximum", "max": "min", "min": "max", "sum": "max", "exp": "exp2"}
_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
_COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.LtE}
_SWAPS = {".start": ".stop", ".stop": ".start", ".shape[0]": ".shape[1]", ".shape[1]": ".shape[0]"}


class Mutation(NamedTuple):
    kind: str
    change: str
    source: str


def mutations(function):
    tree = ast.parse(inspect.getsource(function))
    arrays = {argument.arg for argument in tree.body[0].args.args}
    sums = {node.value for node in ast.walk(tree) if _accumulates(node)}
    fixed = {part for node in ast.walk(tree) if isinstance(node, ast.Assert) for part in ast.walk(node)}
    seen = {ast.unparse(tree)}
    for node in ast.walk(tree):
        if not isinstance(node, ast.expr) or node in fixed:
            continue
        changes = [*_bounds(node), *_masks(node), *_indices(node, arrays), *_arithmetic(node)]
        if node in sums:
            rounded = f"({ast.unparse(node)}).astype(tile.{{}}).astype(tile.float32)"
            changes += [("precision", rounded.format(dtype)) for dtype in ("bfloat16", "float16")]
        for kind, text in changes:
            source = ast.unparse(copy.deepcopy(tree, {id(node): ast.parse(text, mode="eval").body}))
            if source not in seen:
                seen.add(source)
                yield Mutation(kind, f"line {node.lineno}: {ast.unparse(node)} -> {text}", source)


def _accumulates(node):
    if not (isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add)):
        return False
    return ast.unparse(node.targets[0]) in map(ast.unparse, ast.walk(node.value.left))


def _called(node):
    return ast.unparse(node.func).removeprefix("tile.") if isinstance(node, ast.Call) else None


def _bounds(node):
    if _called(node) == "tiles":
        start, stop, size = (f"({part})" for part in ["0", *map(ast.unparse, node.args)][-3:])
        stops = [f"{stop} - 1", f"{stop} + 1", f"{stop} // {size} * {size}", f"min({stop}, {start} + 8 * {size})"]
        ranges = [f"{start} + 1, {stop}", f"{start} + {size}, {stop}", *(f"{start}, {each}" for each in stops)]
        yield from (("bounds", f"tile.tiles({each}, {size})") for each in ranges)
        yield from (("bounds", f"tile.tiles({start}, {stop}, {size}, step={size} {step} 1)") for step in "+-")
    for old, new in _SWAPS.items():
        if isinstance(node, ast.Attribute | ast.Subscript) and (text := ast.unparse(node)).endswith(old):
            yield "bounds", text.removesuffix(old) + new


def _masks(node):
    if _called(node) == "where":
        condition, chosen, other = map(ast.unparse, node.args)
        yield "masks", chosen
        yield "masks", f"tile.where(~({condition}), {chosen}, {other})"
        yield "masks", f"tile.where({condition}, {chosen}, {0.0 if 'inf' in other else 1.0})"
    if _called(node) in ("load", "store"):
        yield "masks", ast.unparse(ast.Call(node.func, node.args, []))
    if isinstance(node, ast.Compare):
        yield "masks", ast.unparse(ast.Compare(node.left, [_COMPARISONS[type(node.ops[0])]()], node.comparators))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (("masks", ast.unparse(side)) for side in (node.left, node.right))


def _indices(node, arrays):
    if isinstance(node, ast.Attribute) and node.attr == "T":
        yield "indices", ast.unparse(node.value)
    if not isinstance(node, ast.Subscript):
        return
    base = ast.unparse(node.value)
    indices = list(map(ast.unparse, node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]))
    if len(indices) == 2:
        yield "indices", f"({base})[{indices[1]}, {indices[0]}]"
    if base.removesuffix(".at") not in arrays:
        return
    for axis, index in enumerate(indices):
        # Only a span or only an integer takes each of these, and the others do not trace.
        spans = (f"tile.span({start}, ({index}).size)" for start in ("0", f"({index}).start + 1", f"({index}).number"))
        for other in (*spans, f"{index} + 1", f"{index} * 0") if index != ":" else ():
            yield "indices", f"{base}[{', '.join([*indices[:axis], other, *indices[axis + 1 :]])}]"


def _arithmetic(node):
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        yield from (("missing term or rescale", ast.unparse(side)) for side in (node.left, node.right))
        yield "operators and constants", ast.unparse(ast.BinOp(node.left, _OPERATORS[type(node.op)](), node.right))
    if (name := _called(node)) in _OPPOSITES and ast.unparse(node).startswith("tile."):
        yield "operators and constants", ast.unparse(node).replace(name, _OPPOSITES[name], 1)
    if _called(node) in ("full", "zeros"):
        yield (
            "operators and constants",
            f"tile.full({ast.unparse(node.args[0])}, {int(name == 'zeros')}, {ast.unparse(node.args[-1])})",
        )
    if isinstance(node, ast.Constant) and isinstance(node.value, float) and 0 < node.value < 100:
        yield "operators and constants", repr(node.value * (1.0625 if node.value > 0.01 else 10))
