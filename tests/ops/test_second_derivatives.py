"""A derivative that the operations do not compute is an error by every route, and never a silent zero."""

import pytest

import tiledsl as tile
from tiledsl import ops

torch = pytest.importorskip("torch")
functional, forward_ad = torch.autograd.functional, torch.autograd.forward_ad
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

TARGET, OFFS = torch.tensor([[0, 1], [3, 2]]), torch.tensor([1, 4])
ROWS, SQUARE = (2, 2, 4), (4, 4)
CURVED = {
    "softmax": (ops.softmax, ROWS),
    "log_softmax": (ops.log_softmax, ROWS),
    "rms_norm": (lambda x, weight: ops.rms_norm(x, 4, weight), ROWS, (4,)),
    "layer_norm": (lambda x, weight: ops.layer_norm(x, 4, weight), ROWS, (4,)),
    "cross_entropy": (lambda x: ops.cross_entropy(x, TARGET.flatten()), SQUARE),
    "swiglu": (ops.swiglu, ROWS, ROWS),
    "linear": (ops.linear, ROWS, SQUARE),
    "linear, gelu": (lambda *arrays: ops.linear(*arrays, activation="gelu"), ROWS, SQUARE, ROWS),
    "matmul, silu": (lambda a, b, bias: ops.matmul(a, b, bias=bias, activation="silu"), ROWS, SQUARE, (4,)),
    "gated_mlp": (ops.gated_mlp, ROWS, SQUARE, SQUARE),
    "grouped_matmul": (lambda a, b: ops.grouped_matmul(a, b, OFFS), SQUARE, (2, 4, 4)),
    "linear_cross_entropy": (lambda x, weight: ops.linear_cross_entropy(x, weight, TARGET), ROWS, SQUARE),
    "attention": (ops.scaled_dot_product_attention, ROWS, ROWS, ROWS),
}


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).requires_grad_()


def refused():
    return pytest.raises(tile.Error, match="no second derivative")


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", CURVED)
def test_each_gradient_leads_back_to_each_argument(name, is_checkpointed):
    function, *shapes = CURVED[name]
    arrays = [leaf(*shape) * 1 for shape in shapes]
    out = checkpoint(function, *arrays, use_reentrant=False) if is_checkpointed else function(*arrays)
    plain = torch.autograd.grad(out.sum(), arrays, retain_graph=True)
    gradients = torch.autograd.grad(out.sum(), arrays, create_graph=True)
    torch.testing.assert_close(gradients, plain)
    for gradient in gradients:
        for array in arrays:
            with refused():
                torch.autograd.grad(gradient.sum(), array, retain_graph=True, materialize_grads=True)


def loss(x):
    """The cube gives each route a second derivative to return, were that of the softmax left out."""
    return ops.softmax(x)[0] + x.pow(3).sum()


def slope(x):
    return torch.autograd.grad(loss(x), x, create_graph=True)[0]


ROUTES = {
    "backward": lambda x: slope(x).square().sum().backward(),
    "backward to inputs": lambda x: slope(x).square().sum().backward(inputs=[x]),
    "hessian": lambda x: functional.hessian(loss, x),
    "hvp": lambda x: functional.hvp(loss, x, x),
    "vhp": lambda x: functional.vhp(loss, x, x),
    "jvp": lambda x: functional.jvp(loss, x, x),
    "jvp of a linear operation": lambda x: functional.jvp(lambda x: ops.embedding(OFFS - 1, x[:, None]) + x, x, x),
    "jacobian": lambda x: functional.jacobian(lambda x: functional.jacobian(loss, x, create_graph=True), x),
    "gradgradcheck": lambda x: torch.autograd.gradgradcheck(loss, x.double()),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_is_refused(route):
    with refused():
        ROUTES[route](leaf(4))


TRANSFORMS = {
    "hessian": lambda x: torch.func.hessian(loss)(x),
    "grad of grad": lambda x: torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(x),
    "jvp": lambda x: torch.func.jvp(loss, (x,), (x,)),
    "vectorized": lambda x: functional.hessian(loss, x, vectorize=True),
    "forward over reverse": lambda x: functional.hessian(
        loss, x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transform_is_refused(transform):
    with pytest.raises((tile.Error, RuntimeError)):
        TRANSFORMS[transform](leaf(4).detach())


def test_a_tangent_that_arrives_with_a_gradient_is_refused():
    x = leaf(4)
    with forward_ad.dual_level(), pytest.raises(tile.Error, match="no forward-mode derivative"):
        torch.autograd.grad(ops.softmax(x) @ forward_ad.make_dual(torch.ones(4), torch.arange(4.0)), x)


def test_a_gradient_with_a_graph_is_an_ordinary_tensor():
    x, weight = leaf(*ROWS), leaf(*SQUARE)
    (gradient,) = torch.autograd.grad(ops.linear(x, weight).sum(), x, create_graph=True)
    torch.testing.assert_close(gradient.mul_(2), 2 * weight.sum(0).expand(ROWS))


def test_a_penalty_on_a_later_layers_gradient_needs_only_first_derivatives():
    def penalised(softmax):
        hidden = softmax(x := leaf(4), -1)
        (gradient,) = torch.autograd.grad(hidden.pow(3).sum(), hidden, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    torch.testing.assert_close(penalised(ops.softmax), penalised(torch.softmax))


def test_the_scales_of_a_quantized_weight_do_not_lose_their_gradient():
    packed, x = ops.quantize(leaf(*SQUARE).half()), leaf(*SQUARE).half()
    packed.scales.requires_grad_()
    for out in ops.dequantize(packed), ops.quantized_linear(x, packed):
        with pytest.raises(tile.Error, match=r"no gradient is computed for `weight\.scales`"):
            out.sum().backward()
