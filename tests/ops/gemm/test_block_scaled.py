"""MXFP8, MXFP4 and NVFP4, against a decoder in torch that follows cuBLAS's description of the layout."""

import pytest

import tiledsl as tile
from tests.ops.devices import on
from tiledsl import ops

torch = pytest.importorskip("torch", reason="torch is not installed")
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
FORMATS = {"mxfp8": 0.03, "mxfp4": 0.13, "nvfp4": 0.1}
"""With the relative error that each leaves in normal numbers."""


def decoded(values, scales):
    values, scales, size = values.cpu(), scales.cpu().double(), 16 if scales.dtype == torch.float8_e4m3fn else 32
    if values.dtype == torch.uint8:
        values = E2M1[torch.stack([values & 15, values >> 4], -1).flatten(1).long()]
    row, group = torch.arange(len(values))[:, None], torch.arange(values.shape[1]) // size
    atom = row // 128 * -(-values.shape[1] // (4 * size)) + group // 4
    return values.double() * scales[atom * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4]


def quantized(x, format):
    return ops.block_quantize(x, format, global_scale=torch.ones((), device=x.device) if format == "nvfp4" else None)


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(device, torch.bfloat16)


@pytest.mark.parametrize("format", FORMATS)
def test_quantizing_is_close_and_keeps_zeros_and_nan(device, format):
    x = normal(device, 130, 96)
    x[1], x[2, 40] = 0, torch.nan
    found, x = decoded(*quantized(x, format)), x.cpu().double()
    assert (found[3:] - x[3:]).norm() < FORMATS[format] * x[3:].norm() and not found[1].any()
    assert found[2, 32:48].isnan().all() and not found[2, :32].isnan().any()


@on("emulator")
@pytest.mark.parametrize("rows", [5, 40, "quantized", "mixed"])
@pytest.mark.parametrize("format", FORMATS)
def test_products(device, format, rows):
    b, x = quantized(normal(device, 136, 288), format), normal(device, 140, 288)
    own = {"quantized": format, "mixed": "mxfp4" if format == "mxfp8" else "mxfp8"}.get(rows)
    a = quantized(x, own) if own else (x[:rows], None)
    found = ops.scaled_matmul(a[0], b[0].T, a[1], b[1], out_dtype=torch.float32)
    left = decoded(*a) if own else a[0].cpu().double()
    torch.testing.assert_close(found.cpu().double(), left @ decoded(*b).T, atol=1e-3, rtol=0)


@on()
@pytest.mark.parametrize(("format", "n", "k"), [("mxfp4", 20000, 1056), ("nvfp4", 300, 4128), ("mxfp4", 9000, 1056)])
def test_few_rows_with_and_without_split_k(device, format, n, k):
    b, x = quantized(normal(device, n, k), format), normal(device, 16, k)
    found = ops.scaled_matmul(x, b[0].T, None, b[1], out_dtype=torch.float32)
    torch.testing.assert_close(found.cpu().double(), x.cpu().double() @ decoded(*b).T, atol=2e-3, rtol=0)


@on("interpreter")
def test_a_global_scale_a_bias_and_the_dtype_of_torch(device):
    w, x, bias = normal(device, 64, 128) * 1e4, normal(device, 8, 128), normal(device, 64).float()
    values, scales = ops.block_quantize(w, "nvfp4", global_scale=(outer := w.abs().max().float() / (6 * 448)))
    b = values.view(torch.float4_e2m1fn_x2).T
    found = ops.scaled_matmul(x, b, None, scales, bias, alpha=outer, out_dtype=torch.float32)
    exact = x.double() @ w.double().T + bias
    assert (found - exact).norm() < 0.12 * exact.norm()


def test_refusals():
    x = normal("cpu", 8, 64)
    values, scales = ops.block_quantize(x)
    for words, call in {
        "multiple of 32": lambda: ops.block_quantize(x[:, :48]),
        "`format`": lambda: ops.block_quantize(x, "int4"),
        "which needs one": lambda: ops.block_quantize(x, "nvfp4"),
        "`global_scale` is for": lambda: ops.block_quantize(x, global_scale=torch.ones(())),
        "`scale_b` must have 512 elements": lambda: ops.scaled_matmul(x, values.T, None, scales[:16]),
        "along K": lambda: ops.scaled_matmul(x[:, :32], values.T, None, scales),
        "`scale_a`": lambda: ops.scaled_matmul(values, values.T, torch.ones(8, 1), scales),
    }.items():
        with pytest.raises(tile.Error, match=words):
            call()
