"""`tile.cluster_reduce` in hand-written schedules: right uses run, and wrong ones fail at their line."""

import numpy as np
import pytest

import tiledsl as tile
from tests.verifier.kernels import check
from tiledsl.diagnostics import Code

UFUNCS = {"add": np.add, "mul": np.multiply, "minimum": np.minimum, "maximum": np.maximum}


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


@tile.kernel
def combine(x, y, kind: tile.Const[str], parts: tile.Const[int]):
    """Each of four blocks loads one plane. It gets all of their combination, or its own columns."""
    tile.traversal(cluster=4, resident=1)
    for m, block in tile.grid(x.shape[0], 4):
        y[m, block] = tile.cluster_reduce(x[m, block], kind, parts, axis=-1)


@pytest.mark.parametrize(
    ("kind", "parts", "dtype"),
    [("add", 1, np.float32), ("mul", 4, np.int32), ("minimum", 1, np.int64), ("maximum", 4, np.float32)],
)
def test_blocks_combine_their_tiles(backend, kind, parts, dtype):
    x, y = numbers(3, 4, 8, 32, dtype=dtype), np.full((3, 4, 8, 32 // parts), 99, dtype)
    backend.run(combine, x, y, kind=kind, parts=parts)
    shares = np.split(UFUNCS[kind].reduce(x, axis=1), parts, axis=-1)
    np.testing.assert_array_equal(y, np.stack(shares * (4 // parts), axis=1))


def test_the_blocks_may_be_counted_in_tiles():
    @tile.kernel
    def less_the_sum(x, y):
        tile.traversal(cluster=2)
        for m, n in tile.grid(x.shape[0], tile.tiles(100, 64)):
            y[m, n] = x[m, n] - tile.cluster_reduce(x[m, n].sum())

    less_the_sum(x := numbers(3, 100), y := np.zeros_like(x))
    np.testing.assert_array_equal(y, x - x.sum(axis=1, keepdims=True))


@tile.kernel
def centre(x, y):
    """Two blocks each hold half of a row, which a loader brings."""
    halves = tile.pipeline(2, x=((64,), x.dtype))
    tile.traversal(cluster=2)
    with tile.role("loader", warps=1):
        for m, block in tile.grid(x.shape[0], 2):
            tile.copy_async(x.at[m, tile.span(64 * block, 64)], halves.acquire().x)
            halves.commit()
    with tile.role("math", warps=2):
        for m, block in tile.grid(x.shape[0], 2):
            half = halves.wait().x[...]
            halves.release()
            y[m, tile.span(64 * block, 64)] = half - tile.cluster_reduce(half.sum()) / 128


def test_a_scalar_beside_a_pipeline_and_through_ir_text(backend):
    x = numbers(3, 128)
    for kernel in centre, tile.parse(centre.trace(x, x.copy())):
        backend.run(kernel, x, y := np.zeros_like(x))
        np.testing.assert_array_equal(y, x - x.mean(axis=1, keepdims=True))


SOURCE = """
import tiledsl as tile

def kernel(x, y, z):
    p = tile.pipeline(2, x=((32,), x.dtype))
    tile.traversal({traversal})
    with tile.role("first", warps=1, replicas={replicas}):
        {before}
        for m, block in tile.grid(x.shape[0], {count}):
            {body}
    with tile.role("second", warps=1):
        for m, block in tile.grid(x.shape[0], {count}):
            {second}
"""
RIGHT = {
    "traversal": "cluster=2",
    "replicas": 1,
    "before": "pass",
    "count": 2,
    "body": "y[m, block] = tile.cluster_reduce(x[m, block])",
    "second": "z[m, block] = 0",
}
TYPES = ["f32[M,2,32]"] * 3
MULTICAST = "tile.copy_async(x.at[m, 0], p.acquire().x, multicast=True); p.commit(); p.wait(); p.release()"


def written(**changes):
    source = SOURCE.format(**RIGHT | changes)
    line = next(n for n, text in enumerate(source.split("\n"), 1) if "cluster_reduce" in text)
    return tile.from_source(source), line


def test_the_kernel_that_the_mistakes_start_from_is_proved():
    assert check(written()[0].trace(*TYPES))[1]["clusters"].verdict == "proved"
    assert written()[0].compile(*TYPES).plan.traversal.cluster == 2


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"traversal": ""}, Code.STRUCTURE, "inside a grid whose traversal has clusters"),
        ({"before": "t = tile.cluster_reduce(x[0, 0])", "body": "y[m, block] = t"}, Code.STRUCTURE, "inside a grid"),
        ({"count": 4}, Code.STRUCTURE, "axis 1 of the grid to count up to 2"),
        ({"count": "y.shape[0]"}, Code.STRUCTURE, "axis 1 of the grid to count up to 2"),
        ({"traversal": "cluster=2, reverse=1"}, Code.STRUCTURE, "axis 1 of the grid to count up to 2"),
        ({"body": "y[m, block, :8] = tile.cluster_reduce(x[m, 0], parts=4)"}, Code.STRUCTURE, "1, or the 2 blocks"),
        ({"replicas": 2}, Code.STRUCTURE, "cannot have replicas"),
        ({"second": RIGHT["body"]}, Code.STRUCTURE, "only one role"),
        ({"second": MULTICAST}, Code.STRUCTURE, "cannot multicast"),
        ({"body": "tile.cluster_reduce(x[m, 0], 'sum')"}, Code.OPERANDS, "minimum"),
        ({"body": "tile.cluster_reduce(x[m, 0].astype(tile.float16))"}, Code.DTYPE, "32 or 64 bits"),
        ({"body": "tile.cluster_reduce(x[m, 0, :3], parts=2)"}, Code.SHAPE, "2 equal parts"),
        ({"body": "tile.cluster_reduce(x[m, 0], axis=1)"}, Code.SHAPE, "axis 1 is out of range"),
    ],
)
def test_mistakes(changes, code, message):
    kernel, line = written(**changes)
    with pytest.raises(tile.Error) as caught:
        kernel.compile(*TYPES)
    first = caught.value.diagnostics[0]
    assert (first.code, first.line) == (code, line) and message in first.message


@pytest.mark.parametrize("head", ["if block == 0:", "for _ in range(block + 1):"])
def test_blocks_that_reach_it_unequally_often_are_refuted(head):
    kernel, _ = written(body=f"{head} {RIGHT['body']}")
    report = check(kernel.trace(*TYPES))[1]
    assert report["clusters"].verdict == "refuted" and report["clusters"].witness
    with pytest.raises(tile.Error) as caught:
        kernel.compile(*TYPES)
    assert caught.value.diagnostics[0].code == Code.DEADLOCK


def test_a_branch_that_the_whole_cluster_takes_is_proved():
    kernel, _ = written(body=f"if m % 2: {RIGHT['body']}")
    assert check(kernel.trace(*TYPES))[1]["clusters"].verdict == "proved"
