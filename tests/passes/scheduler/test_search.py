"""Choices, constraints and pinned plans: each is honoured, or refused with its reason."""

from dataclasses import replace

import numpy as np
import pytest

import tiledsl as tile
from examples.attention_variants import any_tiles
from examples.matmul import matmul
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import Traversal
from tiledsl.ir.text.parser import parse
from tiledsl.passes.allocation.shared_memory import least_shared_bytes
from tiledsl.passes.scheduler.search import candidates_of
from tiledsl.targets import find_target

DESCRIBED = "f16[M,K]", "f16[K,N]", "f16[M,N]"
SMALL = {"BM": 64, "BN": 32, "BK": 32}


def operands(M=300, K=96, N=96):
    """By default 5 by 3 small tiles, so that no count divides among clusters of two."""
    return place(integers((M, K), np.float16)), place(integers((K, N), np.float16)), blank((M, N), np.float16)


def refusal(arguments=DESCRIBED, constants=SMALL, **candidates):
    with pytest.raises(tile.Error) as raised:
        matmul.with_options(**candidates).compile(*arguments, **constants)
    first = raised.value.diagnostics[0]
    assert first.code == Code.CONSTRAINTS, first.message
    return first.message


@pytest.fixture(scope="module")
def plan():
    return matmul.compile(*operands(), **SMALL).plan


def test_a_large_product_chooses_the_larger_tile():
    arrays = [np.empty((4096, 4096), np.float16) for _ in range(3)]
    assert matmul.compile(*arrays, BM=128, BN=tile.choice(16, 128, 32)).constants["BN"] == 128


def test_a_choice_passes_over_options_that_do_not_fit():
    """The first is past the limit on a tile's size, and the second needs more shared memory than there is."""
    a, b, c = operands(64, 96, 64)
    constants = {"BM": 64, "BN": 64, "BK": tile.choice(4096, 1024, 32)}
    assert matmul.compile(a, b, c, **constants).constants["BK"] == 32
    matmul.with_options(backend="emulator")(a, b, c, **constants)
    assert_holds(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(
    ("candidates", "words"),
    [
        ({"stages": 8}, ["stages=8", "shared memory"]),
        ({"warps": 64}, ["warps=64"]),
        ({"cluster": 9}, ["cluster=9"]),
        ({"roles": 4}, ["roles=4"]),
        ({"roles": 2, "warps": 32}, ["roles=2", "warps=32"]),
    ],
    ids=str,
)
def test_constraints_that_cannot_be_met_are_named(candidates, words):
    message = refusal(constants={"BM": 128, "BN": 256, "BK": 64}, **candidates)
    assert all(word in message for word in words), message


def test_a_pinned_plan_conflicts_with_constraints(plan):
    assert "`plan` conflicts with `stages`" in refusal(operands(), plan=plan, stages=2)


def with_loop(plan, **changes):
    return replace(plan, loops=(replace(plan.loops[0], **changes),))


MISFITS = {
    "a dot that the kernel does not have": lambda p: replace(p, structure=replace(p.structure, flips=(1,))),
    "roles are not those": lambda p: replace(p, roles=p.roles[1:]),
    "depth for each of the pipelines": lambda p: replace(p, pipelines=()),
    "how to traverse": lambda p: replace(p, traversal=None),
    "no loop number 3": lambda p: with_loop(p, number=3),
    "steps of loop 0": lambda p: with_loop(p, steps=p.loops[0].steps[1:]),
    "must come after": lambda p: with_loop(p, steps=tuple(replace(s, time=-s.time) for s in p.loops[0].steps)),
}


@pytest.mark.parametrize("reason", MISFITS)
def test_a_pinned_plan_that_does_not_fit_says_why(plan, reason):
    assert reason in refusal(operands(), plan=MISFITS[reason](plan))


TRAVERSALS = {
    "queue": Traversal((0, 1), resident=1, dynamic=True),
    "queue in bands": Traversal((1, 0), band=2, reverse=(0,), resident=1, dynamic=True),
    "clusters": Traversal((0, 1), cluster=2),
    "resident clusters in bands": Traversal((0, 1), band=4, resident=1, cluster=2),
}


@pytest.mark.parametrize("name", TRAVERSALS)
def test_an_odd_count_of_tiles_under_any_traversal(backend, plan, name):
    kernel, (a, b, c) = matmul.with_options(plan=replace(plan, traversal=TRAVERSALS[name])), operands()
    backend.run(kernel, a, b, c, **SMALL)
    assert_holds(c, a.astype(float) @ b.astype(float))
    compiled = kernel.compile(a, b, c, **SMALL)
    assert compiled._scheduled.traversal == TRAVERSALS[name]
    assert ("multicast" in compiled.ptx) == (TRAVERSALS[name].cluster > 1)


def test_a_choice_prefers_tiles_that_leave_room_to_load_ahead():
    compiled = any_tiles.compile(*["bf16[16,8,1024,256]"] * 4, BM=128)
    assert compiled.constants["BN"] == 64 and max(pipeline.depth for pipeline in compiled.plan.pipelines) > 1


@tile.kernel
def decaying(x, steps, b, c, y):
    """A scan in chunks. A helper that scales `b` repeats the running sum, for which its warps need shared memory."""
    for h in tile.grid(x.shape[0]):
        state = tile.zeros((128, 64), tile.float32)
        for t in tile.tiles(x.shape[1], 64):
            sums, xs, bs, cs = steps[t, h].cumsum(), x[h, t, :], b[h, t, :], c[h, t, :]
            scores = cs @ bs.T * tile.exp(sums[:, None] - sums[None, :])
            earlier = cs @ state.astype(x.dtype) * tile.exp(sums)[:, None]
            y[h, t, :] = tile.dot(scores.astype(x.dtype), xs, earlier)
            state = state * tile.exp(sums[-1]) + (bs * tile.exp(sums[-1] - sums)[:, None]).astype(x.dtype).T @ xs


def test_deep_pipelines_leave_room_for_a_helper_to_exchange():
    """Pipelines take all that the estimate leaves, so it must cover every role."""
    arrays = "bf16[H,L,64]", "f32[L,H]", "bf16[H,L,128]", "bf16[H,L,128]", "bf16[H,L,64]"
    traced = parse(decaying.trace(*arrays), "decaying")
    candidates = candidates_of(traced, find_target("sm_90"), Constraints(warps=8))
    candidate = next(each for each in candidates if each.structure.helper)
    plan = candidate.best_plan
    estimate = candidate.bytes_at_depth_one + sum(each.slot_bytes * (each.depth - 1) for each in plan.pipelines)
    assert least_shared_bytes(candidate.specialize(plan)) <= estimate


def test_an_accumulator_that_no_thread_can_hold_is_refused_at_its_line():
    with pytest.raises(tile.Error, match="more registers at once") as raised:
        matmul.with_options(warps=16, roles=2).compile(*DESCRIBED, BM=256, BN=256, BK=32)
    (fault,) = raised.value.diagnostics
    assert fault.code == Code.REGISTERS and fault.location.file.endswith("matmul.py")


def test_a_kernel_without_dots_is_never_bound_by_the_tensor_cores():
    @tile.kernel
    def best(x, out):
        for m in tile.grid(tile.tiles(x.shape[0], 16)):
            out[m, :] = tile.sort(x[m, :], axis=1, descending=True)[:, :4]

    assert best.compile("f32[M,128]", "f32[M,4]").predict(M=1 << 16).bottleneck == "arithmetic"


def test_rows_of_less_than_a_cache_line_are_known_to_load_slowly():
    def seconds(BM, BN):
        return matmul.compile(*DESCRIBED, BM=BM, BN=BN, BK=64).predict(M=4608, N=4608, K=4096).seconds

    assert seconds(256, 144) > 1.2 * seconds(144, 256)
