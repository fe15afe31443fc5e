"""Dense and batched linear algebra, and signal processing."""

import torch

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

twin = twins_of(__name__)


def floats(bench, *shapes):
    return tuple(bench.normal(*shape, dtype=torch.float32) for shape in shapes)


@tile.kernel
def cholesky_factors(matrices, factors):
    """The lower Cholesky factor of each small matrix, by rank-one updates."""
    batch, size, _ = matrices.shape
    for b in tile.grid(batch):
        a, i = matrices[b], tile.arange(size)
        for j in range(size):
            column = a[:, j]
            column = tile.where(i >= j, column * tile.rsqrt(column[j]), 0.0)
            a = tile.where(i[None, :] == j, column[:, None], a - column[:, None] * column[None, :])
        factors[b] = a


def cholesky(bench):
    batch, size = bench.size((12000, 32), (3, 8))

    def make_arrays():
        (x,) = floats(bench, (batch, size, size))
        return (x @ x.mT / size + torch.eye(size, device=bench.device),)

    def call(matrices):
        launch(cholesky_factors, matrices, factors := torch.empty_like(matrices))
        return factors

    return Row(
        title="Batched 32x32 Cholesky",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=lambda matrices: torch.linalg.cholesky(matrices.double()),
        tolerance=1e-4,
        baseline=twin("cholesky"),
        bytes=8 * batch * size**2,
    )


@tile.kernel
def small_products(a, b, c):
    """The product of each pair of small matrices."""
    for i in tile.grid(a.shape[0]):
        c[i] = a[i] @ b[i]


def batched_sgemm(bench):
    batch, m, n, k = bench.size((6000, 48, 48, 40), (3, 12, 10, 7))

    def call(a, b):
        launch(small_products, a, b, c := a.new_empty(batch, m, n))
        return c

    return Row(
        title="Batched 48x48x40 SGEMM",
        group="Batch 2",
        make_arrays=lambda: floats(bench, (batch, m, k), (batch, k, n)),
        call=call,
        reference=lambda a, b: a.double() @ b.double(),
        tolerance=1e-5,
        baseline=Baseline("cuBLAS", torch.bmm),
        flop=2 * batch * m * n * k,
        bytes=4 * batch * (m * k + k * n + m * n),
    )


@tile.kernel
def transposed_gemv(a, x, y, BK: tile.Const = tile.auto, BN: tile.Const = tile.auto):
    """`a.T @ x` for a row-major `a`."""
    K, N = a.shape
    for n in tile.grid(tile.tiles(N, BN)):
        total = tile.zeros((BN,), a.dtype)
        for k in tile.tiles(K, BK):
            total += tile.sum(a[k, n] * x[k][:, None], axis=0)
        y[n] = total


def dgemv(bench):
    k, n = bench.size((3000, 14000), (150, 141))

    def call(a, x):
        launch(transposed_gemv, a, x, y := a.new_empty(n))
        return y

    return Row(
        title="Transposed DGEMV",
        group="Batch 2",
        make_arrays=lambda: (bench.normal(k, n, dtype=torch.float64), bench.normal(k, dtype=torch.float64)),
        call=call,
        reference=lambda a, x: (a * x[:, None]).sum(0),
        tolerance=1e-6,
        baseline=Baseline("cuBLAS", lambda a, x: torch.mv(a.T, x)),
        flop=2 * k * n,
        bytes=8 * (k * n + k + n),
    )


@tile.kernel
def decimate(signal, taps, out, FACTOR: tile.Const = 4, BLOCK: tile.Const = 512):
    """Every `FACTOR`th output of a FIR filter, summed over its polyphase branches."""
    channels, length = out.shape
    frames, phases = signal.reshape(channels, -1, FACTOR), taps.reshape(-1, FACTOR)
    for c, n in tile.grid(channels, tile.tiles(length, BLOCK)):
        acc = tile.zeros((BLOCK, FACTOR))
        for j in range(phases.shape[0]):
            acc += frames[c, tile.span(n.start + j, BLOCK), :] * phases[j, :]
        out[c, n] = acc.sum(axis=1)


def decimation(bench):
    channels, samples, count = bench.size((48, 480_000, 64), (2, 2300, 16))
    length = (samples - count) // 4 + 1

    def call(signal, taps):
        launch(decimate, signal, taps, out := signal.new_empty(channels, length))
        return out

    return Row(
        title="Polyphase FIR decimation by 4",
        group="Batch 2",
        make_arrays=lambda: floats(bench, (channels, samples), (count,)),
        call=call,
        reference=lambda signal, taps: sum(taps[j] * signal[:, j::4][:, :length].double() for j in range(count)),
        tolerance=1e-5,
        baseline=twin("decimation"),
        flop=2 * channels * length * count,
        bytes=4 * channels * (samples + length),
    )


def compose(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@tile.kernel
def smooth(signal, poles, out, BLOCK: tile.Const = 2048):
    """The one-pole low-pass filter `y[t] = pole * y[t - 1] + (1 - pole) * x[t]`, with a pole for each channel."""
    channels, samples = signal.shape
    for c in tile.grid(channels):
        pole, state = poles[c], 0.0
        for t in tile.tiles(samples, BLOCK):
            decay, y = tile.scan(compose, (tile.full((BLOCK,), pole), (1 - pole) * signal[c, t]), axis=0)
            y += decay * state
            out[c, t] = y
            state = y[-1]


def iir(bench):
    channels, samples = bench.size((640, 44100), (2, 2300))

    def call(signal, poles):
        launch(smooth, signal, poles, out := torch.empty_like(signal))
        return out

    def reference(signal, poles):
        pole = poles.double()[:, None]
        y = (1 - pole) * signal
        for shift in (2**i for i in range((samples - 1).bit_length())):
            y[:, shift:] += pole**shift * y[:, :-shift]
        return y

    return Row(
        title="One-pole IIR filter",
        group="Batch 2",
        make_arrays=lambda: (
            *floats(bench, (channels, samples)),
            0.8 + 0.19 * torch.rand(channels, device=bench.device),
        ),
        call=call,
        reference=reference,
        tolerance=1e-4,
        baseline=twin("iir"),
        bytes=8 * channels * samples,
    )


def rows(bench):
    return [make(bench) for make in (cholesky, batched_sgemm, dgemv, decimation, iir)]
