"""Warm calls of a public operation, which skip its checks. Each test then changes one thing about the call."""

import pytest

import tiledsl as tile
from tests.runtime.posing import gpu_device
from tests.runtime.rehearsal import rehearse
from tiledsl import ops
from tiledsl.integrations.launching import intercepted
from tiledsl.ops.rows import cross_entropy, norms
from tiledsl.runtime import driver

torch = pytest.importorskip("torch")
F = torch.nn.functional


def test_on_the_fake_driver():
    rehearse("integrations/test_shortcuts.py", only_gpu=True)


@pytest.fixture
def arrays(request, monkeypatch):
    """For which `rms_norm` is warm, with gradients and without."""
    device = gpu_device(request, monkeypatch)
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 32), (32,)])
    for is_enabled in (False, True):
        for _ in range(4):
            with torch.set_grad_enabled(is_enabled):
                ops.rms_norm(x, (32,), weight, eps=0.5)
    return x, weight


def assert_as_torch(x, weight, eps):
    outcomes = []
    for library in ops, F:
        out, leaves = library.rms_norm(x, (32,), weight, eps=eps), [y for y in (x, weight) if y.requires_grad]
        outcomes.append((out, *torch.autograd.grad(out.sin().sum(), leaves)))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_the_checks_are_skipped(arrays, monkeypatch):
    monkeypatch.delattr(norms, "_checked_axes")
    x, weight = (torch.randn_like(each).requires_grad_() for each in arrays)
    assert_as_torch(x, weight, 0.5)
    with torch.no_grad():
        assert not ops.rms_norm(x, (32,), weight, eps=0.5).requires_grad


@pytest.mark.gpu
def test_a_change_is_followed(arrays):
    x, weight = arrays
    for given in (
        (x, weight, 2.0),
        (x.detach(), weight, 0.5),
        (x, weight.detach(), 0.5),
        (x.T.contiguous().T, weight, 0.5),
    ):
        assert_as_torch(*given)
    with intercepted(lambda kernel, *args, **constants: seen.append(kernel)):
        seen = []
        ops.rms_norm(x, (32,), weight, eps=0.5)
    assert len(seen) == 1


@pytest.mark.gpu
def test_a_wrong_argument_is_still_refused(arrays):
    x, weight = arrays
    for shape, given, eps in ((16,), weight, 0.5), ((32.0,), weight, 0.5), ((32,), x, 0.5), ((32,), weight, "0.5"):
        with pytest.raises(tile.Error):
            ops.rms_norm(x, shape, given, eps=eps)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tile.Error, match="forward-mode"):
        ops.rms_norm(torch.autograd.forward_ad.make_dual(x, x.detach()), (32,), weight, eps=0.5)


@pytest.mark.gpu
def test_a_transform_is_noticed(arrays):
    x, weight = arrays
    gradient = torch.func.grad(lambda scale: (scale * ops.rms_norm(x, (32,), weight, eps=0.5)).sum())
    torch.testing.assert_close(gradient(x.new_ones(())), F.rms_norm(x, (32,), weight, 0.5).sum())
    found = torch.vmap(lambda x: ops.rms_norm(x, (32,), weight, eps=0.5))(x.expand(2, 4, 32))
    torch.testing.assert_close(found[1], F.rms_norm(x, (32,), weight, 0.5))


@pytest.mark.gpu
def test_new_sizes_skip_the_checks_that_they_pass(request, monkeypatch):
    device = gpu_device(request, monkeypatch)

    @driver.gpu(0).current()
    def call(rows, labels):
        x, target = torch.randn(rows, 16, device=device, requires_grad=True), torch.randint(8, (labels,), device=device)
        outcomes = [(loss := each.cross_entropy(x, target), *torch.autograd.grad(loss, x)) for each in (ops, F)]
        torch.testing.assert_close(*outcomes)

    for rows in 258, 260:
        call(rows, rows)
    with monkeypatch.context() as patch:
        patch.delattr(cross_entropy, "check_array")
        call(264, 264)
    with pytest.raises(tile.Error, match=r"`target` must have shape \(262,\)"):
        call(262, 260)
