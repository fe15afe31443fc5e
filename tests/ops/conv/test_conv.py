import math

import pytest

import tiledsl as tile
from tests.ops.comparing import assert_same_outcome, draws, torch
from tests.ops.devices import on
from tiledsl import ops

functional = torch.nn.functional
FORMS = {
    "plain": (32, 24, (3, 3), {"padding": 1}),
    "strided": (16, 32, (3, 3), {"stride": 2, "padding": 1}),
    "depthwise": (24, 24, (3, 3), {"stride": 2, "padding": 1, "groups": 24}),
    "stem": (3, 16, (7, 7), {"stride": 2, "padding": 3}),
    "groups of 4": (16, 16, (3, 3), {"padding": 1, "groups": 4}),
    "groups of 16": (32, 64, (3, 3), {"padding": 1, "groups": 2}),
}
ODD_FORMS = {
    "pointwise": (19, 5, (1, 1), {}),
    "pointwise, strided": (16, 8, (1, 1), {"stride": 2}),
    "pointwise, padded": (16, 8, (1, 1), {"padding": (0, 2)}),
    "dilated": (17, 9, (2, 3), {"stride": (2, 3), "dilation": (2, 2), "padding": (3, 0)}),
    "same": (16, 8, (2, 4), {"padding": "same", "dilation": (3, 1)}),
    "valid": (4, 8, (9, 11), {"padding": "valid"}),
    "patches": (16, 8, (9, 9), {"stride": 9}),
    "uneven groups": (15, 6, (3, 2), {"groups": 3, "stride": (1, 2)}),
    "multiplier": (4, 8, (3, 3), {"groups": 4}),
    "depthwise, dilated": (70, 70, (5, 2), {"groups": 70, "dilation": 2, "padding": [4, 1], "stride": (3, 2)}),
    "groups of 8": (16, 16, (2, 5), {"groups": 2, "padding": "same"}),
}


def check(form, dtype, device="cpu", batch=(2,), layout=torch.channels_last):
    (inputs, outputs, taps, options), normal = form, draws()
    x, weight = normal(*batch, inputs, 9, 11), normal(outputs, inputs // options.get("groups", 1), *taps)
    arrays = [each.to(dtype, memory_format=layout) for each in (x, weight)] + [normal(outputs).to(dtype)]
    assert_same_outcome(
        lambda *x: ops.conv2d(*x, **options), lambda *x: functional.conv2d(*x, **options), arrays, device
    )


@on("emulator")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_kernel(form, device):
    check(form, torch.bfloat16, device)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("form", (FORMS | ODD_FORMS).values(), ids=FORMS | ODD_FORMS)
def test_each_form(form, layout):
    check(form, torch.float32, layout=layout)


@pytest.mark.parametrize("batch", [(), (0,)])
@pytest.mark.parametrize("form", ["strided", "depthwise"])
def test_one_image_or_none(form, batch):
    check(FORMS[form], torch.float32, batch=batch, layout=torch.contiguous_format)


def test_the_result_has_the_layout_of_the_input():
    x, weight = torch.ones(2, 4, 5, 5), torch.ones(3, 4, 2, 2)
    assert ops.conv2d(x, weight).is_contiguous()
    assert ops.conv2d(x.to(memory_format=torch.channels_last), weight).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [1, 4, 12, 16, 48])
def test_a_nan_stays_in_its_group(size):
    x = torch.ones(1, 2 * size, 4, 4)
    x[:, size:] = math.nan
    out = ops.conv2d(x, torch.ones(2 * size, size, 3, 3), groups=2)
    assert out[:, :size].eq(9 * size).all() and out[:, size:].isnan().all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input", torch.ones(4, 4)),
        ("input", torch.ones(1, 4, 2, 9)),
        ("weight", torch.ones(4, 2, 3, 3)),
        ("bias", torch.ones(3)),
        ("stride", 0),
        ("stride", (1, 1, 1)),
        ("padding", -1),
        ("padding", "full"),
        ("dilation", 1.5),
        ("groups", 3),
    ],
)
def test_wrong_arguments_are_named(name, value):
    with pytest.raises(tile.Error, match=f"`{name}` must"):
        ops.conv2d(**{"input": torch.ones(1, 4, 5, 5), "weight": torch.ones(4, 4, 3, 3)} | {name: value})


def check_causal(tokens, width, dtype, activation, is_channels_last, device="cpu"):
    def plain(x, weight, bias=None):
        out = functional.conv1d(functional.pad(x, (width - 1, 0)), weight[:, None], bias, groups=len(weight))
        return functional.silu(out) if activation else out

    normal = draws()
    x = normal(2, tokens, 136).mT if is_channels_last else normal(2, 136, tokens)
    arrays = [x.to(dtype), normal(136, width), normal(136)][: 2 + bool(activation)]
    assert_same_outcome(lambda *x: ops.causal_conv1d(*x, activation=activation), plain, arrays, device)


@on("emulator")
def test_causal_conv1d(device):
    check_causal(40, 4, torch.bfloat16, "silu", True, device)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(("tokens", "width", "activation"), [(1, 4, "silu"), (270, 3, None), (20, 1, "silu")])
def test_causal_conv1d_at_any_size(tokens, width, activation, is_channels_last):
    check_causal(tokens, width, torch.float32, activation, is_channels_last)
