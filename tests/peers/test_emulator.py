"""The emulator gets right results from Triton's PTX, needs each of its waivers, and would not if it misread a field."""

import pytest

from tests.peers.cases import CASES
from tests.peers.checks import is_right
from tiledsl.sim.ptx import EmulationError, Waiver
from tiledsl.sim.ptx.instructions import matrices, mma, table, tcgen05, tcgen05_mma


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right(peers, name):
    assert all(is_right(CASES[name], peers[name], seed) for seed in range(3))


@pytest.mark.parametrize(
    ("waiver", "name", "message"),
    [
        (Waiver.TCGEN05_FENCES, "gemm", "tensor memory .* is not ordered after"),
        (Waiver.SCALES_IN_USE, "mxfp8_sm_100", "tensor memory .* is not ordered after"),
        (Waiver.UNAWAITED_COMMITS, "gemm_specialized", "may exit before"),
        (Waiver.PROXY_FENCE_AFTER_READS, "gemm", "has no fence.proxy.async"),
        (Waiver.DIVERGENT_SETMAXNREG, "gemm_specialized", "the other threads of its warpgroup"),
    ],
)
def test_each_waiver_is_needed(peers, waiver, name, message):
    with pytest.raises(EmulationError, match=message):
        is_right(CASES[name], peers[name], waivers=~waiver)


def with_product(**changes):
    def misread(decoded):
        def wrongly(*args):
            product = decoded(*args)
            return product._replace(**{name: change(getattr(product, name)) for name, change in changes.items()})

        return wrongly

    return tcgen05_mma, "_decoded", misread


def with_threads_swapped(shape):
    each, place = tcgen05._SHAPES[shape]
    return tcgen05, "_SHAPES", lambda old: old | {shape: (each, lambda thread, n: place(thread ^ 1, n))}


DENSE_ROWS = (
    tcgen05_mma,
    "_accumulator_places",
    lambda old: lambda *given: [x[: given[0]] for x in old(128, *given[1:])],
)
MISREADINGS = [
    ("gemm_swizzle_64", tcgen05_mma, "_SPANS", lambda old: old | {4: 32}),
    ("gemm_swizzle_32", tcgen05_mma, "_SPANS", lambda old: old | {6: 64}),
    ("gemm_transposed", *with_product(is_mn_major=lambda sides: sides[::-1])),
    ("gemm_mixed_fp8", *with_product(types=lambda sides: sides[::-1])),
    ("mxfp8_sm_100", *with_product(scale_bytes=lambda sides: [0, sides[1]])),
    ("mxfp4_sm_100", *with_product(scale_bytes=lambda sides: [sides[0], 0])),
    ("nvfp4_sm_100", *with_product(scale_type=lambda _: "e8m0")),
    ("nvfp4_wide", tcgen05_mma, "_scales", lambda old: lambda *given: old(*given).reshape(-1, 32).T.ravel()),
    ("nvfp4_sm_120", mma, "scale_factors", lambda old: lambda *given: old(*given)[..., ::-1]),
    ("mxfp4_sm_120", matrices, "_E2M1", abs),
    ("gemm_64_rows", *DENSE_ROWS),
    ("pair_128_rows", *DENSE_ROWS),
    ("pair_256_rows", tcgen05_mma, "_from_shared", lambda old: lambda x, *rest: old(x.cluster.blocks[0], *rest)),
    *((f"read_{shape}", *with_threads_swapped(shape)) for shape in ("16x64b", "16x128b", "16x256b")),
    *((f"write_{shape}", *with_threads_swapped(shape)) for shape in ("16x128b", "16x256b")),
]


@pytest.mark.parametrize(("name", "module", "attribute", "change"), MISREADINGS, ids=[x[0] for x in MISREADINGS])
def test_a_misreading_shows(peers, monkeypatch, request, name, module, attribute, change):
    monkeypatch.setattr(module, attribute, change(getattr(module, attribute)))
    table.rule_for.cache_clear()
    request.addfinalizer(table.rule_for.cache_clear)
    # A comment keeps the decoder from reusing what it decoded rightly.
    peer = peers[name] | {"ptx": peers[name]["ptx"] + "// misread\n"}
    try:
        assert not is_right(CASES[name], peer)
    except EmulationError as fault:
        assert fault.kind in ("bounds", "unwritten", "race")
