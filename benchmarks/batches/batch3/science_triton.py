"""Triton twins of the kernels in `science`."""

import torch
import triton
import triton.language as tl

from .maths_triton import exp, tuned


@tuned("BLOCK", (128, 4, 1), (256, 4, 1), (512, 4, 1), (256, 8, 1), (512, 8, 1))
@triton.jit
def _asian_payoffs(strikes, volatilities, payoffs, paths, steps: tl.constexpr, seed, BLOCK: tl.constexpr):
    p, o = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    shock = tl.load(volatilities + o) * tl.rsqrt(steps * 1.0)
    log_price, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for t in range(steps // 4):
        normals = tl.randn4x(seed, (o * paths + p) * (steps // 4) + t)
        for i in tl.static_range(4):
            log_price += shock * normals[i] - 0.5 * shock * shock
            total += exp(log_price)
    tl.store(payoffs + o * paths + p, tl.maximum(total / steps - tl.load(strikes + o), 0.0), p < paths)


def asian_payoffs(strikes, volatilities, paths, steps, seed):
    payoffs = strikes.new_empty(len(strikes), paths)
    _asian_payoffs[lambda t: (triton.cdiv(paths, t["BLOCK"]), len(strikes))](
        strikes, volatilities, payoffs, paths, steps, seed
    )
    return payoffs


@triton.jit
def _nearest_image(d, box, per_box):
    return d - box * tl.floor(d * per_box + 0.5)


@tuned("BLOCK UNROLL", (128, 1, 4, 1), (128, 4, 4, 1), (256, 1, 4, 1), (256, 2, 4, 1), (256, 4, 8, 1), (64, 8, 2, 1))
@triton.jit
def _lennard_jones(
    positions, neighbours, forces, atoms, box, per_box, cutoff,
    K: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own, inside = positions + 3 * i, i < atoms
    x, y, z = tl.load(own, inside, 0.5), tl.load(own + 1, inside, 0.5), tl.load(own + 2, inside, 0.5)
    fx, fy, fz = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
    for k in tl.range(K, loop_unroll_factor=UNROLL):
        other = positions + 3 * tl.load(neighbours + k * atoms + i, inside, 0)
        dx = _nearest_image(x - tl.load(other), box, per_box)
        dy = _nearest_image(y - tl.load(other + 1), box, per_box)
        dz = _nearest_image(z - tl.load(other + 2), box, per_box)
        r2 = dx * dx + dy * dy + dz * dz
        inverse = tl.div_rn(1.0, r2)
        sixth = inverse * inverse * inverse
        size = tl.where(r2 < cutoff * cutoff, 24 * inverse * sixth * (2 * sixth - 1), 0.0)
        fx, fy, fz = fx + size * dx, fy + size * dy, fz + size * dz
    tl.store(forces + 3 * i, fx, inside)
    tl.store(forces + 3 * i + 1, fy, inside)
    tl.store(forces + 3 * i + 2, fz, inside)


def lennard_jones(positions, neighbours, box, cutoff):
    (count, atoms), forces = neighbours.shape, torch.empty_like(positions)
    _lennard_jones[lambda t: (triton.cdiv(atoms, t["BLOCK"]),)](
        positions, neighbours, forces, atoms, box, 1 / box, cutoff, count
    )
    return forces


@triton.jit
def _normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@tuned("BLOCK", (64, 1, 1), (128, 1, 1), (256, 1, 1), (256, 2, 1), (512, 4, 1), (1024, 4, 1))
@triton.jit
def _implied_volatility(prices, strikes, years, out, size, BLOCK: tl.constexpr):
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    price, strike = tl.load(prices + n, n < size, 0.1), tl.load(strikes + n, n < size, 1.0)
    moneyness = -tl.log(strike)
    deviation = tl.maximum(tl.sqrt_rn(2 * tl.abs(moneyness)), 0.05)
    count, change = 0, 1.0
    while (change > 1e-4) & (count < 20):
        d = tl.div_rn(moneyness, deviation) + 0.5 * deviation
        miss = _normal_cdf(d) - strike * _normal_cdf(d - deviation) - price
        step = miss * 2.5066282746310002 * exp(0.5 * d * d)
        deviation -= step
        change = tl.max(tl.abs(step))
        count += 1
    tl.store(out + n, deviation * tl.rsqrt(tl.load(years + n, n < size, 1.0)), n < size)


def implied_volatility(prices, strikes, years, _):
    out = torch.empty_like(prices)
    _implied_volatility[lambda t: (triton.cdiv(len(out), t["BLOCK"]),)](prices, strikes, years, out, len(out))
    return out


@tuned("ROWS", (1, 1, 1), (1, 2, 1), (1, 4, 1), (2, 2, 1), (4, 4, 1))
@triton.jit
def _tail_risk(
    losses, value_at_risk, shortfall, portfolios,
    N: tl.constexpr, TAIL: tl.constexpr, BLOCK: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    p, n, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :], tl.arange(0, K)[None, :]
    worst = tl.topk(tl.load(losses + p[:, None] * N + n, (p[:, None] < portfolios) & (n < N), -1e30), K)
    tl.store(value_at_risk + p, tl.sum(tl.where(k == TAIL - 1, worst, 0.0), 1), p < portfolios)
    tl.store(shortfall + p, tl.sum(tl.where(k < TAIL, worst, 0.0), 1) / TAIL, p < portfolios)


def tail_risk(losses, tail):
    portfolios, scenarios = losses.shape
    results = losses.new_empty(portfolios), losses.new_empty(portfolios)
    _tail_risk[lambda t: (triton.cdiv(portfolios, t["ROWS"]),)](
        losses, *results, portfolios, scenarios, tail, *map(triton.next_power_of_2, (scenarios, tail))
    )
    return results
