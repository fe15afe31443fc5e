"""Launching kernels of several grids: from a cubin, from C, in graphs, and on a GPU that is shared."""

import numpy as np
import pytest

import tiledsl as tile
from examples.iterative import recurrent
from tests.export.stub_driver import CLauncher, Stub
from tests.export.test_c import STREAM, aligned
from tests.phases.test_language import both, integers, tree_sum


@both
def test_a_c_launcher(tmp_path, launches):
    compiled = tree_sum.with_options(launches=launches).compile("f32[N]", "i64")
    stub, x = Stub(compiled, emulate=True), aligned(256, dtype=np.float32)
    stub.arrays, x[:] = [x], integers(256)
    total, launch = x.sum(), CLauncher.on_stub(tmp_path, compiled._description, stub, compiled.cubin)
    assert launch(x, 9, stream=STREAM) == (0, "") and x[0] == total
    found = [(each.blocks, each.dependent) for each in stub.launches]
    # The stub refuses a cooperative launch of over two blocks. The ninth level has no iterations.
    assert found == ([(2, False)] if launches == "one" else [(4, False), (2, True), *[(1, True)] * 6])


@pytest.mark.gpu
@both
def test_an_exported_cubin(tmp_path, launches):
    tree_sum.with_options(launches=launches).compile("f32[N]", "i64").save(tmp_path / "sum.cubin")
    loaded = tile.load_compiled(tmp_path / "sum.cubin")
    for levels in 8, 8, 3, 10:
        loaded(x := tile.to_device(integers(1 << levels)), levels)
        assert x.numpy()[0] == integers(1 << levels).sum()


def recurrence(kernel):
    """A call that gives the states, and what they should be."""
    torch = pytest.importorskip("torch")
    w, inputs = torch.randn(1536, 1536, device="cuda") / 60, torch.randn(300, 1536, device="cuda")
    expected = torch.zeros(301, 1536, device="cuda")
    for t, row in enumerate(inputs):
        expected[t + 1] = torch.tanh(w @ expected[t] + row)

    def call():
        kernel(w, inputs, states := torch.zeros_like(expected))
        return states

    return torch, call, expected


@pytest.mark.gpu
@both
def test_graphs_and_two_streams_at_once(launches):
    torch, call, expected = recurrence(recurrent.with_options(launches=launches))
    results, graph = [call()], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results.append(call())
    streams = [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for stream in streams * 3:
        graph.replay()
        with torch.cuda.stream(stream):
            results.append(call())
    torch.cuda.synchronize()
    assert all((each - expected).abs().max() < 1e-3 for each in results)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["context", "stream"])
def test_one_launch_in_a_green_context(how):
    from tests.runtime.test_contexts import green

    _, call, expected = recurrence(recurrent.with_options(launches="one"))
    call()
    with green(16, how):
        assert all((call() - expected).abs().max() < 1e-3 for _ in range(3))
