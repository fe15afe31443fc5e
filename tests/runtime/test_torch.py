import pytest

import tiledsl as tile
from tests.runtime.test_launch import tally

torch = pytest.importorskip("torch", reason="torch is not installed")


@tile.kernel
def double(x, out):
    for m, n in tile.grid(tile.tiles(x.shape[0], 8), tile.tiles(x.shape[1], 32)):
        out[m, n] = x[m, n].astype(tile.float32) * 2


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_tensors_are_read_and_written_in_place(device, dtype):
    x = torch.randn(40, 9, device=device).to(getattr(torch, dtype)).T[1:, ::2]
    out = torch.empty(x.shape, dtype=x.dtype, device=device)
    double(x, out)
    assert torch.equal(out.float(), 2 * x.float())


def test_autograd_notices_a_written_tensor(device):
    weight, x, saved = (torch.ones(2, 2, device=device) for _ in range(3))
    loss = (weight.requires_grad_() * saved * x).sum()
    double(weight, saved)
    assert (weight._version, saved.grad_fn) == (0, None)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        double(x, out := torch.zeros(2, 2, device=device))
    assert out.sum() == 8


def test_tensors_without_plain_memory_are_refused():
    plain = torch.ones(2, 2)
    for tensor in (plain.to("meta"), plain.to_sparse(), plain.cfloat(), plain.cfloat().conj().imag):
        with pytest.raises(tile.Error, match="`x` "):
            double(tensor, torch.ones(2, 2))


@pytest.mark.gpu
def test_a_first_call_can_be_captured(cuda):
    @tile.kernel
    def through_scratch(x, out):
        sums = tile.scratch((x.shape[0],), tile.float32, zero=True)
        for n in tile.grid(tile.tiles(x.shape[0], 128)):
            sums[n] = sums[n] + x[n]
            out[n] = sums[n]

    x, out, graph = torch.zeros(300, device=cuda), torch.zeros(300, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        through_scratch(x, out)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(out, x)


@pytest.mark.gpu
def test_graphs_and_streams_that_run_at_once_have_their_own_queues(cuda):
    counts, graphs = torch.zeros(3, 1 << 18, dtype=torch.int32, device=cuda), [torch.cuda.CUDAGraph() for _ in "ab"]
    for graph, own in zip(graphs, counts, strict=False):
        with torch.cuda.graph(graph):
            tally(own)
            tally(own)
    works = [*(graph.replay for graph in graphs), lambda: (tally(counts[2]), tally(counts[2]))]
    streams = [torch.cuda.Stream() for _ in works]
    torch.cuda.synchronize()
    for work, stream in list(zip(works, streams, strict=True)) * 20:
        with torch.cuda.stream(stream):
            work()
    torch.cuda.synchronize()
    assert (counts == 40).all()


@pytest.mark.gpu
def test_torch_shares_a_device_array(cuda):
    host = torch.randn(3, 5)
    assert torch.equal(torch.from_dlpack(tile.to_device(host).T).cpu(), host.T)
