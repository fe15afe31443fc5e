"""Triton twins of the image processing kernels."""

import torch
import triton
import triton.language as tl


def configs(*choices):
    return [triton.Config({"BH": bh, "BW": bw}, num_warps=warps) for bh, bw, warps in choices]


def patches(N, H, W):
    return lambda c: (triton.cdiv(W, c["BW"]), triton.cdiv(H, c["BH"]), N)


@triton.autotune(configs((4, 128, 4), (8, 128, 4), (8, 128, 8), (16, 64, 4), (2, 128, 4), (8, 32, 2)), key=["H", "W"])
@triton.jit
def _bilateral(image, out, H, W, SPACE: tl.constexpr, RANGE: tl.constexpr, BH: tl.constexpr, BW: tl.constexpr):
    y, x = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.program_id(0) * BW + tl.arange(0, BW)[None, :]
    at = (tl.program_id(2) * H + y) * W + x
    centre = tl.load(image + at, mask=(y < H) & (x < W), other=0.0)
    total, norm = tl.zeros((BH, BW), tl.float32), tl.zeros((BH, BW), tl.float32)
    for dy in tl.static_range(-2, 3):
        for dx in tl.static_range(-2, 3):
            inside = (y + dy >= 0) & (y + dy < H) & (x + dx >= 0) & (x + dx < W)
            near = tl.load(image + at + dy * W + dx, mask=inside, other=0.0)
            weight = tl.exp2(-RANGE * (near - centre) * (near - centre) - SPACE * (dy * dy + dx * dx))
            total += weight * near
            norm += weight
    tl.store(out + at, tl.div_rn(total, norm), mask=(y < H) & (x < W))


def bilateral(image, space, tone):
    out = torch.empty_like(image)
    _bilateral[patches(*image.shape)](image, out, *image.shape[1:], space, tone)
    return out


@triton.jit
def _neighbours(positions, size, ratio):
    source = tl.maximum((positions.to(tl.float32) + 0.5) * ratio - 0.5, 0.0)
    first = tl.minimum(source.to(tl.int32), size - 1)
    return first, tl.minimum(first + 1, size - 1), source - first


@triton.autotune(configs((8, 64, 4), (4, 32, 4), (8, 32, 4), (16, 32, 4), (4, 128, 8), (2, 256, 4)), key=["OH", "OW"])
@triton.jit
def _resize(image, mean, inverse_std, out, H, W, OH, OW, down, across, BH: tl.constexpr, BW: tl.constexpr):
    n = tl.program_id(2)
    y, x = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.program_id(0) * BW + tl.arange(0, BW)[None, :]
    y0, y1, fy = _neighbours(y, H, down)
    x0, x1, fx = _neighbours(x, W, across)
    above, below = image + (n * H + y0) * W * 3, image + (n * H + y1) * W * 3
    for i in tl.static_range(3):
        a, b = tl.load(above + x0 * 3 + i).to(tl.float32), tl.load(above + x1 * 3 + i).to(tl.float32)
        c, d = tl.load(below + x0 * 3 + i).to(tl.float32), tl.load(below + x1 * 3 + i).to(tl.float32)
        upper, lower = a + (b - a) * fx, c + (d - c) * fx
        value = (upper + (lower - upper) * fy - tl.load(mean + i)) * tl.load(inverse_std + i)
        tl.store(out + ((n * 3 + i) * OH + y) * OW + x, value, mask=(y < OH) & (x < OW))


def resize(image, mean, inverse_std, OH, OW):
    N, H, W, _ = image.shape
    out = image.new_empty(N, 3, OH, OW, dtype=torch.float16)
    _resize[patches(N, OH, OW)](image, mean, inverse_std, out, H, W, OH, OW, H / OH, W / OW)
    return out


@triton.autotune(
    [
        triton.Config({"BH": bh, "LOCAL": local}, num_warps=warps)
        for bh, warps in ((8, 4), (8, 8), (16, 8))
        for local in (True, False)
    ],
    key=["height", "width"],
    reset_to_zero=["counts"],
)
@triton.jit
def _histograms(
    image, counts, height: tl.constexpr, width, R: tl.constexpr, BW: tl.constexpr, BH: tl.constexpr, LOCAL: tl.constexpr
):
    region = tl.program_id(0)
    corner = image + region // R * height * R * width + region % R * width
    rows, x = tl.arange(0, BH)[:, None], tl.arange(0, BW)[None, :]
    total = tl.zeros((256,), tl.int32)
    for start in range(0, height, BH):
        inside = (start + rows < height) & (x < width)
        levels = tl.load(corner + (start + rows) * R * width + x, mask=inside, other=0).to(tl.int32)
        if LOCAL:
            total += tl.histogram(levels.reshape(BH * BW), 256)
        else:
            tl.atomic_add(counts + region * 256 + levels, 1, mask=inside, sem="relaxed")
    if LOCAL:
        bins, padding = tl.arange(0, 256), (height + BH - 1) // BH * BH * BW - height * width
        tl.store(counts + region * 256 + bins, total - tl.where(bins == 0, padding, 0))


def histograms(image, regions):
    N, height, width = len(image), image.shape[1] // regions, image.shape[2] // regions
    counts = image.new_zeros(N, regions, regions, 256, dtype=torch.int32)
    _histograms[(N * regions**2,)](image, counts, height, width, regions, triton.next_power_of_2(width))
    return counts


@triton.autotune(
    configs((8, 128, 4), (16, 128, 4), (16, 128, 8), (4, 256, 4), (8, 256, 4), (4, 512, 4)), key=["H", "W"]
)
@triton.jit
def _nv12(luma, chroma, rgb, H, W, BH: tl.constexpr, BW: tl.constexpr):
    n = tl.program_id(2)
    i, j = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.program_id(0) * BW + tl.arange(0, BW)[None, :]
    inside = (i < H) & (j < W)
    y = (tl.load(luma + (n * H + i) * W + j, mask=inside).to(tl.float32) - 16) * (1 / 219)
    uv = (tl.load(chroma + (n * H + i) // 2 * W + j, mask=inside).to(tl.float32) - 128) * (1 / 224)
    u, v = tl.split(uv.reshape(BH, BW // 2, 2))
    u, v = tl.interleave(u, u), tl.interleave(v, v)
    red = rgb + (n * 3 * H + i) * W + j
    tl.store(red, tl.clamp(y + 1.5748 * v, 0.0, 1.0), mask=inside)
    tl.store(red + H * W, tl.clamp(y - 0.1873 * u - 0.4681 * v, 0.0, 1.0), mask=inside)
    tl.store(red + 2 * H * W, tl.clamp(y + 1.8556 * u, 0.0, 1.0), mask=inside)


def nv12(luma, chroma):
    N, H, W = luma.shape
    rgb = luma.new_empty(N, 3, H, W, dtype=torch.float16)
    _nv12[patches(N, H, W)](luma, chroma, rgb, H, W)
    return rgb
