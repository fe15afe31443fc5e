"""Comparing an operation and its gradients with plain torch in float64."""

import pytest

torch = pytest.importorskip("torch")

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5, torch.float64: 1e-12}


def draws(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator)


def worst_row(found, expected):
    """Each row is judged against its own norm, or against the typical one if it is smaller than that."""
    assert found.shape == expected.shape
    if not found.numel():
        return 0.0
    norms = expected.norm(dim=-1)
    typical = norms.mean().item() or 1.0  # a single key gives its query no gradient at all
    errors = torch.where(found == expected, 0, found.double() - expected)
    return (errors.norm(dim=-1) / norms.clamp(min=typical)).max().item()


def _outcome(function, arrays):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in arrays]
    results, normal = function(*leaves), draws(9)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [normal(*x.shape).bfloat16().to(x.device, x.dtype) for x in results]
    pairs = [(x, slope) for x, slope in zip(results, upstream, strict=True) if x.requires_grad]
    leaves = [x for x in leaves if x.requires_grad]
    gradients = torch.autograd.grad([x for x, _ in pairs], leaves, [x for _, x in pairs], materialize_grads=True)
    return [x.detach().cpu() for x in (*results, *gradients)]


def assert_same_outcome(ours, plain, arrays, device="cpu", slack=1):
    """The first array's dtype sets the tolerance. Rows of under 16 elements are judged together."""
    expected = _outcome(plain, [x.double() if x.is_floating_point() else x for x in arrays])
    pairs = zip(_outcome(ours, [x.to(device) for x in arrays]), expected, strict=True)
    errors = [
        worst_row(*(x if x.ndim and x.shape[-1] >= 16 else x.flatten() for x in (a, b.double()))) for a, b in pairs
    ]
    assert all(error <= slack * TOLERANCES[arrays[0].dtype] for error in errors), [f"{error:.1e}" for error in errors]
