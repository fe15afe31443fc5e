"""Kernels whose iterations may collide on `state`, and a model in plain Python that says whether they do."""

import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from tests.fuzz.case import Statement

SIZE = 96


def _start(w, terms, table):
    parts = [f"{term} * {w.choose(4, 4, 8, 12, 24, 1, 0, -4, w.scalar_argument(w.choose(3, 4, 8)))}" for term in terms]
    text = " + ".join([*parts, str(w.choose(0, 0, 1, 24, 48))])
    twists = ["{}"] * 6 + ["({}) % 32", "({}) // 2", "({}) ^ 4", "({}) >> 1", "tile.minimum({}, 40)"]
    return f"{table}[i] * 8 + {text}" if table else w.choose(*twists).format(text)


def _access(w, start):
    size = w.choose(1, 3, 4, 4, 5)
    positions = f"({start}) + tile.arange({size})"
    mask = w.choose("", "", f", mask=tile.arange({size}) < {w.scalar_argument(w.choose(0, 2, 4))}")
    match w.weighted({"store": 5, "load": 2, "atomic": 2}):
        case "store":
            value = w.choose("i * 7 + j + 1", "i * 7 + j + 1", "5", "i // 2", positions)
            return f"tile.store(state.at[{positions}], {value}{mask})"
        case "load":
            return f"out[i, j] += tile.sum(tile.load(state.at[{positions}]{mask}))"
    return f"tile.atomic_add(state.at[{positions}], i + 1{mask})"


def colliding_kernel(w):
    """Writes the grid's body, and gives its header."""
    counts = w.choose(1, 2, 2, 3, 5), w.choose(1, 1, 2)
    w.array("state", "int64", (SIZE,), placement=w.choose("dense", "stepped"), name="state")
    w.array("out", "int64", counts, placement="dense", name="out")
    table = w.array("table", "int64", counts[:1], placement="dense") if w.chance(0.25) else None
    if w.chance(0.15):
        w.prelude.append(Statement(f"first = state[{w.choose(0, 4, 24, 95)}]", defines=("first",)))
        w.emit("out[i, j] += first")
    usual = _start(w, "ij", table)
    for _ in range(w.choose(1, 2, 2, 3)):
        match w.weighted({"plain": 5, "branch": 2, "loop": 2}):
            case "plain":
                w.emit(_access(w, usual if w.chance(0.6) else _start(w, "ij", table)))
            case "branch":
                test = w.choose("i == 0", "i == j", "i % 2 == 1", f"i + j < {w.scalar_argument(w.choose(1, 2))}")
                w.emit(f"if {test}:", body=(Statement(_access(w, _start(w, "ij", table))),))
            case "loop":
                trip_count = w.choose("i", "2", w.scalar_argument(w.choose(0, 1, 3)))
                w.emit(f"for t in range({trip_count}):", body=(Statement(_access(w, _start(w, "ijt", table))),))
    return f"for i, j in tile.grid({', '.join(str(w.scalar_argument(count)) for count in counts)}):"


def collides(case):
    """Run the source on stand-ins that list who touches each element, and how."""
    touches, now = defaultdict(list), SimpleNamespace(iteration=None, iterations=0)

    def touch(kind, positions, values=0, mask=True):
        for position, value, kept in np.broadcast(positions, values, mask):
            if kept and 0 <= position < SIZE:
                touches[position].append((now.iteration, kind, value))
        return 0

    def grid(*counts):
        for now.iteration in itertools.product(*map(range, counts)):
            now.iterations += 1
            yield now.iteration

    class State:
        at = type("At", (), {"__getitem__": lambda _, positions: positions})()

        def __getitem__(self, position):
            return touch("load", position)

    accesses = {
        kind: lambda *args, kind=kind, **mask: touch(kind, *args, **mask) for kind in ("load", "store", "atomic_add")
    }
    scope = {"tile": SimpleNamespace(grid=grid, arange=np.arange, sum=np.sum, minimum=min, **accesses)}
    exec("\n".join(statement.source() for statement in case.body), scope | case.arguments() | {"state": State()})
    pairs = (pair for each in touches.values() for pair in itertools.combinations(each, 2))
    rivals = ((a[1:], b[1:]) for a, b in pairs if a[0] != b[0] and now.iterations > 1)
    return any(a[0] != b[0] or (a[0] == "store" and a != b) for a, b in rivals)
