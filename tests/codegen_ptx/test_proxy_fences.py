"""Fences whose absence a GPU shows only once in a while. The emulator reports a race when one is taken out."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.diagnostics import Code
from tiledsl.runtime import host
from tiledsl.runtime.interop import read_array


@tile.kernel
def column_sums(x, out):
    for n in tile.grid(tile.tiles(x.shape[1], 64)):
        total = tile.zeros((32, 64), tile.float32)
        for m in tile.tiles(x.shape[0], 32):
            total += x[m, n]
        out[0:32, n] = total


@pytest.mark.parametrize(
    ("options", "fence"),
    [
        ({"stages": 2, "roles": 2}, "fence.proxy.async.shared::cta;"),
        ({"split": 2, "persistent": True}, "fence.acquire.sync_restrict::shared::cluster.cluster;"),
        ({"split": 2, "persistent": True}, "fence.release.sync_restrict::shared::cta.cluster;"),
    ],
    ids=["reads before a refill by TMA", "a full DSMEM buffer", "a free DSMEM buffer"],
)
def test_a_fence_is_there_and_needed(options, fence):
    x, out = place(integers((128, 640), np.float32)), blank((32, 640), np.float32)
    compiled = column_sums.with_options(**options).compile(x, out)
    arguments = {"x": read_array(x, "x"), "out": read_array(out, "out")}
    host.emulate(compiled._description, compiled.ptx, arguments, seed=0)
    assert_holds(out, x.reshape(4, 32, 640).sum(0))
    without = "\n".join(line for line in compiled.ptx.splitlines() if fence not in line)
    with pytest.raises(tile.Error) as raised:
        host.emulate(compiled._description, without, arguments, seed=0)
    assert raised.value.diagnostics[0].code == Code.RACE


@pytest.mark.parametrize(("order", "fences"), [("read read release release", 1), ("read release read release", 2)])
def test_a_release_shares_a_fence_that_follows_its_reads(order, fences):
    @tile.kernel
    def add(x, y, out):
        pipelines = [tile.pipeline(2, rows=((32, 64), x.dtype)) for _ in range(2)]
        with tile.role("loader", warps=1):
            for m in tile.grid(tile.tiles(x.shape[0], 32)):
                for pipeline, source in zip(pipelines, (x, y), strict=True):
                    tile.copy_async(source.at[m, 0:64], pipeline.acquire().rows)
                    pipeline.commit()
        with tile.role("adder", warps=4):
            for m in tile.grid(tile.tiles(x.shape[0], 32)):
                total = pipelines[0].wait().rows[...]
                if order.startswith("read release"):
                    pipelines[0].release()
                total += pipelines[1].wait().rows[...]
                if order.endswith("release release"):
                    pipelines[0].release()
                pipelines[1].release()
                out[m, 0:64] = total
        tile.traversal(resident=1)

    x, y = (place(integers((640, 64), np.float32)) for _ in range(2))
    add.with_options(backend="emulator")(x, y, out := blank((640, 64), np.float32))
    assert_holds(out, x + y)
    assert add.compile(x, y, out).ptx.count("fence.proxy.async") == fences
