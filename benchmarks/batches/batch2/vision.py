"""Image processing: a filter, a warp, resampling, histograms and colour conversion."""

import itertools
import math

import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

twin = twins_of(__name__)


def pixels(bench, *shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=bench.device)


@tile.kernel
def bilateral_filter(image, out, SPACE: tile.Const, RANGE: tile.Const, BH: tile.Const = 16, BW: tile.Const = 128):
    """A 5x5 mean, weighted by `2 ** -(SPACE * distance**2 + RANGE * difference**2)`, over a zero border."""
    N, H, W = image.shape
    for n, y, x in tile.grid(N, tile.tiles(H, BH), tile.tiles(W, BW)):
        centre = image[n, y, x]
        total, norm = 0.0, 0.0
        for dy in tile.unroll(range(-2, 3)):
            for dx in tile.unroll(range(-2, 3)):
                near = image[n, tile.span(y.start + dy, BH), tile.span(x.start + dx, BW)]
                weight = tile.exp2(-RANGE * (near - centre) ** 2 - SPACE * (dy * dy + dx * dx))
                total += weight * near
                norm += weight
        out[n, y, x] = total / norm


def bilateral(bench):
    n, h, w = bench.size((6, 1080, 1920), (2, 19, 141))
    space, tone = 0.3, 18.0

    def call(image):
        launch(bilateral_filter, image, out := torch.empty_like(image), space, tone)
        return out

    def reference(image):
        padded, total, norm = functional.pad(image, (2, 2, 2, 2)), 0, 0
        for i, j in itertools.product(range(5), repeat=2):
            near = padded[:, i : i + h, j : j + w]
            weight = torch.exp2(-tone * (near - image) ** 2 - space * ((i - 2) ** 2 + (j - 2) ** 2))
            total, norm = total + weight * near, norm + weight
        return total / norm

    return Row(
        title="5x5 bilateral filter",
        group="Batch 2",
        make_arrays=lambda: (torch.rand(n, h, w, device=bench.device),),
        call=call,
        reference=reference,
        tolerance=1e-4,
        baseline=twin("bilateral", space, tone),
        bytes=8 * n * h * w,
    )


@tile.kernel
def sample_grid(image, grid, out, BH: tile.Const = 8, BW: tile.Const = 64):
    """Bilinear samples at coordinates between -1 and 1, with aligned corners and zeros outside."""
    N, C, H, W = image.shape
    for n, y, x in tile.grid(N, tile.tiles(out.shape[2], BH), tile.tiles(out.shape[3], BW)):
        u = (grid[n, y, x, 0] + 1) * 0.5 * (W - 1)
        v = (grid[n, y, x, 1] + 1) * 0.5 * (H - 1)
        left, top = tile.floor(u).astype(tile.int32), tile.floor(v).astype(tile.int32)
        fx, fy = u - left, v - top
        for c in range(C):
            upper = tile.gather(image, (n, c, top, left)) * (1 - fx) + tile.gather(image, (n, c, top, left + 1)) * fx
            lower = tile.gather(image, (n, c, top + 1, left)) * (1 - fx)
            lower += tile.gather(image, (n, c, top + 1, left + 1)) * fx
            out[n, c, y, x] = upper * (1 - fy) + lower * fy


def warp(bench):
    n, c, h, w = bench.size((8, 3, 720, 1280), (2, 3, 13, 75))

    def make_arrays():
        y, x = torch.meshgrid(*(torch.linspace(-1, 1, size, device=bench.device) for size in (h, w)), indexing="ij")
        phase = torch.linspace(0, math.pi, n, device=bench.device)[:, None, None]
        grid = torch.stack((x + 0.03 * torch.sin(5 * y + phase), y + 0.03 * torch.cos(7 * x + phase)), -1)
        return torch.rand(n, c, h, w, device=bench.device), grid

    def call(image, grid):
        launch(sample_grid, image, grid, out := torch.empty_like(image))
        return out

    def plain(image, grid):
        return functional.grid_sample(image, grid, align_corners=True)

    return Row(
        title="Bilinear warp by a flow field",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=lambda image, grid: plain(image.double(), grid.double()),
        tolerance=1e-3,
        baseline=Baseline("grid_sample", plain),
        bytes=8 * n * h * w * (c + 1),
    )


def neighbours(positions, size, new_size):
    """The two source pixels around each target pixel's centre, and the second's weight."""
    source = tile.maximum((positions.astype(tile.float32) + 0.5) * (size / new_size) - 0.5, 0.0)
    first = source.astype(tile.int32)
    return first, tile.minimum(first + 1, size - 1), source - first


@tile.kernel
def resize_normalize(image, mean, inverse_std, out, BH: tile.Const = 8, BW: tile.Const = 64):
    """Interleaved 8-bit images, resized bilinearly and normalized into planes."""
    (N, H, W, _), (OH, OW) = image.shape, out.shape[2:]
    for n, y, x in tile.grid(N, tile.tiles(OH, BH), tile.tiles(OW, BW)):
        y0, y1, fy = neighbours(y.index, H, OH)
        x0, x1, fx = neighbours(x.index, W, OW)
        a, b, c, d = [image[n, i, j, :].astype(tile.float32) for i in (y0, y1) for j in (x0, x1)]
        upper, lower = a + (b - a) * fx[:, None], c + (d - c) * fx[:, None]
        value = upper + (lower - upper) * fy[:, None, None]
        out[n, :, y, x] = tile.transpose((value - mean[:]) * inverse_std[:], (2, 0, 1))


def resize(bench):
    n, h, w, oh, ow = bench.size((32, 720, 1280, 416, 736), (2, 23, 131, 13, 75))

    def make_arrays():
        mean, std = torch.tensor([[123.7, 116.3, 103.5], [58.4, 57.1, 57.4]], device=bench.device)
        return pixels(bench, n, h, w, 3), mean, 1 / std

    def call(image, *statistics):
        launch(resize_normalize, image, *statistics, out := image.new_empty(n, 3, oh, ow, dtype=torch.float16))
        return out

    def reference(image, mean, inverse_std):
        resized = functional.interpolate(image.permute(0, 3, 1, 2).float(), (oh, ow), mode="bilinear")
        return (resized - mean[:, None, None]) * inverse_std[:, None, None]

    return Row(
        title="Resize and normalize, HWC to CHW",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=2e-3,
        baseline=twin("resize", oh, ow),
        bytes=3 * n * (h * w + 2 * oh * ow),
    )


@tile.kernel
def region_histograms(image, counts, ROWS: tile.Const = 8, COLUMNS: tile.Const = 256):
    """A histogram of 256 grey levels for each region of an image, as CLAHE takes them."""
    N, down, across, _ = counts.shape
    height, width = image.shape[1] // down, image.shape[2] // across
    for n, i, j in tile.grid(N, down, across):
        for y in tile.tiles(i * height, (i + 1) * height, ROWS):
            for x in tile.tiles(j * width, (j + 1) * width, COLUMNS):
                levels = image[n, y, x].astype(tile.int32)
                tile.atomic_add(counts.at[n, i, j, levels], 1, mask=y.valid[:, None] & x.valid[None, :])


def histograms(bench):
    n, regions, height, width = bench.size((8, 8, 135, 240), (2, 2, 11, 37))

    def call(image):
        launch(region_histograms, image, counts := image.new_zeros(n, regions, regions, 256, dtype=torch.int32))
        return counts

    def reference(image):
        levels = image.view(n, regions, height, regions, width).transpose(2, 3).flatten(3).long()
        counts = torch.zeros(n, regions, regions, 256, device=image.device)
        return counts.scatter_add_(3, levels, torch.ones_like(levels, dtype=torch.float32))

    return Row(
        title="CLAHE region histograms",
        group="Batch 2",
        make_arrays=lambda: (pixels(bench, n, regions * height, regions * width),),
        call=call,
        reference=reference,
        tolerance=1e-6,
        baseline=twin("histograms", regions),
        bytes=n * regions**2 * (height * width + 1024),
    )


@tile.kernel
def nv12_to_rgb(luma, chroma, rgb, BH: tile.Const = 16, BW: tile.Const = 256):
    """BT.709 video with half-resolution chroma, to planes of red, green and blue between 0 and 1."""
    N, H, W = luma.shape
    for n, i, j in tile.grid(N, tile.tiles(H, BH), tile.tiles(W, BW)):
        y = (tile.float32(luma[n, i, j]) - 16) * (1 / 219)
        uv = chroma[n, tile.span(i.start // 2, BH // 2), tile.span(j.start // 2, BW // 2), :]
        uv = tile.repeat(tile.repeat((tile.float32(uv) - 128) * (1 / 224), 2, axis=0), 2, axis=1)
        u, v = uv[..., 0], uv[..., 1]
        for c, plane in enumerate((y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u)):
            rgb[n, c, i, j] = tile.clip(plane, 0.0, 1.0)


def nv12(bench):
    n, h, w = bench.size((12, 1080, 1920), (2, 18, 270))

    def call(luma, chroma):
        launch(nv12_to_rgb, luma, chroma, rgb := luma.new_empty(n, 3, h, w, dtype=torch.float16))
        return rgb

    def reference(luma, chroma):
        y = (luma.float() - 16) / 219
        u, v = ((chroma.float() - 128) / 224).repeat_interleave(2, 1).repeat_interleave(2, 2).unbind(3)
        return torch.stack((y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u), 1).clamp(0, 1)

    return Row(
        title="NV12 to planar RGB",
        group="Batch 2",
        make_arrays=lambda: (pixels(bench, n, h, w), pixels(bench, n, h // 2, w // 2, 2)),
        call=call,
        reference=reference,
        tolerance=1e-3,
        baseline=twin("nv12"),
        bytes=7.5 * n * h * w,
    )


def rows(bench):
    return [make(bench) for make in (bilateral, warp, resize, histograms, nv12)]
