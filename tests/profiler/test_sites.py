"""A kernel with timestamps does what it did before, and its log tells what each role did."""

import functools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import tiledsl as tile
from examples.attention import attention
from examples.attention_backward import backward
from examples.matmul import matmul
from tests.profiler.kernels import accumulate, exact_matmul, matmul_arrays, rows_of
from tiledsl.diagnostics import Code
from tiledsl.ir.text import print_kernel
from tiledsl.profiler.log import read_tracks
from tiledsl.profiler.sites import instrument
from tiledsl.profiler.summary import summarise

HEADS = "bf16[B,H,S,128]"
SMALL = {"BM": 64, "BN": 64}
on_the_cpu = pytest.mark.parametrize("backend_name", ["scheduled", "emulator"])


@functools.cache
def stamped(scheduled, blocks, records):
    instrumented = instrument(scheduled, blocks, records)
    return instrumented, tile.parse(print_kernel(instrumented.kernel))


def run(compiled, arrays, backend="emulator", blocks=8, records=256):
    instrumented, kernel = stamped(compiled._scheduled, blocks, records)
    log = np.zeros(np.prod(instrumented.log_shape), np.uint64)
    kernel.with_options(backend=backend)(*arrays, log)
    tracks = list(read_tracks(log, instrumented))
    return tracks, {role.name: role for role in summarise(tracks, instrumented.sites, compiled.plan)}


@on_the_cpu
def test_every_wait_and_iteration_of_a_matmul_is_counted(backend_name):
    a, b, c = matmul_arrays(128, 128, 5 * 64)
    compiled = matmul.compile(a, b, c, **SMALL)
    tracks, roles = run(compiled, (a, b, c), backend_name)
    np.testing.assert_array_equal(c, exact_matmul(a, b))
    rows = [row for role in roles.values() for row in role.rows]
    assert not any(track.dropped for track in tracks)
    for kind in "acquire", "wait":
        assert sum(row.count for row in rows if row.kind == kind) == 4 * 5
        assert {(row.label, row.line) for row in rows if row.kind == kind} == {(f"{kind} a_b", 13)}
    (planned,) = compiled.plan.loops
    assert {(row.line, row.planned_cycles) for row in rows if row.kind == "for"} == {(12, planned.initiation_interval)}
    for role in roles.values():
        assert sum(row.share for row in role.rows if row.depth == 0) == pytest.approx(1)


@on_the_cpu
def test_replicas_have_tracks_of_their_own(backend_name):
    text = """tile 1
    kernel halves(x: f32[N, 2, 32], y: f32[N, 2, 32]) {
      role half(warps=1, replicas=2) {
        grid n in N {
          own = replica()
          columns = span(0, size=32)
          take_turn()
          pass_turn()
          for repeat in own + 1 {
            store(y[n, own, columns], load(x[n, own, columns]))
          }
        }
      }
    }"""
    x = np.arange(192, dtype=np.float32).reshape(3, 2, 32)
    y = np.zeros_like(x)
    roles = run(tile.parse(text).compile(x, y), (x, y), backend_name)[1]
    np.testing.assert_array_equal(y, x)
    counts = {name: [rows_of(role, kind)[0].count for kind in ("take_turn", "for")] for name, role in roles.items()}
    assert counts == {"half[0]": [3, 3], "half[1]": [3, 6]}


def test_warpgroups_that_take_turns_can_be_profiled():
    q = np.random.default_rng(0).standard_normal((1, 1, 256, 64)).astype(np.float16)
    out, expected = np.zeros_like(q), np.zeros_like(q)
    arrays = (q, q.copy(), q.copy(), out)
    plan = replace(attention.with_options(warps=8).compile(*arrays, BN=64).plan, ping_pong=True)
    compiled = attention.with_options(plan=plan).compile(*arrays, BN=64)
    assert "among=warpgroups" in compiled.scheduled_ir
    roles = run(compiled, arrays)[1]
    attention(q, q, q, expected)
    np.testing.assert_allclose(out, expected, atol=4e-3)
    turns, iterations = (sum(row.count for row in rows_of(roles["compute"], kind)) for kind in ("take_turn", "for"))
    assert turns == iterations > 0
    assert sum(row.count for row in roles["compute"].rows if row.label == "wait v") == 2 * 4


@on_the_cpu
def test_recorded_blocks_are_spread_over_the_launch(backend_name):
    x, total = np.arange(2500, dtype=np.float32), np.ones(2500, np.float32)
    tracks, roles = run(accumulate.compile(x, total, 2.0), (x, total, 2.0), backend_name, blocks=4)
    np.testing.assert_array_equal(total, 1 + 2 * x)
    assert [track.start.block for track in tracks] == [0, 3, 6, 9]
    seen = {row.label: row.count for row in roles["compute"].rows if row.kind != "work"}
    assert seen == {"grid iteration": 4, "load total, load x": 4, "store total": 4}


@on_the_cpu
def test_a_full_track_counts_what_it_drops_and_spares_its_neighbour(backend_name):
    a, b, c = matmul_arrays(64, 64, 5 * 64)
    compiled = matmul.compile(a, b, c, **SMALL)
    whole, cut = (run(compiled, (a, b, c), backend_name, records=records)[0] for records in (256, 5))
    assert [track.end.records for track in cut] == [len(track.sites) for track in whole]
    assert [track.sites.tolist() for track in cut] == [track.sites[:4].tolist() for track in whole]
    assert all(track.dropped == track.end.records - 4 > 0 for track in cut)


@pytest.mark.parametrize(
    "kernel, signature",
    [
        (matmul, ["bf16[M,K]", "bf16[K,N]", "bf16[M,N]"]),
        (attention, [HEADS] * 4),
        (backward, [*[HEADS] * 4, "f32[B,H,S]", "f32[B,H,S]", "f32[B,H,S,128]", HEADS, HEADS]),
    ],
    ids=["matmul", "attention", "backward"],
)
def test_timestamps_add_no_spill_no_barrier_and_no_serialisation(kernel, signature):
    plain = kernel.compile(*signature, **({"BM": 128, "BN": 256, "BK": 64} if kernel is matmul else {}))
    profiled = stamped(plain._scheduled, 8, 32768)[1].compile()
    assert profiled.resources == plain.resources and not profiled.resources.spill_bytes
    assert Code.SERIALISED not in [each.code for each in profiled.advice]

    def synchronising(ptx):
        return Counter(word for word in ptx.split() if word.startswith(("wgmma", "bar", "mbarrier", "fence", "cp.")))

    assert synchronising(profiled.ptx) == synchronising(plain.ptx)


@pytest.mark.parametrize(
    "log, call, complaint",
    [
        ("u32[64]", "site=2", "such as u64"),
        ("u64[N]", "site=2", "such as u64"),
        ("u64[64] facts()", "site=2", "dense"),
        ("u64[64]", "site=-1", "`site`"),
        ("u64[64]", "site=2, blocks=0", "`blocks`"),
    ],
)
def test_a_timestamp_that_could_write_outside_its_log_is_refused(log, call, complaint):
    with pytest.raises(tile.Error, match=complaint):
        tile.parse(f"tile 1\nkernel k(log: {log}) {{\ntimestamp(log, {call})\n}}")
