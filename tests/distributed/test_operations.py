"""The three operations, with all ranks on a CPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tiledsl as tile
from tests.distributed.programs import PROBLEMS, check
from tiledsl import distributed, ops
from tiledsl.distributed import collectives, emulate

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("ranks", "backend"), [(3, "interpreter"), (3, "scheduled"), (3, "emulator"), (8, "interpreter")]
)
def test_calls_of_every_kind_follow_each_other(ranks, backend):
    def work(group):
        for seed, name in enumerate([*PROBLEMS, *reversed(PROBLEMS)]):
            check(name, group, seed=seed)

    emulate(work, ranks, backend=backend, seed=ranks)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        ("all_reduce", 0, np.float32),
        ("all_reduce", 1, np.int64),
        ("all_reduce", 40001, np.float64),
        *((name, *case) for name in list(PROBLEMS)[1:] for case in [((3, 5, 7), np.float32), ((2, 0, 3), np.float16)]),
    ],
)
def test_odd_and_empty_sizes(ranks, name, size, dtype):
    emulate(lambda group: check(name, group, size=size, dtype=dtype), ranks)


@pytest.mark.parametrize("options", [{"arch": "sm_80"}, {"arch": "sm_100", "tcgen05": True}], ids=str)
@pytest.mark.parametrize("name", list(PROBLEMS)[1:])
def test_other_targets(name, options):
    with ops.options(**options):
        emulate(lambda group: check(name, group, size=(130, 72, 40)), 2)


def test_every_rank_gets_the_same_bits_by_either_algorithm(monkeypatch):
    x, found = np.random.default_rng(0).normal(size=(3, 50, 141)).astype(np.float32), []
    for limit in 0, 1 << 30:
        monkeypatch.setattr(collectives, "_ONE_SHOT_BYTES", limit)
        found += emulate(lambda group: distributed.all_reduce(x[group.rank].T, group), 3)
    assert {each.tobytes() for each in found} == {(x[0] + x[1] + x[2]).T.tobytes()}


def test_gradients():
    torch = pytest.importorskip("torch", reason="torch is not installed")
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 5, 16), (3, 16, 24), (3, 24, 8), (3, 5, 8)
    x, up, down, weights = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)

    def work(group):
        leaves = [each[group.rank].detach().requires_grad_() for each in (x, up, down)]
        hidden = distributed.all_gather_matmul(*leaves[:2], group).tanh()
        total = distributed.all_reduce(distributed.matmul_reduce_scatter(hidden, leaves[2], group) ** 2, group)
        return torch.autograd.grad((total * weights[group.rank].detach()).sum(), leaves)

    total = (((x.flatten(0, 1) @ up).tanh() @ down).sum(0).reshape(3, 5, 8) ** 2).sum(0)
    expected = torch.autograd.grad((total * weights).sum(), (x, up, down))
    for found, wanted in zip(zip(*emulate(work, 3, backend="interpreter"), strict=True), expected, strict=True):
        torch.testing.assert_close(torch.stack(found), wanted, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("backend", ["interpreter", "emulator"])
def test_ranks_that_disagree_or_leave_are_reported(backend):
    with pytest.raises(tile.Error, match="not in the same kernel"):
        emulate(lambda group: distributed.all_reduce(np.ones(8 + 8 * group.rank, "f4"), group), 2, backend=backend)
    with pytest.raises(tile.Error, match="E0402"):
        emulate(lambda group: group.rank and distributed.all_reduce(np.ones(8, "f4"), group), 2, backend=backend)


def test_a_wait_ends_at_its_time_limit():
    def work(group):
        group.timeout = 2e-6  # The emulator's clock gains a microsecond whenever it is read.
        return group.rank and distributed.all_reduce(np.ones(8, "f4"), group)

    with pytest.raises(tile.Error, match="did not arrive within the time limit"):
        emulate(work, 2)


def test_refusals():
    x = np.ones((3, 4), np.float16)
    for words, call in {
        "must divide the rows": lambda group: distributed.matmul_reduce_scatter(x, x.T, group),
        "`b` must have shape": lambda group: distributed.all_gather_matmul(x, x, group),
        "`input` must be": lambda group: distributed.all_reduce(x > 0, group),
        "init_process_group": lambda group: distributed.all_reduce(x),
        "positive integers": lambda group: group.zeros(x, (0, 2), "int64"),
    }.items():
        with pytest.raises(tile.Error, match=words) as caught:
            emulate(call, 2)
        assert caught.value.diagnostics[0].location.file == __file__


def test_the_example():
    command = [sys.executable, "-m", "examples.distributed", "--emulate", "--ranks", "3"]
    assert "is right" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
