"""Monte Carlo, molecular dynamics, statistics and finance."""

import itertools
import math

import torch
from torch.special import ndtr

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

GROUP = "Batch 3"
twin = twins_of(__name__)


def uniform(bench, low, high, *shape):
    return torch.empty(shape, device=bench.device).uniform_(low, high)


def black(strike, deviation):
    """The price of a call on a forward of 1."""
    d = deviation / 2 - strike.log() / deviation
    return ndtr(d) - strike * ndtr(d - deviation)


@tile.kernel
def asian_payoffs(strikes, volatilities, payoffs, steps, seed, BLOCK: tile.Const = 512):
    """Each path's payoff of a one-year call on the arithmetic mean of a driftless geometric Brownian motion."""
    options, paths = payoffs.shape
    assert steps % 4 == 0
    for o, p in tile.grid(options, tile.tiles(paths, BLOCK)):
        shock = volatilities[o] * tile.rsqrt(steps)
        log_price, total = tile.zeros(BLOCK), tile.zeros(BLOCK)
        for t in range(steps // 4):
            for z in tile.random.normal4(seed, (o * paths + p.index) * (steps // 4) + t):
                log_price += shock * z - 0.5 * shock * shock
                total += tile.exp(log_price)
        payoffs[o, p] = tile.maximum(total / steps - strikes[o], 0)


def asian(bench):
    options, paths, steps = bench.size((60, 20_000, 52), (2, 1500, 12))
    seed = 7

    def call(strikes, volatilities):
        launch(asian_payoffs, strikes, volatilities, payoffs := strikes.new_empty(options, paths), steps, seed)
        return payoffs

    def error(results, strikes, volatilities):
        """Standard errors from the price under a lognormal with the same two moments."""
        times = torch.arange(1, steps + 1, device=strikes.device).double() / steps
        moment = (volatilities[:, None, None] ** 2 * times[:, None].minimum(times)).exp().mean((1, 2))
        miss = results[0].mean(1) - black(strikes, moment.log().sqrt())
        return float((miss.abs() / results[0].std(1)).max()) * paths**0.5

    return Row(
        title="Asian option Monte Carlo",
        group=GROUP,
        make_arrays=lambda: (uniform(bench, 0.95, 1.05, options), uniform(bench, 0.1, 0.25, options)),
        call=call,
        error=error,
        tolerance=6,
        baseline=twin("asian_payoffs", paths, steps, seed),
        bytes=4 * options * paths,
    )


@tile.kernel
def lennard_jones(positions, neighbours, forces, box, cutoff, BLOCK: tile.Const = 256):
    """Forces from a full neighbour list, in reduced units and a periodic cube."""
    for i in tile.grid(tile.tiles(positions.shape[0], BLOCK)):
        own = positions[i, :]
        force = tile.zeros_like(own)
        for k in range(neighbours.shape[0]):
            d = own - positions[neighbours[k, i], :]
            d -= box * tile.floor(d * (1 / box) + 0.5)
            r2 = (d * d).sum(axis=1, keepdims=True)
            inverse = 1 / r2
            sixth = inverse**3
            force += tile.where(r2 < cutoff * cutoff, 24 * inverse * sixth * (2 * sixth - 1), 0) * d
        forces[i, :] = force


def dynamics(bench):
    side, spacing, cutoff = bench.size(70, 7), 1.06, 2.5
    atoms, box = side**3, side * spacing
    shell = [d for d in itertools.product(range(-2, 3), repeat=3) if 0 < sum(x * x for x in d) <= 6]

    def make_arrays():
        sites = torch.cartesian_prod(*[torch.arange(side, device=bench.device, dtype=torch.int32)] * 3)
        x, y, z = ((sites + sites.new_tensor(shell)[:, None]) % side).unbind(-1)
        return sites * spacing + uniform(bench, -0.08, 0.08, atoms, 3), ((x * side + y) * side + z).contiguous()

    def call(positions, neighbours):
        launch(lennard_jones, positions, neighbours, forces := torch.empty_like(positions), box, cutoff)
        return forces

    def error(results, positions, neighbours):
        d = positions - positions[neighbours]
        d -= box * (d / box).round()
        r2 = d.square().sum(-1, keepdim=True)
        forces = (24 * (2 * r2**-7 - r2**-4) * (r2 < cutoff**2) * d).sum(0)
        return float((results[0] - forces).norm() / forces.norm())

    return Row(
        title="Lennard-Jones forces",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        error=error,
        tolerance=1e-3,
        baseline=twin("lennard_jones", box, cutoff),
        bytes=atoms * (4 * len(shell) + 24),
    )


@tile.kernel
def scatter_matrices(x, out, BM: tile.Const = tile.auto, BN: tile.Const = tile.auto, BK: tile.Const = tile.auto):
    """`X^T X` for each panel of centred returns, with days down and assets across."""
    panels, days, assets = x.shape
    for p, i, j in tile.grid(panels, tile.tiles(assets, BM), tile.tiles(assets, BN)):
        acc = tile.zeros((BM, BN))
        for t in tile.tiles(days, BK):
            acc = acc + x[p, t, i].T @ x[p, t, j]
        out[p, i, j] = acc


def covariance(bench):
    panels, days, assets = bench.size((60, 1260, 504), (2, 75, 40))

    def call(x):
        launch(scatter_matrices, x, out := x.new_empty(panels, assets, assets))
        return out

    return Row(
        title="Batched scatter matrices",
        group=GROUP,
        make_arrays=lambda: (bench.normal(panels, days, assets),),
        call=call,
        reference=lambda x: x.float().mT @ x.float(),
        baseline=Baseline("cuBLAS", lambda x: torch.bmm(x.mT, x)),
        flop=2 * panels * days * assets**2,
        bytes=2 * panels * assets * (days + assets),
    )


def normal_cdf(x):
    return 0.5 + 0.5 * tile.erf(x * math.sqrt(0.5))


@tile.kernel
def implied_volatility(prices, strikes, years, out, BLOCK: tile.Const = 512):
    """Inverts Black's formula for calls on a forward of 1, by Newton's method from its inflection point."""
    for n in tile.grid(tile.tiles(prices.shape[0], BLOCK)):
        price, strike = prices[n], strikes[n]
        moneyness = -tile.log(strike)
        deviation = tile.maximum(tile.sqrt(2 * abs(moneyness)), 0.05)
        count, moving = 0, True
        while moving and count < 20:
            d = moneyness / deviation + 0.5 * deviation
            miss = normal_cdf(d) - strike * normal_cdf(d - deviation) - price
            step = miss * math.sqrt(2 * math.pi) * tile.exp(0.5 * d * d)
            deviation -= step
            moving = tile.any(n.valid & (abs(step) > 1e-4))
            count += 1
        out[n] = deviation * tile.rsqrt(years[n])


def volatility(bench):
    count = bench.size(5_000_000, 700)

    def make_arrays():
        strikes, years, truth = (uniform(bench, *ends, count) for ends in ((0.85, 1.2), (0.25, 2), (0.15, 0.6)))
        return black(strikes.double(), truth.double() * years.sqrt()).float(), strikes, years, truth

    def call(prices, strikes, years, _):
        launch(implied_volatility, prices, strikes, years, out := torch.empty_like(prices))
        return out

    return Row(
        title="Implied volatility",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=lambda *arrays: arrays[-1],
        tolerance=1e-4,
        baseline=twin("implied_volatility"),
        bytes=16 * count,
    )


@tile.kernel
def tail_risk(losses, value_at_risk, shortfall, TAIL: tile.Const[int], ROWS: tile.Const[int] = 4):
    """The least and the mean of each portfolio's `TAIL` worst losses."""
    for p in tile.grid(tile.tiles(losses.shape[0], ROWS)):
        worst, _ = tile.topk(losses[p, :], TAIL)
        value_at_risk[p] = worst[:, -1]
        shortfall[p] = worst.mean(axis=1)


def risk(bench):
    portfolios, scenarios, tail = bench.size((20_000, 1000, 25), (5, 30, 3))

    def call(losses):
        results = losses.new_empty(portfolios), losses.new_empty(portfolios)
        launch(tail_risk, losses, *results, TAIL=tail)
        return results

    def reference(losses):
        worst = losses.topk(tail).values
        return worst[:, -1], worst.mean(1)

    return Row(
        title="Value at risk and expected shortfall",
        group=GROUP,
        make_arrays=lambda: (bench.normal(portfolios, scenarios, dtype=torch.float32),),
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("tail_risk", tail),
        bytes=4 * portfolios * (scenarios + 2),
    )


def rows(bench):
    return [row(bench) for row in (asian, dynamics, covariance, volatility, risk)]
