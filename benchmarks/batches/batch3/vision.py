"""Vision transformers, detection, video and 3D."""

import itertools
import math

import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

GROUP = "Batch 3"
twin = twins_of(__name__)


@tile.kernel
def swin_attention(qkv, bias, out, side, WINDOW: tile.Const = 7, SHIFT: tile.Const = 3):
    """Attention within the cyclically shifted windows of a square image, with a relative position bias."""
    batch, _, _, heads, dim = qkv.shape
    for b, wy, wx, h in tile.grid(batch, side // WINDOW, side // WINDOW, heads):
        t = tile.arange(64)
        y, x = wy * WINDOW + t // WINDOW + SHIFT, wx * WINDOW + t % WINDOW + SHIFT
        real = t < WINDOW * WINDOW
        tokens = tile.where(real, y % side * side + x % side, -1)
        region = tile.where(y >= side, 2, 0) + tile.where(x >= side, 1, 0)
        q, k, v = (qkv[b, tokens, i, h, :] for i in (0, 1, 2))
        scores = q @ k.T * (1 / math.sqrt(dim)) + bias[h, :64, :64]
        scores = tile.where((region[:, None] == region[None, :]) & real[None, :], scores, -1e30)
        p = tile.exp(scores - scores.max(axis=1, keepdims=True))
        p = p / p.sum(axis=1, keepdims=True)
        out[b, tokens, h, :] = p.astype(v.dtype) @ v


def swin(bench):
    batch, side, heads, dim = bench.size((48, 56, 4, 32), (1, 14, 2, 32))
    dtype, count = bench.size(torch.bfloat16, torch.float16), side // 7

    def call(qkv, bias):
        launch(swin_attention, qkv, bias, out := qkv.new_empty(batch, side * side, heads, dim), side)
        return out

    def reference(qkv, bias):
        def windows(image):
            return image.roll((-3, -3), (0, 1)).view(count, 7, count, 7).transpose(1, 2).reshape(-1, 49)

        at = torch.arange(side, device=qkv.device)
        tokens, region = windows(at[:, None] * side + at), windows((at[:, None] < 3) * 2 + (at < 3))
        q, k, v = qkv[:, tokens].float().permute(3, 0, 1, 4, 2, 5)
        hidden = region[:, None, :, None] != region[:, None, None, :]
        p = (q @ k.mT * dim**-0.5 + bias).masked_fill(hidden, -math.inf).softmax(-1)
        return (p @ v).transpose(2, 3).flatten(1, 2)[:, tokens.flatten().argsort()]

    return Row(
        title="Swin shifted-window attention",
        group=GROUP,
        make_arrays=lambda: (
            bench.normal(batch, side * side, 3, heads, dim, dtype=dtype),
            bench.normal(heads, 49, 49, dtype=dtype),
        ),
        call=call,
        reference=reference,
        baseline=twin("swin_attention", side),
        flop=4 * batch * side**2 * heads * 49 * dim,
        bytes=8 * batch * side**2 * heads * dim,
    )


@tile.kernel
def tubelet_embedding(video, w, position, out, BM: tile.Const = 128, BN: tile.Const = 128, BK: tile.Const = 64):
    """Projects each 2 x 16 x 16 tubelet of a video to a token, and adds its position's embedding."""
    batch, tokens, width = out.shape
    down, across = video.shape[3] // 16, video.shape[4] // 16
    for b, m, n in tile.grid(batch, tile.tiles(tokens, BM), tile.tiles(width, BN)):
        i = m.index[:, None]
        t, y, x = i // (down * across) * 2, i // across % down * 16, i % across * 16
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(w.shape[1], BK):
            j = k.index[None, :]
            pixels = tile.gather(video, (b, j // 512, t + j // 256 % 2, y + j // 16 % 16, x + j % 16))
            acc += pixels @ w[n, k].T
        out[b, m, n] = acc + position[m, n]


def tubelets(bench):
    batch, frames, side, width = bench.size((8, 16, 224, 768), (2, 4, 48, 40))
    dtype, count = bench.size(torch.bfloat16, torch.float16), side // 16
    tokens = frames // 2 * count**2

    def call(video, w, position):
        launch(tubelet_embedding, video, w, position, out := video.new_empty(batch, tokens, width))
        return out

    def reference(video, w, position):
        pixels = video.view(batch, 3, frames // 2, 2, count, 16, count, 16).permute(0, 2, 4, 6, 1, 3, 5, 7)
        return pixels.reshape(batch, tokens, -1).float() @ w.float().T + position

    return Row(
        title="Tubelet embedding",
        group=GROUP,
        make_arrays=lambda: (
            bench.normal(batch, 3, frames, side, side, dtype=dtype),
            bench.normal(width, 1536, scale=0.03, dtype=dtype),
            bench.normal(tokens, width, dtype=dtype),
        ),
        call=call,
        reference=reference,
        baseline=twin("tubelet_embedding"),
        flop=2 * batch * tokens * width * 1536,
        bytes=2 * (batch * tokens * (1536 + width) + width * (1536 + tokens)),
    )


@tile.kernel
def deformable_attention(value, levels, points, weights, out, BQ: tile.Const = 32):
    """Weighted sums of bilinear samples from a feature pyramid. A level is its height, width and first row."""
    batch, queries, heads, level_count, point_count = weights.shape
    for b, q, h in tile.grid(batch, tile.tiles(queries, BQ), heads):
        acc = tile.zeros((BQ, value.shape[3]))
        for level in range(level_count):
            height, width, first = levels[level, 0], levels[level, 1], levels[level, 2]
            for p in range(point_count):
                x = points[b, q, h, level, p, 0] * width - 0.5
                y = points[b, q, h, level, p, 1] * height - 0.5
                weight = weights[b, q, h, level, p]
                left, top = tile.floor(x), tile.floor(y)
                for dy, wy in (0, 1 - (y - top)), (1, y - top):
                    for dx, wx in (0, 1 - (x - left)), (1, x - left):
                        row, column = top.astype(tile.int32) + dy, left.astype(tile.int32) + dx
                        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                        corner = tile.load(value.at[b, first + row * width + column, h, :], mask=inside[:, None])
                        acc += (weight * wy * wx)[:, None] * corner
        out[b, q, h, :] = acc


def deformable(bench):
    shapes = bench.size([(80, 107), (40, 54), (20, 27), (10, 14)], [(5, 7), (3, 4)])
    batch, heads, dim, samples = bench.size((2, 8, 32, 4), (1, 2, 32, 2))
    *starts, queries = itertools.accumulate((h * w for h, w in shapes), initial=0)
    dtype = bench.size(torch.bfloat16, torch.float16)

    def make_arrays():
        def centres(n):
            return (torch.arange(n, device=bench.device) + 0.5) / n

        origins = torch.cat([torch.cartesian_prod(centres(h), centres(w)).flip(1) for h, w in shapes])
        offsets = bench.normal(batch, queries, heads, len(shapes), samples, 2, scale=0.03, dtype=torch.float32)
        weights = bench.normal(batch, queries, heads, len(shapes) * samples, dtype=torch.float32).softmax(-1)
        levels = [(*shape, start) for shape, start in zip(shapes, starts, strict=True)]
        return (
            bench.normal(batch, queries, heads, dim, dtype=dtype),
            torch.tensor(levels, dtype=torch.int32, device=bench.device),
            origins[:, None, None, None] + offsets,
            weights.unflatten(-1, (-1, samples)),
        )

    def call(value, *rest):
        launch(deformable_attention, value, *rest, out := torch.empty_like(value))
        return out

    def reference(value, _, points, weights):
        total = 0
        for level, ((h, w), start) in enumerate(zip(shapes, starts, strict=True)):
            image = value[:, start : start + h * w].float().permute(0, 2, 3, 1).reshape(-1, dim, h, w)
            where, weight = (x[:, :, :, level].transpose(1, 2).flatten(0, 1) for x in (points, weights))
            total += (functional.grid_sample(image, 2 * where - 1, align_corners=False) * weight[:, None]).sum(-1)
        return total.view(batch, heads, dim, queries).permute(0, 3, 1, 2)

    return Row(
        title="Multi-scale deformable attention",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("deformable_attention"),
        bytes=batch * queries * heads * (4 * dim + 12 * len(shapes) * samples),
    )


@tile.kernel
def overlap_bits(boxes, bits, threshold, BM: tile.Const = 64, WORDS: tile.Const = 4):
    """NMS's bit matrix: for each box, the later boxes whose IoU with it is above the threshold."""
    batch, count, words = bits.shape
    for b, m, w in tile.grid(batch, tile.tiles(count, BM), tile.tiles(words, WORDS)):
        n = tile.span(w.start * 32, WORDS * 32)
        if n.stop <= m.start:
            bits[b, m, w] = 0
            continue
        p, q = boxes[b, m, :][:, None, :], boxes[b, n, :][None, :, :]
        width = tile.minimum(p[..., 2], q[..., 2]) - tile.maximum(p[..., 0], q[..., 0])
        height = tile.minimum(p[..., 3], q[..., 3]) - tile.maximum(p[..., 1], q[..., 1])
        shared = tile.maximum(width, 0) * tile.maximum(height, 0)
        areas = [(box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (p, q)]
        hit = (shared > threshold * (areas[0] + areas[1] - shared)) & (n.index[None, :] > m.index[:, None])
        bits[b, m, w] = tile.pack(hit.astype(tile.int32), 1, dtype=tile.int32)


def nms(bench):
    batch, count, threshold = *bench.size((12, 4500), (2, 210)), 0.5
    words = -(-count // 32)

    def make_arrays():
        corner = torch.randint(0, 400, (batch, count, 2), device=bench.device)
        return (torch.cat([corner, corner + torch.randint_like(corner, 50, 300)], -1).float(),)

    def call(boxes):
        launch(overlap_bits, boxes, bits := boxes.new_empty(batch, count, words, dtype=torch.int32), threshold)
        return bits

    def error(results, boxes):
        wrong, shifts = 0, torch.arange(32, device=boxes.device, dtype=torch.int32)
        for bits, box in zip(results[0], boxes, strict=True):
            low, high = box[:, :2], box[:, 2:]
            shared = (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0).prod(-1)
            area = (high - low).prod(-1)
            hit = (shared > threshold * (area[:, None] + area - shared)).triu(1)
            wrong += ((bits[..., None] >> shifts & 1).flatten(1)[:, :count] != hit).sum()
        return float(wrong)

    return Row(
        title="NMS bit matrix",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        error=error,
        tolerance=0.5,
        baseline=twin("overlap_bits", threshold),
        bytes=batch * count * (16 + 4 * words),
    )


@tile.kernel
def splat(means, conics, opacities, colors, ids, starts, image, CHUNK: tile.Const = 16):
    """Blends the sorted Gaussians of each 16 x 16 patch front to back, until all of it is opaque."""
    _, height, width = image.shape
    for y, x in tile.grid(tile.tiles(height, 16), tile.tiles(width, 16)):
        patch = y.number * tile.cdiv(width, 16) + x.number
        pixel = tile.arange(256)
        px, py = x.start + pixel % 16 + 0.5, y.start + pixel // 16 + 0.5
        light = tile.ones(256)
        rgb = [tile.zeros(256)] * 3
        for chunk in tile.tiles(starts[patch], starts[patch + 1], CHUNK):
            g = ids[chunk]
            dx, dy = px - means[g, 0][:, None], py - means[g, 1][:, None]
            a, b, c = (conics[g, i][:, None] for i in (0, 1, 2))
            opacity = tile.where(chunk.valid, opacities[g], 0)[:, None]
            alpha = tile.minimum(opacity * tile.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy), 0.99)
            through = tile.cumprod(1 - alpha, axis=0)
            weight = light * alpha * through / (1 - alpha)
            rgb = [total + (weight * colors[g, i][:, None]).sum(axis=0) for i, total in enumerate(rgb)]
            light *= through[-1]
            if light.max() < 1e-4:
                break
        for i in 0, 1, 2:
            image[i, y, x] = (rgb[i] + light).reshape(16, 16)


def splatting(bench):
    height, width, each, longest = bench.size((720, 1280, 32, 160), (27, 40, 8, 40))
    down, across = -(-height // 16), -(-width // 16)
    patches = down * across

    def make_arrays():
        def uniform(*shape):
            return torch.rand(patches * each, *shape, device=bench.device)

        home = torch.arange(patches * each, device=bench.device) // each
        means = 16 * (torch.stack([home % across, home // across], 1) + uniform(2))
        a, c = ((3 + 12 * uniform()) ** -2 for _ in range(2))
        conics = torch.stack([a, (uniform() - 0.5) * (a * c).sqrt(), c], 1)
        counts = torch.randint(longest // 8, longest + 1, (patches,), device=bench.device)
        patch = torch.repeat_interleave(counts)
        near = patch + torch.randint_like(patch, -1, 2) + across * torch.randint_like(patch, -1, 2)
        ids = near.clamp(0, patches - 1) * each + torch.randint_like(patch, each)
        return means, conics, uniform(), uniform(3), ids.int(), functional.pad(counts.cumsum(0), (1, 0)).int()

    def call(means, *rest):
        launch(splat, means, *rest, image := means.new_empty(3, height, width))
        return image

    def reference(means, conics, opacities, colors, ids, starts):
        y, x = torch.arange(height, device=ids.device)[:, None], torch.arange(width, device=ids.device)
        patch = y // 16 * across + x // 16
        first, stop, light, image = starts[patch], starts[patch + 1], torch.ones_like(patch).float(), 0
        for i in range(longest):
            g = ids[(first + i).clamp(max=len(ids) - 1)]
            dx, dy, (a, b, c) = x + 0.5 - means[g, 0], y + 0.5 - means[g, 1], conics.T[:, g]
            alpha = (opacities[g] * (-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy).exp()).clamp(max=0.99)
            alpha = alpha * (first + i < stop)
            image, light = image + light * alpha * colors.T[:, g], light * (1 - alpha)
        return image + light

    return Row(
        title="Gaussian splat blending",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-3,
        baseline=twin("splat", height, width),
        bytes=12 * height * width + patches * (36 * each + 2 * longest),
    )


def rows(bench):
    return [row(bench) for row in (swin, tubelets, deformable, nms, splatting)]
