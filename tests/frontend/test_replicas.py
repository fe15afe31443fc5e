"""Replicas, turns, moving views and clusters, written in Python: right uses run, and wrong ones fail at their line."""

import inspect

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.diagnostics import Code


def halves(x, y):
    """Each replica adds its number to its half of every slot."""
    rows = tile.pipeline(2, x=((16, 64), x.dtype))
    tile.traversal(resident=1)
    with tile.role("loader", warps=1):
        for m in tile.grid(tile.tiles(x.shape[0], 16)):
            tile.copy_async(x.at[m, :], rows.acquire().x)
            rows.commit()
    with tile.role("adder", warps=2, replicas=2) as replica:
        own = tile.shared((8, 64), x.dtype)
        for m in tile.grid(tile.tiles(x.shape[0], 16)):
            own[...] = rows.wait().x[8 * replica : 8 * (replica + 1)][...] + replica
            rows.release()
            y[tile.span(m.start + 8 * replica, 8), :] = own[...]


def alternate(x, y):
    """A block's iterations go to its three replicas in turn."""
    rows = tile.pipeline(2, x=((4, 64), x.dtype))
    tile.traversal(resident=1)
    with tile.role("loader", warps=1):
        for m in tile.grid(tile.tiles(x.shape[0], 4)):
            tile.copy_async(x.at[m, :], rows.acquire().x)
            rows.commit()
    with tile.role("copier", warps=1, replicas=3) as replica:
        iteration = 0
        for m in tile.grid(tile.tiles(x.shape[0], 4)):
            if iteration == replica:
                tile.take_turn()
                slot = rows.wait()
                tile.pass_turn()
                y[m, :] = slot.x[...]
                rows.release()
            else:
                rows.skip(1)
            iteration = (iteration + 1) % 3


def shared_row(x, y):
    """Every block of a cluster adds the first rows to its own."""
    first = tile.pipeline(2, x=((16, 64), x.dtype))
    tile.traversal(resident=1, cluster=4)
    with tile.role("loader", warps=1):
        for m in tile.grid(tile.tiles(x.shape[0], 16)):
            tile.copy_async(x.at[tile.span(0 * m.start, 16), :], first.acquire().x, multicast=True)
            first.commit()
    with tile.role("adder", warps=4):
        for m in tile.grid(tile.tiles(x.shape[0], 16)):
            y[m, :] = x[m, :] + first.wait().x[...]
            first.release()


def arrays(rows):
    return place(integers((rows, 64), np.float32, bound=99)), blank((rows, 64), np.float32)


def test_replicas_split_a_slot_and_have_their_own_buffers(backend):
    x, y = arrays(100)
    backend.run(tile.kernel(halves), x, y)
    assert_holds(y, x + np.arange(100)[:, None] // 8 % 2)


@pytest.mark.parametrize("seed", range(3))
def test_replicas_skip_each_others_slots(backend, seed):
    x, y = arrays(4 * 700 if backend.name == "gpu" else 90)
    backend.run(tile.kernel(alternate, seed=seed), x, y)
    assert_holds(y, x)


def test_a_grid_that_does_not_divide_into_clusters(backend):
    x, y = arrays(16 * 9)
    backend.run(tile.kernel(shared_row), x, y)
    assert_holds(y, x + np.tile(x[:16], (9, 1)))


@pytest.mark.parametrize("function", [halves, alternate, shared_row])
def test_the_text_form_has_the_same_power(function):
    compiled = tile.kernel(function).compile("f32[M,64]", "f32[M,64]")
    assert tile.parse(compiled.scheduled_ir).compile().scheduled_ir == compiled.scheduled_ir


MISTAKES = {
    "view outside": (halves, "replicas=2", "replicas=3", Code.STRUCTURE, "part 2", "own[...] = "),
    "part outside": (
        halves,
        "8 * replica : 8 * (replica + 1)",
        "tile.span(m.start, 8)",
        Code.OUT_OF_BOUNDS,
        "outside",
        "own[...] = ",
    ),
    "slice that grows": (halves, "8 * replica :", ":", Code.INDEX, "constant size", "own[...] = "),
    "two traversals": (halves, "resident=1)", "); tile.traversal()", Code.STRUCTURE, "already", "traversal"),
    "skip of nothing": (alternate, "skip(1)", "skip(0)", Code.PROTOCOL, "another replica has taken", "rows.wait"),
    "skip of too much": (alternate, "skip(1)", "skip(2)", Code.PROTOCOL, "before any replica", "rows.wait"),
    "skip while holding": (alternate, "rows.release()", "rows.skip(0)", Code.PROTOCOL, "still held", "skip(0)"),
    "skip alone": (alternate, "replicas=3", "replicas=1", Code.STRUCTURE, "only one", "skip(1)"),
    "turn kept": (alternate, "tile.pass_turn()", "pass", Code.STRUCTURE, "no `pass_turn`", "take_turn"),
    "turn passed twice": (
        alternate,
        "y[m, :] = slot.x[...]",
        "tile.pass_turn( )",
        Code.PROTOCOL,
        "no `take_turn`",
        "turn( )",
    ),
    "multicast differs": (shared_row, "0 * m.start", "m.start", Code.PROTOCOL, "different memory", "multicast"),
    "cluster too large": (shared_row, "cluster=4", "cluster=17", Code.STRUCTURE, "from 1 to 16", "tile.grid"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(name):
    function, right, wrong, code, message, line = MISTAKES[name]
    source = inspect.getsource(function).replace(right, wrong)
    with pytest.raises(tile.Error) as raised:
        tile.from_source(source)(*arrays(160))
    found = raised.value.diagnostics[0]
    assert (found.code, message in found.message) == (code, True), found.message
    assert line in source.splitlines()[found.line - 1]


def test_a_turn_that_never_comes_is_a_deadlock():
    @tile.kernel
    def uneven(y):
        with tile.role("only", warps=1, replicas=2) as replica:
            for _ in tile.grid(1):
                for iteration in range(1 + 2 * replica):
                    tile.take_turn()
                    y[replica, iteration] = 1.0
                    tile.pass_turn()

    with pytest.raises(tile.Error, match=r"`only\[1\]` waits for the turn, which replica 0 has"):
        uneven(np.zeros((2, 3), np.float32))


def test_a_serial_kernel_has_no_traversal():
    @tile.kernel
    def serial(y):
        tile.traversal(resident=1)
        for i in tile.grid(y.shape[0]):
            y[i] = 1.0

    with pytest.raises(tile.Error, match="belongs to an explicit schedule"):
        serial(np.zeros(2, np.float32))


def test_warpgroups_take_turns(backend):
    @tile.kernel
    def increment(x, y):
        with tile.role("only", warps=8):
            for m in tile.grid(tile.tiles(x.shape[0], 16)):
                rows = x[m, :]
                tile.take_turn("warpgroups")
                rows += 1
                tile.pass_turn("warpgroups")
                y[m, :] = rows

    x, y = arrays(40)
    backend.run(increment, x, y)
    assert_holds(y, x + 1)
    assert increment.trace(x, y).count("among=warpgroups") == 2


@pytest.mark.parametrize(
    ("warps", "turn", "message"),
    [
        (6, ["pass_turn(among=warpgroups)"], "only whole warpgroups"),
        (8, ["store(y[m], 1.0)", "pass_turn(among=warpgroups)"], "`store` may wait for a warpgroup"),
        (8, ["for i in range(1) {", "pass_turn(among=warpgroups)", "}"], "must pass its turn in the block"),
    ],
)
def test_checking_refuses_a_turn_that_would_hang(warps, turn, message):
    body = "\n".join(["take_turn(among=warpgroups)", *turn])
    with pytest.raises(tile.Error, match=message):
        tile.parse(f"tile 1\nkernel k(y: f32[N]) {{\nrole only(warps={warps}) {{\ngrid m in N {{\n{body}\n}}\n}}\n}}")


@pytest.mark.parametrize("outside", [False, True])
def test_a_role_may_have_nothing_to_do_in_the_grid(backend, outside):
    @tile.kernel
    def increment(x, y):
        with tile.role("busy", warps=4):
            for m in tile.grid(tile.tiles(x.shape[0], 16)):
                y[m, :] = x[m, :] + 1
        with tile.role("idle", warps=4):
            if outside:
                tile.shared((8,), tile.float32)[...] = tile.zeros((8,), tile.float32)
            for _ in tile.grid(tile.tiles(x.shape[0], 16)):
                pass

    x, y = arrays(40)
    backend.run(increment, x, y)
    assert_holds(y, x + 1)
