"""Small kernels that each stress one part of the cost model, and the prices that fit their times best.

None of them is an example, so the error of the other suites' predictions is measured on kernels not seen here.
"""

import dataclasses
import math

import torch

import tiledsl as tile
from benchmarks.harness import Baseline, Case, normal
from tiledsl.passes.scheduler.cost_model import estimate_seconds
from tiledsl.targets.hopper import SM_90


@tile.kernel
def stream(x, y, BM: tile.Const[int] = 8):
    for m, n in tile.grid(tile.tiles(x.shape[0], BM), tile.tiles(x.shape[1], 512)):
        y[m, n] = x[m, n] * 2


@tile.kernel
def gemm(a, b, c, BM: tile.Const[int] = 128, BN: tile.Const[int] = 128, BK: tile.Const[int] = 64):
    for h, m, n in tile.grid(a.shape[0], tile.tiles(a.shape[1], BM), tile.tiles(b.shape[1], BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(a.shape[2], BK):
            acc += a[h, m, k] @ b[h, n, k].T
        c[h, m, n] = acc


@tile.kernel
def layers(
    x,
    w,
    y,
    powers: tile.Const[int] = 0,
    sums: tile.Const[int] = 0,
    ramp: tile.Const[bool] = False,
    BM: tile.Const[int] = 128,
    BN: tile.Const[int] = 128,
):
    """Two dots with a chosen amount of arithmetic between them. With `ramp`, later rows use more of `w`."""
    for h, m in tile.grid(x.shape[0], tile.tiles(x.shape[1], BM)):
        rows = x[h, m, :]
        acc = tile.zeros(rows.shape, tile.float32)
        for n in tile.tiles((m.start // 128 + 1) * 128 if ramp else w.shape[2], BN):
            acc += between(rows @ w[0, h, n, :].T, powers, sums, tile.exp2).astype(x.dtype) @ w[1, h, n, :]
        y[h, m, :] = acc


def between(hidden, powers, sums, exp2):
    for _ in (None,) * powers:
        hidden = exp2(hidden * 0.75 - 4)
    for _ in (None,) * sums:
        hidden = abs(hidden) * 0.75 - 0.25
    return hidden


def _case(title, flop, shapes, reference, kernels, scale=1.0):
    return Case(
        title=f"calibrate {title}",
        flop=flop,
        make_arrays=lambda: (normal(*shapes[0]), *(normal(*shape, scale=scale) for shape in shapes[1:])),
        reference=lambda *inputs: reference(*(x.float() for x in inputs)),
        baseline=Baseline("torch", lambda *arrays: reference(*arrays[:-1])),
        kernels=kernels,
        tolerance=0.04,
    )


def _stream(rows):
    kernels = {"8 rows": stream, "2 rows": (stream, {"BM": 2})}
    return _case(f"stream {rows}", rows * 4096, [(rows, 4096)] * 2, lambda x: x * 2, kernels)


def _gemm(batch, m, n, k):
    settings = [{"BN": 256}, {"BM": 64}, {"BM": 64, "BN": 64}, {"BN": 256, "persistent": False}, {"warps": 8}]
    settings += [{"BN": 256, "cluster": 2}, {"warps": 8, "cluster": 2}, {"BN": 256, "roles": 1}]
    settings += [{"warps": 8, "stages": 1}]
    kernels = {"default": gemm} | {str(each): (gemm, each) for each in settings}
    shapes = [(batch, m, k), (batch, n, k), (batch, m, n)]
    return _case(
        f"products {batch}x{m}x{n}x{k}", 2 * batch * m * n * k, shapes, lambda a, b: a @ b.mT, kernels, k**-0.5
    )


def _layers(head_dim, hidden, powers, sums, ramp=False):
    def reference(x, w):
        rows, columns = (torch.arange(size, device=x.device) // 128 for size in (x.shape[1], hidden))
        values = between(x @ w[0].mT, powers, sums, torch.exp2)
        return (values * (columns <= rows[:, None]) if ramp else values) @ w[1]

    settings = [
        {"BN": 96 if ramp else 32 if head_dim == 256 else 64},
        {"BM": 192 if head_dim == 64 and not ramp else 64, "BN": 64},
    ]
    settings += [{"overlap": False}, {"persistent": False}, {"stages": 1, "roles": 1, "overlap": False}]
    kernels = {"default": layers} | {str(each): (layers, each) for each in settings}
    rows = hidden if ramp else 8448  # two heads of these fill a whole wave of the GPU
    heads = 256 * 1024 // hidden if ramp else max(64 * 1024 // hidden, 4) // 2
    shapes = [(heads, rows, head_dim), (2, heads, hidden, head_dim), (heads, rows, head_dim)]
    title = f"layers d={head_dim} hidden={hidden} powers={powers} sums={sums} ramp={ramp}"
    flop = 4 * heads * rows * hidden * head_dim
    case = _case(title, flop, shapes, reference, kernels, head_dim**-0.5)
    return dataclasses.replace(
        case, constants={"powers": powers, "sums": sums, "ramp": ramp, "BN": 64 if head_dim == 256 else 128}
    )


def cases():
    sizes = [(1, 512, 512, 256), (2, 1536, 1536, 1536), (3, 3072, 3072, 256), (2, 3072, 5120, 6144)]
    work = [(128, 2048, 0, 0), (128, 512, 1, 1), (128, 8192, 1, 1), (128, 2048, 1, 3), (128, 2048, 2, 0)]
    work += [(64, 4096, 1, 1), (64, 512, 1, 2), (128, 2048, 1, 1, True), (64, 2048, 1, 1, True), (256, 2048, 1, 1)]
    return [*map(_stream, (8, 1024, 32768)), *(_gemm(*size) for size in sizes), *(_layers(*each) for each in work)]


def fit(records):
    """Coordinate descent on the size of the logarithm of each prediction's ratio to its measurement."""

    def loss(prices):
        return sum(
            math.hypot(math.log(estimate_seconds(r["work"][0], prices)[0] * 1e3 / r["ms"]), 0.01) for r in records
        )

    prices = SM_90.coefficients
    for step in [1.5] * 20 + [1.1] * 40 + [1.01] * 60:
        for name, value in dataclasses.asdict(prices).items():
            prices = min((dataclasses.replace(prices, **{name: value * f}) for f in (1, step, 1 / step)), key=loss)
    return prices, loss(prices) / len(records)


def summarise(records):
    prices, spread = fit([record for record in records if "work" in record])
    listed = ", ".join(f"{name}={value:.3g}" for name, value in dataclasses.asdict(prices).items())
    print(f"prices that fit with a mean error of {spread:.1%}: {listed}")
