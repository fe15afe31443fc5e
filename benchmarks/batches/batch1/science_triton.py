"""Triton twins of the kernels in `science`."""

import torch
import triton
import triton.language as tl


def _configs(names, *options):
    """Each option is the values of `names`, and then the number of warps."""
    return [triton.Config(dict(zip(names.split(), values, strict=True)), num_warps=warps) for *values, warps in options]


@triton.jit
def _plane(column, z, inside, Z, Y, X):
    return tl.load(column + z * (Y * X), inside & (z >= 0) & (z < Z), 0)


@triton.jit
def _ring(p, y, x, inside, Y, X, R: tl.constexpr):
    along_y = tl.load(p - R * X, inside & (y >= R), 0) + tl.load(p + R * X, inside & (y < Y - R), 0)
    return along_y + tl.load(p - R, inside & (x >= R), 0) + tl.load(p + R, inside & (x < X - R), 0)


@triton.autotune(
    _configs(
        "DEPTH TY TX",
        (32, 16, 64, 8),
        (16, 16, 64, 8),
        (16, 8, 64, 4),
        (30, 8, 64, 4),
        (30, 16, 32, 4),
        (30, 8, 32, 8),
        (30, 8, 64, 16),
        (60, 8, 32, 2),
    ),
    key=["Z", "Y", "X"],
)
@triton.jit
def _wave(
    u, previous, courant, out, Z, Y: tl.constexpr, X: tl.constexpr,
    DEPTH: tl.constexpr, TY: tl.constexpr, TX: tl.constexpr,
):  # fmt: skip
    x = tl.program_id(0) * TX + tl.arange(0, TX)[None, :]
    y = tl.program_id(1) * TY + tl.arange(0, TY)[:, None]
    first = tl.program_id(2) * DEPTH
    inside, column = (y < Y) & (x < X), u + y * X + x
    m4, m3 = _plane(column, first - 4, inside, Z, Y, X), _plane(column, first - 3, inside, Z, Y, X)
    m2, m1 = _plane(column, first - 2, inside, Z, Y, X), _plane(column, first - 1, inside, Z, Y, X)
    here, p1 = _plane(column, first, inside, Z, Y, X), _plane(column, first + 1, inside, Z, Y, X)
    p2, p3 = _plane(column, first + 2, inside, Z, Y, X), _plane(column, first + 3, inside, Z, Y, X)
    for z in range(first, min(first + DEPTH, Z)):
        at = (z * Y + y) * X + x
        p4 = _plane(column, z + 4, inside, Z, Y, X)
        old, speed = tl.load(previous + at, inside), tl.load(courant + at, inside)
        laplacian = -205 / 24 * here + 8 / 5 * (m1 + p1 + _ring(u + at, y, x, inside, Y, X, 1))
        laplacian -= 1 / 5 * (m2 + p2 + _ring(u + at, y, x, inside, Y, X, 2))
        laplacian += 8 / 315 * (m3 + p3 + _ring(u + at, y, x, inside, Y, X, 3))
        laplacian -= 1 / 560 * (m4 + p4 + _ring(u + at, y, x, inside, Y, X, 4))
        tl.store(out + at, 2 * here - old + speed * laplacian, inside)
        m4, m3, m2, m1, here, p1, p2, p3 = m3, m2, m1, here, p1, p2, p3, p4


def wave(u, previous, courant):
    (Z, Y, X), out = u.shape, torch.empty_like(u)
    _wave[lambda meta: (triton.cdiv(X, meta["TX"]), triton.cdiv(Y, meta["TY"]), triton.cdiv(Z, meta["DEPTH"]))](
        u, previous, courant, out, Z, Y, X
    )
    return out


@triton.autotune(
    _configs("BI BJ", (32, 64, 4), (16, 128, 4), (16, 64, 2), (8, 128, 4), (8, 128, 2), (32, 128, 8), (16, 256, 8)),
    key=["N"],
)
@triton.jit
def _gravity(bodies, out, softening, N: tl.constexpr, BI: tl.constexpr, BJ: tl.constexpr):
    i = tl.program_id(0) * BI + tl.arange(0, BI)
    x = tl.load(bodies + 4 * i, i < N, 0)[:, None]
    y = tl.load(bodies + 4 * i + 1, i < N, 0)[:, None]
    z = tl.load(bodies + 4 * i + 2, i < N, 0)[:, None]
    ax, ay, az = tl.zeros((BI, BJ), tl.float32), tl.zeros((BI, BJ), tl.float32), tl.zeros((BI, BJ), tl.float32)
    for start in range(0, N, BJ):
        j = start + tl.arange(0, BJ)[None, :]
        dx = tl.load(bodies + 4 * j, j < N, 0) - x
        dy = tl.load(bodies + 4 * j + 1, j < N, 0) - y
        dz = tl.load(bodies + 4 * j + 2, j < N, 0) - z
        inverse = tl.rsqrt(softening + dx * dx + dy * dy + dz * dz)
        pull = tl.load(bodies + 4 * j + 3, j < N, 0) * inverse * inverse * inverse
        ax += pull * dx
        ay += pull * dy
        az += pull * dz
    tl.store(out + 3 * i, tl.sum(ax, 1), i < N)
    tl.store(out + 3 * i + 1, tl.sum(ay, 1), i < N)
    tl.store(out + 3 * i + 2, tl.sum(az, 1), i < N)


def gravity(bodies, softening):
    N = len(bodies)
    out = bodies.new_empty(N, 3)
    _gravity[lambda meta: (triton.cdiv(N, meta["BI"]),)](bodies, out, softening, N)
    return out


@triton.jit
def _relax(p, f, opposite, mass, cu, rest, omega, wall, inside):
    tl.store(p, tl.where(wall, opposite, f + omega * (mass * (rest + cu * (3 + 4.5 * cu)) - f)), inside)


@triton.autotune(_configs("BLOCK", (256, 8), (128, 4), (256, 4), (512, 4), (512, 8), (512, 16)), key=["Y", "X"])
@triton.jit
def _lattice_boltzmann(f, solid, out, omega, Y: tl.constexpr, X: tl.constexpr, BLOCK: tl.constexpr):
    x, y = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    inside, S = x < X, Y * X
    west, east = tl.where(x == 0, X - 1, x - 1), tl.where(x == X - 1, 0, x + 1)
    row, south, north = y * X, (y + Y - 1) % Y * X, (y + 1) % Y * X
    f0 = tl.load(f + row + x, inside, 1)
    f1 = tl.load(f + S + row + west, inside, 1)
    f2 = tl.load(f + 2 * S + south + x, inside, 1)
    f3 = tl.load(f + 3 * S + row + east, inside, 1)
    f4 = tl.load(f + 4 * S + north + x, inside, 1)
    f5 = tl.load(f + 5 * S + south + west, inside, 1)
    f6 = tl.load(f + 6 * S + south + east, inside, 1)
    f7 = tl.load(f + 7 * S + north + east, inside, 1)
    f8 = tl.load(f + 8 * S + north + west, inside, 1)
    wall = tl.load(solid + row + x, inside, 0) != 0
    density = f0 + f1 + f2 + f3 + f4 + f5 + f6 + f7 + f8
    inverse = tl.div_rn(1.0, density)
    ux, uy = (f1 - f3 + f5 - f6 - f7 + f8) * inverse, (f2 - f4 + f5 + f6 - f7 - f8) * inverse
    rest, p = 1 - 1.5 * (ux * ux + uy * uy), out + row + x
    side, corner = 1 / 9 * density, 1 / 36 * density
    _relax(p, f0, f0, 4 / 9 * density, 0.0, rest, omega, wall, inside)
    _relax(p + S, f1, f3, side, ux, rest, omega, wall, inside)
    _relax(p + 2 * S, f2, f4, side, uy, rest, omega, wall, inside)
    _relax(p + 3 * S, f3, f1, side, -ux, rest, omega, wall, inside)
    _relax(p + 4 * S, f4, f2, side, -uy, rest, omega, wall, inside)
    _relax(p + 5 * S, f5, f7, corner, ux + uy, rest, omega, wall, inside)
    _relax(p + 6 * S, f6, f8, corner, uy - ux, rest, omega, wall, inside)
    _relax(p + 7 * S, f7, f5, corner, -ux - uy, rest, omega, wall, inside)
    _relax(p + 8 * S, f8, f6, corner, ux - uy, rest, omega, wall, inside)


def lattice_boltzmann(f, solid, omega):
    (Y, X), out = solid.shape, torch.empty_like(f)
    _lattice_boltzmann[lambda meta: (triton.cdiv(X, meta["BLOCK"]), Y)](f, solid, out, omega, Y, X)
    return out


@triton.autotune(
    _configs("BLOCK STAGES", (128, 1, 4), (256, 1, 4), (128, 1, 1), (512, 1, 4), (128, 4, 4), (256, 4, 2), (512, 3, 4)),
    key=["N", "count"],
)
@triton.jit
def _thomas(lower, diagonal, upper, rhs, factors, x, N: tl.constexpr, count, BLOCK: tl.constexpr, STAGES: tl.constexpr):
    s = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = s < count
    c, d = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for i in tl.range(N, num_stages=STAGES):
        at = i * count + s
        a, b = tl.load(lower + at, inside, 0), tl.load(diagonal + at, inside, 1)
        above, right = tl.load(upper + at, inside, 0), tl.load(rhs + at, inside, 0)
        inverse = tl.div_rn(1.0, b - a * c)
        c, d = above * inverse, (right - a * d) * inverse
        tl.store(factors + at, c, inside)
        tl.store(x + at, d, inside)
    tl.debug_barrier()
    for i in tl.range(N - 1, num_stages=STAGES):
        at = (N - 2 - i) * count + s
        d = tl.load(x + at, inside, 0) - tl.load(factors + at, inside, 0) * d
        tl.store(x + at, d, inside)


def thomas(lower, diagonal, upper, rhs):
    (N, count), factors, x = rhs.shape, torch.empty_like(rhs), torch.empty_like(rhs)
    _thomas[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](lower, diagonal, upper, rhs, factors, x, N, count)
    return x


@triton.autotune(_configs("BLOCK", (64, 4), (32, 2), (32, 4), (64, 8), (128, 4), (128, 8)), key=["E", "P"])
@triton.jit
def _dg_volume(u, derivatives, velocity, out, E, P: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    e = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    n = tl.arange(0, PADDED)[None, :]
    dr = tl.zeros((BLOCK, PADDED), tl.float32)
    ds, dt = tl.zeros_like(dr), tl.zeros_like(dr)
    for start in range(0, P, 16):
        k = start + tl.arange(0, 16)
        nodes = tl.load(u + e * P + k[None, :], (e < E) & (k[None, :] < P), 0)
        p, inside = derivatives + k[:, None] * P + n, (k[:, None] < P) & (n < P)
        dr = tl.dot(nodes, tl.load(p, inside, 0), dr, input_precision="ieee")
        ds = tl.dot(nodes, tl.load(p + P * P, inside, 0), ds, input_precision="ieee")
        dt = tl.dot(nodes, tl.load(p + 2 * P * P, inside, 0), dt, input_precision="ieee")
    total = tl.load(velocity + e, e < E, 0) * dr + tl.load(velocity + E + e, e < E, 0) * ds
    total += tl.load(velocity + 2 * E + e, e < E, 0) * dt
    tl.store(out + e * P + n, -total, (e < E) & (n < P))


def dg_volume(u, derivatives, velocity):
    (E, P), out = u.shape, torch.empty_like(u)
    _dg_volume[lambda meta: (triton.cdiv(E, meta["BLOCK"]),)](
        u, derivatives, velocity, out, E, P, triton.next_power_of_2(P)
    )
    return out
