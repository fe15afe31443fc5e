"""`profile` and its command: without a GPU, on the fake driver, and on a real GPU."""

import json

import numpy as np
import pytest

import tiledsl as tile
from examples.attention import attention
from examples.matmul import matmul
from tests.backends import why_no_gpu
from tests.cli.conftest import tiledsl  # noqa: F401
from tests.profiler.kernels import accumulate, exact_matmul, matmul_arrays, rows_of, small_integers
from tests.profiler.trace_format import read_trace
from tests.runtime.rehearsal import rehearse
from tiledsl.diagnostics import Code
from tiledsl.profiler import profile

HOST = (np.zeros(4, np.float32), np.zeros(4, np.float32), 1.0)
MATMUL = 'profile matmul.py --signature "bf16[M,K], bf16[K,N], bf16[M,N]"'


@pytest.mark.parametrize(
    "arguments, options, code, complaint",
    [
        ((accumulate, HOST), {}, Code.DEVICE, "tiledsl plan"),
        ((accumulate, HOST[0]), {}, Code.ARGUMENTS, "as a tuple"),
        ((accumulate, HOST[:2]), {}, Code.ARGUMENTS, "nothing for `scale`"),
        ((print, HOST), {}, Code.ARGUMENTS, "expected a kernel"),
        ((accumulate, HOST), {"blocks": 0}, Code.OPTION, "at least 1"),
        ((accumulate, HOST), {"records": 1 << 30}, Code.OPTION, "at most"),
    ],
)
def test_misuse_is_reported_at_the_call(arguments, options, code, complaint):
    with pytest.raises(tile.Error, match=complaint) as caught:
        profile(*arguments, **options)
    assert (caught.value.diagnostics[0].code, caught.value.diagnostics[0].location.file) == (code, __file__)


def test_without_a_gpu_the_command_points_to_plan(tiledsl, tmp_path):  # noqa: F811
    if not why_no_gpu():
        pytest.skip("there is a GPU")
    result = tiledsl(f"{MATMUL} --trace trace.json")
    assert result.exit_code == 2 and "a profile needs a GPU" in result.stderr and "tiledsl plan" in result.stderr
    assert not (tmp_path / "trace.json").exists()


def test_against_the_fake_driver():
    rehearse("profiler/on_the_fake_driver.py", plugin="tests.testing.fake_graphs")


def profiled_matmul(**options):
    a, b, c = matmul_arrays(2048, 2048, 4096)
    arrays = tuple(map(tile.to_device, (a, b, c)))
    result = profile(matmul.with_options(**options), arrays)
    print(result)
    np.testing.assert_array_equal(arrays[2].numpy(), exact_matmul(a, b))
    assert not result.dropped and not result.notes
    return result


def main_loop(role):
    return max(rows_of(role, "for"), key=lambda row: row.share)


@pytest.mark.gpu(alone=True)
def test_a_matmul_keeps_its_planned_interval_while_its_loader_waits():
    result = profiled_matmul()
    loop = main_loop(result.roles["compute"])
    assert 0.95 < loop.cycles / loop.planned_cycles < 1.3
    assert result.roles["loader"].share("acquire") > 0.5
    assert 1e9 < result.hertz < 2.2e9


@pytest.mark.gpu(alone=True)
def test_the_dots_wait_longer_for_one_slot_than_for_four():
    one, four = (profiled_matmul(stages=stages).roles["compute"] for stages in (1, 4))
    assert one.share("wait") > four.share("wait") + 0.1
    assert main_loop(one).cycles > 1.2 * main_loop(four).cycles


@pytest.mark.gpu(alone=True)
def test_the_cycles_of_attention_add_up_to_its_time():
    q, k, v = (tile.to_device(small_integers(4, 33, 2048, 128)) for _ in range(3))
    out, expected = (tile.to_device(np.zeros(q.shape, q.dtype)) for _ in range(2))
    attention(q, k, v, expected)
    result = profile(attention, (q, k, v, out))
    print(result)
    np.testing.assert_array_equal(out.numpy().view(np.uint16), expected.numpy().view(np.uint16))
    role = result.roles["compute"]
    assert 0.95 < main_loop(role).cycles / main_loop(role).planned_cycles < 1.7
    assert 0.75 < role.cycles / result.hertz / result.instrumented_seconds < 1.1


@pytest.mark.gpu(alone=True)
def test_a_kernel_that_streams_memory_waits_for_its_loads():
    x = np.arange(1 << 24, dtype=np.float32) % 1000
    total = tile.to_device(x)
    result = profile(accumulate, (tile.to_device(x), total, 2.0), blocks=64)
    print(result)
    np.testing.assert_array_equal(total.numpy(), 3 * x)
    role = result.roles["compute"]
    assert role.share("load") > max(role.share("store"), 0.3)


@pytest.mark.gpu(alone=True)
def test_the_command_writes_a_trace_on_a_gpu(tiledsl, tmp_path):  # noqa: F811
    result = tiledsl(f"{MATMUL} --size M=1024,N=1024,K=4096 --json --trace trace.json")
    assert result.exit_code == 0, result.output
    answer, events = json.loads(result.stdout), json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    last = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    assert 0.5 < last * 1e-6 / answer["instrumented_seconds"] < 1.5
    assert len(read_trace((tmp_path / "trace.json").read_text())) == len(answer["blocks"]) * len(answer["roles"])
