"""Bounds, alignment, state spaces and atomics."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tests.sim.ptx.harness import SEEDS, element, launch, reports
from tiledsl.sim.ptx import EmulationError, Memory

VIEWS = {
    "columns": lambda x: x.reshape(6, 8)[1:5, 2:5],
    "reversed": lambda x: x.reshape(6, 8)[::-2, ::-3].T,
    "broadcast": lambda x: np.broadcast_to(x[3:9:2], (5, 3)),
    "windows": lambda x: as_strided(x[2:], (4, 5), (4, 2)),
    "interleaved": lambda x: as_strided(x[1:], (2, 3, 2), (50, 6, 10)),
    "scalar": lambda x: x[7:8].reshape(()),
    "empty": lambda x: x[5:5],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_exactly_the_elements_of_a_view_are_in_bounds(view):
    base, out, memory = np.arange(48, dtype="u2"), np.zeros(1, "u2"), Memory()
    memory.map(view(base), writable=False)
    readable = set()
    for index in range(-2, 50):
        try:
            body = "ld.global.b16 %h0, [%a0]; st.global.b16 [%a1], %h0;"
            launch(body, base.ctypes.data + 2 * index, out, threads=1, memory=memory.copy())
            readable.add(int(out[0]))
        except EmulationError as error:
            assert error.kind == "bounds"
    assert readable == set(view(base).ravel().tolist())


def test_a_huge_stride_costs_no_memory():
    base = np.zeros(4, "u4")
    launch("st.global.b32 [%a0+4], 7;", as_strided(base, (1 << 10, 2), (1 << 34, 4)))
    assert base.tolist() == [0, 7, 0, 0]


def test_one_access_may_span_interleaved_arrays():
    base, memory = np.zeros(2, "u4"), Memory()
    address = memory.map(base[:1])
    with reports("bounds"):
        launch("st.global.v2.b32 [%a0], {1, 2};", address, memory=memory)
    memory.map(base[1:])
    launch("st.global.v2.b32 [%a0], {1, 2};", address, memory=memory)
    assert base.tolist() == [1, 2]


def test_a_read_only_array_cannot_be_written():
    array, memory = np.zeros(4, "u4"), Memory()
    with reports("bounds", match="read-only"):
        launch("st.global.b32 [%a0], 1;", memory.map(array, writable=False), memory=memory)
    assert not array.any()


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("ld.global.b32 %r0, [%a0+2];", "alignment"),
        ("ld.global.v2.b32 {%r0, %r1}, [%a0+4];", "alignment"),
        ("ld.global.b32 %r0, [%d0];", "bounds"),
        ("ld.b32 %r0, [%d0];", "bounds"),
        ("st.shared.b32 [%smem+4096], 0;", "bounds"),
        ("st.shared.b32 [%smem+-4], 0;", "bounds"),
        ("st.shared.b64 [%smem+4], 0;", "alignment"),
        ("{ .local .b32 x[4]; st.local.b32 [x+16], 0; }", "bounds"),
        ("st.shared.b8 [%smem], 0; bar.sync 0; ld.shared.b16 %h0, [%smem];", "unwritten"),
        ("atom.shared.add.u32 %r0, [%smem], 1;", "unwritten"),
    ],
)
def test_bad_accesses(body, kind):
    with reports(kind):
        launch(body, np.zeros(8, "u4"))


def test_inactive_threads_access_nothing_and_keep_their_registers():
    source, out = np.arange(-5, 0, dtype="i1"), np.zeros(128, "i4")
    body = f"""{element(0, 1)} {element(1)} mov.b32 %r0, 9; setp.lt.u32 %p0, %thread, 5;
        @%p0 ld.global.nc.L1::evict_last.s8 %r0, [%d0]; st.global.b32 [%d1], %r0;"""
    launch(body, source, out)
    assert out.tolist() == source.tolist() + [9] * 123


def test_a_generic_address_reaches_each_space():
    out = np.zeros(4, "u4")
    body = f"""{{ .local .b32 mine; st.local.b32 [mine], 11; st.shared.b32 [%smem], 22;
        mov.u64 %d1, mine; cvta.local.u64 %d1, %d1; mov.u64 %d2, smem; cvta.shared.u64 %d2, %d2;
        ld.const.u64 %d3, [pointer];
        setp.eq.u32 %p1, %thread, 1; @%p1 mov.b64 %d1, %d2; setp.ge.u32 %p1, %thread, 2; @%p1 mov.b64 %d1, %d3;
        ld.b32 %r0, [%d1]; {element(0)} st.b32 [%d0], %r0; }}"""
    prelude = ".global .u32 table[2] = {5, 33}; .const .u64 pointer = generic(table)+4;"
    launch(body, out, threads=4, prelude=prelude)
    assert out.tolist() == [11, 22, 33, 33]


def test_tickets_are_unique_and_their_order_follows_the_seed():
    orders = set()
    for seed in SEEDS:
        counter, tickets = np.zeros(1, "u4"), np.zeros(512, "u4")
        body = f"""atom.relaxed.gpu.global.add.u32 %r0, [%a0], 1; mad.lo.u32 %r1, %block, 256, %thread;
            {element(1, index="%r1")} st.global.b32 [%d1], %r0;"""
        launch(body, counter, tickets, threads=256, blocks=2, seed=seed)
        assert sorted(tickets) == list(range(512))
        orders.add(tickets.tobytes())
    assert len(orders) > 1


@pytest.mark.parametrize(
    ("opcode", "dtype", "reference"),
    [
        ("add.f32", "f4", np.add),
        ("add.f64", "f8", np.add),
        ("add.noftz.f16", "f2", np.add),
        ("add.noftz.bf16", ml_dtypes.bfloat16, np.add),
        ("min.s64", "i8", np.minimum),
        ("max.u32", "u4", np.maximum),
        ("xor.b32", "u4", np.bitwise_xor),
    ],
)
def test_reductions(opcode, dtype, reference):
    values, out = np.random.default_rng(0).integers(-7, 8, 128).astype(dtype), np.ones(4, dtype)
    size, register = values.itemsize, {2: "%h4", 4: "%r4", 8: "%d4"}[values.itemsize]
    body = f"""{element(0, size)} and.b32 %r0, %thread, 3; {element(1, size, "%r0")}
        ld.global.b{8 * size} {register}, [%d0]; red.global.{opcode} [%d1], {register};"""
    launch(body, values, out)
    np.testing.assert_array_equal(out, reference(reference.reduce(values.reshape(32, 4)), np.ones(4, dtype)))


def test_a_compare_and_swap_loop_loses_no_update():
    total = np.zeros(1, "u2")
    body = """ld.volatile.global.b16 %h0, [%a0];
        retry: mov.b16 %h1, %h0; add.u16 %h2, %h1, 3; atom.global.cas.b16 %h0, [%a0], %h1, %h2;
        setp.ne.b16 %p0, %h0, %h1; @%p0 bra retry;"""
    launch(body, total, threads=40)
    assert total[0] == 120


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_matrix_fragments(count, trans):
    matrices = np.arange(512, dtype="u2").reshape(2, 4, 8, 8)
    fragments, back = np.zeros((2, 32, 4, 2), "u2"), np.zeros_like(matrices)
    registers = ", ".join(f"%r{10 + n}" for n in range(count))
    body = f"""{element(0, 16)} {element(1, 16)} {element(2, 16)} mad.lo.u32 %r0, %thread, 16, %smem;
        ld.global.v2.b64 {{%d4, %d5}}, [%d0]; st.shared.v2.b64 [%r0], {{%d4, %d5}};
        st.shared.v2.b64 [%r0+1024], {{0, 0}};
        ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {{{registers}}}, [%r0];
        st.global.v4.b32 [%d1], {{%r10, %r11, %r12, %r13}};
        stmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 [%r0+1024], {{{registers}}};
        ld.shared.v2.b64 {{%d4, %d5}}, [%r0+1024]; st.global.v2.b64 [%d2], {{%d4, %d5}};"""
    launch(body, matrices, fragments, back, threads=64)
    for warp, lane, matrix, half in np.ndindex(2, 32, count, 2):
        place = lane // 4, lane % 4 * 2 + half
        assert fragments[warp, lane, matrix, half] == matrices[warp, matrix][place[::-1] if trans else place]
    np.testing.assert_array_equal(back[:, :count], matrices[:, :count])
    assert not back[:, count:].any()
