"""What the compiler does when its verifier cannot decide one of its schedules."""

from types import SimpleNamespace

import pytest

import tiledsl as tile
from examples.matmul import matmul
from tests.fuzz.check import check
from tests.fuzz.generator import generate
from tiledsl import compiler
from tiledsl.diagnostics import Code

SIGNATURE = ("bf16[M,K]", "bf16[K,N]", "bf16[M,N]")
UNKNOWN = SimpleNamespace(verdict="unknown", diagnostics=[])


def fresh_matmul(**candidates):
    return tile.kernel(matmul.__wrapped__, **candidates)


@pytest.mark.parametrize("seed", [1431, 1521])
def test_random_kernels_whose_multicast_is_undecided_keep_their_plan(seed):
    outcome = check(generate(seed), ["emulator"])
    assert (outcome.failure, outcome.dropped) == (None, ())


def test_an_undecided_multicast_is_left_out(monkeypatch):
    assert "multicast::cluster" in fresh_matmul(cluster=2).compile(*SIGNATURE).ptx
    verify = compiler.verify_protocol

    def doubt_multicast(kernel, search):
        return UNKNOWN if any(op.attrs.get("multicast") for op in kernel.body.walk()) else verify(kernel)

    monkeypatch.setattr(compiler, "verify_protocol", doubt_multicast)
    assert "multicast::cluster" not in fresh_matmul(cluster=2).compile(*SIGNATURE).ptx


@pytest.mark.parametrize(("candidates", "code"), [({}, Code.INTERNAL), ({"stages": 2}, Code.CONSTRAINTS)])
def test_no_unproved_schedule_is_emitted(monkeypatch, candidates, code):
    monkeypatch.setattr(compiler, "verify_protocol", lambda kernel, search: UNKNOWN)
    with pytest.raises(tile.Error) as caught:
        fresh_matmul(**candidates).compile(*SIGNATURE)
    assert caught.value.diagnostics[0].code == code
