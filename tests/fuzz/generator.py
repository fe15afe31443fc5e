"""A random well-typed kernel, with its arguments and its constraints, as a pure function of a seed."""

import math
import re
from functools import partial

from tests.fuzz import arithmetic, control, memory, products
from tests.fuzz.case import Case, Statement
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


def generate(seed, checked=False):
    """With `checked`, the kernel asserts that each variable is a whole number within the bound that was derived."""
    w = Writer(seed, checked)
    sizes, w.most_elements = w.weighted(_PALETTES)
    w.palette = w.random.sample(sizes, 3)
    w.budget = w.random.randint(3, 11)
    with control.block(w) as body:
        header = _grid(w)
        while w.budget > 0:
            _fill(w, 1)
        for variable in body.variables:
            if variable.text in w.unread or w.chance(0.1):
                memory.observe(w, variable)
        for shape, name in w.checksums.items():
            memory.store(w, Expression(name, "int32", shape, 1))
    statements = (*w.prelude, Statement(header, tuple(body.statements)))
    options, has_dot = _constraints(w), re.search(r" @ |tile\.dot\(", statements[-1].source())
    if has_dot and w.chance(1 / 3):
        options = {"plan": tuple(name for name, share in _PLAN_CHANGES.items() if w.chance(share))}
    return Case(seed, statements, w.parameters | w.sizes, options)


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
        may_loop = may_nest and w.trips <= 8
        inside_loop = any(scope.trips for scope in w.scopes)
        statements = {
            memory.load: 2,
            memory.gather: 1,
            memory.read_back: 2,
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
            products.dot: 4,
            control.assign: 2 * (len(w.scopes) > 1),
            control.jump: 2.5 if inside_loop else 0.3,
            partial(control.branch, fill=_fill): 2.5 * may_nest,
            partial(control.loop, fill=_fill): 4 * may_loop,
            partial(products.dot_loop, fill=_fill): 5 * may_loop,
            partial(products.attention_loop, fill=_fill): 1.5 * (may_loop and w.budget > 0),
        }
        w.weighted(statements)(w)


def _constraints(w):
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
    return chosen | {name: value for name, value in (("cluster", 2), ("roles", 3)) if w.chance(0.12)}
