"""A random well-typed kernel, with its arguments and its constraints, as a pure function of a seed."""

import math
import re
from functools import partial

from tests.fuzz import arithmetic, control, loops, memory, operands, products
from tests.fuzz.case import Case, Statement
from tests.fuzz.collisions import colliding_kernel
from tests.fuzz.extremes import extreme_kernel
from tests.fuzz.large_tiles import kernel_of_large_tiles
from tests.fuzz.rewrites import rewritten_kernel
from tests.fuzz.values import Expression
from tests.fuzz.writer import Writer

# The sizes that a kernel draws on, and the most elements of a tile. Compiling takes longer the more a thread holds.
_PALETTES = {
    ((64, 16, 16, 8), 1024): 5,
    ((64, 32, 16), 1024): 3,
    ((64, 32, 16), 4096): 1,
    ((128, 64, 32, 16), 8192): 0.3,
    ((32, 16, 16, 8, 4), 512): 5,
    ((64, 48, 24, 16, 40), 2048): 1,
    ((1, 2, 3, 5, 7, 12, 17, 20, 33), 512): 6,
    ((65, 31, 16, 9, 96), 2048): 0.5,
}
# What `plans.random_plan` may do to the compiler's own plan, and how often.
_PLAN_CHANGES = {"structure": 0.85, "depths": 0.5, "turns": 0.4, "traversal": 0.6, "times": 0.6}
# Rows that a cluster shares evenly, unevenly, and with some blocks left empty.
_ROW_LENGTHS = (20, 64, 96, 100, 250, 256, 384, 512, 1001)
_SPLITS = (2, 2, 3, 4, 4, 8)


def _anything(w):
    return _constraints(w)


def _awkward_products(w):
    """Dots over pages, windows and packed integers, whose results are scattered, masked and cut short."""
    w.awkwardness, w.budget = 0.65, w.budget // 2
    w.weighted({products.dot_loop: 3, products.attention_loop: 1})(w, _nothing)
    return _constraints(w)


def _alternating_products(w):
    w.awkwardness, w.budget = 0.2, w.budget // 2
    w.weighted({products.dot_loop: 3, products.attention_loop: 1})(w, w.choose(_nothing, _fill))
    return _constraints(w, without=("roles", "warps")) | {"persistent": True, "replicas": 2}


def _split_sum(w):
    """One loop that only accumulates, and then anything that is not a loop."""
    w.awkwardness, w.may_loop = 0.25, False
    w.weighted({products.dot_loop: 2, loops.summing_loop: 1})(w, _nothing)
    w.budget = w.random.randint(0, 4)
    return _constraints(w, without=("cluster",)) | {"split": w.choose(*_SPLITS)}


def _split_rows(w):
    length = w.choose(*_ROW_LENGTHS)
    w.may_dot, w.most_elements = False, 2 * length
    w.shapes = w.choose([(length,)], [(length,), (w.choose(1, 2, 3), length)], [(length, 2)])
    for statement in memory.load, arithmetic.reduction, w.choose(arithmetic.binary, memory.update_in_place):
        statement(w)
    return _constraints(w, without=("cluster",)) | {"split": w.choose(*_SPLITS)}


def _loading_ahead(w):
    w.may_dot = False
    loops.streaming_loop(w, _fill)
    return _constraints(w, without=("stages", "roles"))


def _nothing(w, count):
    pass


# A theme starts the body of the grid in a way that some pass looks for, and gives the constraints.
_THEMES = {
    _anything: 6,
    _awkward_products: 4,
    _alternating_products: 1.5,
    _split_sum: 3.5,
    _split_rows: 3,
    _loading_ahead: 2,
}
_PALETTES_BY_THEME = {
    _awkward_products: {((64, 32, 32, 16), 2048): 3, ((64, 48, 24, 16, 40), 2048): 1, ((32, 16, 16, 8), 1024): 2},
    _split_rows: {((1, 2, 3, 4), 512): 1},
}


FAMILIES = {"whole numbers": 5, "extremes": 3.5, "collisions": 1.5, "rewrites": 2, "large tiles": 0}
"""How often each is drawn. Large tiles take seconds, so they must be asked for."""


_WRITERS = {
    "extremes": extreme_kernel,
    "collisions": colliding_kernel,
    "rewrites": rewritten_kernel,
    "large tiles": kernel_of_large_tiles,
}


def generate(seed, checked=False, family=None):
    """With `checked`, the kernel asserts that each variable is a whole number within the bound that was derived."""
    w = Writer(seed, checked)
    drawn = w.weighted(FAMILIES)
    if (family := family or drawn) == "whole numbers":
        return _whole_numbers(w)
    with w.scope() as body:
        header = _WRITERS[family](w)
    options = {"warps": w.choose(1, 1, 2, 4)} if family in ("extremes", "collisions") else {}
    if family == "large tiles" and w.chance(0.6):
        options = {"plan": ("structure", *(name for name in ("depths", "traversal", "times") if w.chance(0.4)))}
    return Case(seed, (*w.prelude, Statement(header, tuple(body.statements))), w.parameters, options, family)


def _whole_numbers(w):
    theme = w.weighted(_THEMES)
    sizes, w.most_elements = w.weighted(_PALETTES_BY_THEME.get(theme, _PALETTES))
    w.palette = w.random.sample(sizes, 3)
    w.budget = w.random.randint(3, 11)
    with control.block(w) as body:
        header = _grid(w)
        options = theme(w)
        while w.budget > 0:
            _fill(w, 1)
        for variable in body.variables:
            if variable.text in w.unread or w.chance(0.1):
                memory.observe(w, variable)
        for shape, name in w.checksums.items():
            memory.store(w, Expression(name, "int32", shape, 1))
    statements = (*w.prelude, Statement(header, tuple(body.statements)))
    if has_dot(statements[-1].source()) and options.keys().isdisjoint(("split", "replicas")) and w.chance(1 / 3):
        options = {"plan": tuple(name for name, share in _PLAN_CHANGES.items() if w.chance(share))}
    return Case(w.seed, statements, w.parameters | w.sizes, options)


def has_dot(source):
    return re.search(r" @ |tile\.dot\(", source)


def _grid(w):
    names, ranges, scope = [], [], w.scopes[0]
    for kind in w.weighted({"c": 2, "s": 4, "cs": 2, "ss": 3, "cc": 0.5, "css": 0.5}):
        count = w.choose(1, 2, 2, 3) if names else w.weighted({0: 0.1, 1: 2, 2: 3, 3: 2, 4: 1, 7: 1})
        count = min(count, 8 // max(math.prod(w.grid_counts), 1))
        names.append(w.name("i" if kind == "c" else "m"))
        if kind == "c":
            text, axis = w.scalar_argument(count).text, Expression(names[-1], "int64", (), max(count, 1))
            scope.readable.append(axis)
        else:
            text, axis = control.tiles_range(w, names[-1], max(w.size(), w.size()), count)
            scope.spans.append(axis)
            scope.readable.append(Expression(f"{axis.name}.number", "int64", (), max(count, 1)))
        ranges.append(text)
        w.grid.append(axis)
        w.grid_counts.append(count)
    return f"for {', '.join(names)} in tile.grid({', '.join(ranges)}):"


def _fill(w, count):
    """Write `count` random statements, with whatever they need."""
    for _ in range(count):
        may_nest = w.budget > -6 and len(w.scopes) < 4
        may_loop = may_nest and w.may_loop and w.trip_count <= 8
        inside_loop = any(scope.trip_count for scope in w.scopes)
        statements = {
            memory.load: 2,
            memory.gather: 1,
            memory.read_back: 2,
            memory.update_in_place: 1,
            operands.unpack: 0.7,
            operands.narrow: 1,
            memory.shared_atomic: 1.5,
            memory.private_atomic: 0.7,
            arithmetic.create: 0.5,
            arithmetic.binary: 5,
            arithmetic.unary: 4,
            arithmetic.scalar: 1,
            arithmetic.reduction: 4,
            arithmetic.scan: 1.5,
            arithmetic.order: 0.3,
            arithmetic.rearrange: 6,
            products.dot: 4 * w.may_dot,
            control.assign: 2 * (len(w.scopes) > 1),
            control.jump: 2.5 if inside_loop else 0.3,
            partial(control.branch, fill=_fill): 2.5 * may_nest,
            partial(control.loop, fill=_fill): 4 * may_loop,
            partial(products.dot_loop, fill=_fill): 5 * (may_loop and w.may_dot),
            partial(loops.streaming_loop, fill=_fill): 1.5 * may_loop,
            partial(products.attention_loop, fill=_fill): 1.5 * (may_loop and w.may_dot and w.budget > 0),
        }
        w.weighted(statements)(w)


def _constraints(w, without=()):
    # One warp would hold a large tile in hundreds of registers, which only makes compiling slow.
    small = w.most_elements <= 512
    choices = {
        "stages": w.choose(1, 2, 3, 4, 5),
        "warps": w.choose(1, 2, 4, 8) if small else w.choose(4, 4, 8),
        "persistent": w.chance(0.7),
        "roles": w.choose(1, 2),
        "overlap": w.chance(0.5),
    }
    chosen = {name: value for name, value in choices.items() if w.chance(0.35)}
    chosen |= {name: value for name, value in (("cluster", 2), ("roles", 3)) if w.chance(0.12)}
    return {name: value for name, value in chosen.items() if name not in without}
