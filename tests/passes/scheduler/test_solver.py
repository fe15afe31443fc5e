"""The solver on problems small enough to solve by hand."""

from dataclasses import replace

import pytest

from tiledsl.passes.scheduler.modulo.problem import Buffering, Dot, Edge, Lifetime, Node, Problem
from tiledsl.passes.scheduler.modulo.solver import solve
from tiledsl.passes.scheduler.op_costs import COPY, SPECIAL, TENSOR

SLOT, LATENCY, SCORES = 1000, 1400, 64

# acc += a @ b, where a load takes about three times as long to arrive as the dot to run.
PRODUCT = Problem(
    nodes=(
        Node("load", "loader", 8),
        Node("issue", "compute", 16),
        Node("retire", "compute", 8),
        Node("copy", "", 64, {COPY: 64}, repeated=False),
        Node("dot", "", 512, {TENSOR: 512}),
    ),
    edges=(Edge(0, 3), Edge(3, 1, latency=LATENCY), Edge(1, 4), Edge(4, 2), Edge(1, 1, distance=1)),
    lifetimes=(),
    dots=(Dot(issue=1, run=4, wait=2, chained=True),),
    pipelines=(Buffering("a_b", write=0, release=2, slot_bytes=SLOT, depths=range(1, 9), loads=True),),
    groups=1,
    background={},
    registers=0,
    shared_bytes=8 * SLOT,
    stages=3,
)

# total += exp(scale * q @ k). The next dot can run during the exponentials only if it has registers of its own.
SOFTMAX = replace(
    PRODUCT,
    nodes=(
        Node("issue", "compute", 16),
        Node("await", "compute", 8),
        Node("scale", "compute", 16),
        Node("exp", "compute", 400, {SPECIAL: 400}),
        Node("dot", "", 512, {TENSOR: 512}),
    ),
    edges=(Edge(0, 4), Edge(4, 1), Edge(1, 2), Edge(2, 3), Edge(3, 3, distance=1)),
    lifetimes=(Lifetime(SCORES, 0, ((2, 0),)), Lifetime(SCORES, 2, ((3, 0),))),
    dots=(Dot(issue=0, run=4, wait=1, chained=False),),
    pipelines=(),
    registers=2 * SCORES,
)


def solved(problem):
    """The solution, once it is seen to keep every dependence and to ask one thing at a time of each agent."""
    solution = solve(problem)
    times, interval, nodes = solution.times, solution.interval, problem.nodes
    for before, after, distance, latency in problem.edges:
        assert times[after] + distance * interval >= times[before] + nodes[before].cycles + latency
    busy = [
        (node.agent, cycle % interval)
        for node, time in zip(nodes, times, strict=True)
        for cycle in range(time, time + node.cycles * bool(node.agent))
    ]
    assert len(busy) == len(set(busy))
    return solution


@pytest.mark.parametrize("groups", [1, 2])
def test_a_product_keeps_the_tensor_cores_busy(groups):
    solution = solved(replace(PRODUCT, groups=groups))
    assert (solution.interval, solution.proof) == (512 * groups, "optimal at the bound")
    assert solution.depths["a_b"] * solution.interval > LATENCY + 512


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_few_slots_leave_the_latency_exposed(slots):
    solution = solved(replace(PRODUCT, shared_bytes=slots * SLOT))
    round_trip = LATENCY + sum(node.cycles for node in PRODUCT.nodes)
    assert solution.depths == {"a_b": slots}
    assert round_trip <= solution.interval * slots <= 1.05 * round_trip


def test_iterations_overlap_only_if_registers_allow():
    assert solved(SOFTMAX).interval == 16 + 512 + 8 + 16
    assert solved(replace(SOFTMAX, registers=SCORES)).interval >= 512 + 400


def capped(registers):
    """acc += exp(tanh(q @ k)) @ v, for two warpgroups. Each function takes about as long as a dot."""
    functions = (Node(name, "compute", 560, {SPECIAL: 512}, elastic=True) for name in ("tanh", "exp"))
    around = [Node(name, "compute", 16) for name in ("issue qk", "await qk", "issue pv", "await pv")]
    nodes = (*around[:2], *functions, *around[2:], *(Node(name, "", 512, {TENSOR: 512}) for name in ("qk", "pv")))
    chain = (0, 6, 1, 2, 3, 4, 7, 5)
    edges = (*map(Edge, chain, chain[1:]), Edge(5, 4, distance=1))
    lifetimes = tuple(Lifetime(SCORES, source, ((reader, 0),)) for source, reader in ((0, 2), (2, 3), (3, 5)))
    dots = (Dot(0, 6, 1, chained=False), Dot(4, 7, 5, chained=False))
    return replace(SOFTMAX, nodes=nodes, edges=edges, lifetimes=lifetimes, dots=dots, groups=2, registers=registers)


def test_dots_run_singly_under_the_warpgroups_own_arithmetic():
    problem = capped(3 * SCORES)
    solution = solved(problem)
    order = sorted(range(6), key=lambda number: solution.times[number] % solution.interval)
    labels = " ".join(problem.nodes[number].label for number in order)
    assert solution.interval == 2048 and "issue qk exp await qk" in labels and "issue pv tanh await pv" in labels


def test_one_stage_forbids_overlap():
    assert solved(replace(SOFTMAX, stages=1)).interval >= 512 + 400


def test_there_is_no_solution_without_room_for_one_slot():
    assert solve(replace(PRODUCT, shared_bytes=SLOT - 1)) is None
