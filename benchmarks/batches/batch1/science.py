"""Stencils, PDE solvers and N-body, in float32."""

import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

GROUP = "Batch 1"
SECOND_DERIVATIVE = -205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560
VELOCITIES = (0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)
WEIGHTS = 4 / 9, *[1 / 9] * 4, *[1 / 36] * 4
twin = twins_of(__name__)


def normal(bench, *shape):
    return bench.normal(*shape, dtype=torch.float32)


@tile.kernel
def wave(u, previous, courant, out, DEPTH: tile.Const = 32, TY: tile.Const = 16, TX: tile.Const = 64):
    """One leapfrog step of the 3D acoustic wave equation, of eighth order in space, marching along z."""
    Z, Y, X = u.shape
    for slab, y, x in tile.grid(tile.tiles(Z, DEPTH), tile.tiles(Y, TY), tile.tiles(X, TX)):
        planes = tuple(u[slab.start + dz, y, x] for dz in (-4, -3, -2, -1, 0, 1, 2, 3))
        for z in range(slab.start, slab.stop):
            column = (*planes, u[z + 4, y, x])
            laplacian = 3 * SECOND_DERIVATIVE[0] * column[4]
            for r in 1, 2, 3, 4:
                ring = column[4 - r] + column[4 + r]
                ring += u[z, y.index - r, x] + u[z, y.index + r, x] + u[z, y, x.index - r] + u[z, y, x.index + r]
                laplacian += SECOND_DERIVATIVE[r] * ring
            out[z, y, x] = 2 * column[4] - previous[z, y, x] + courant[z, y, x] * laplacian
            planes = column[1:]


def wave_row(bench):
    shape = bench.size((240, 300, 320), (35, 19, 70))

    def call(u, previous, courant):
        launch(wave, u, previous, courant, out := torch.empty_like(u))
        return out

    def reference(u, previous, courant):
        padded = functional.pad(u.double(), (4,) * 6)
        shifts = ((r, axis) for r in range(-4, 5) for axis in range(3))
        laplacian = sum(SECOND_DERIVATIVE[abs(r)] * padded.roll(r, axis) for r, axis in shifts)
        return 2 * u.double() - previous + courant * laplacian[4:-4, 4:-4, 4:-4]

    return Row(
        title="25-point acoustic wave step",
        group=GROUP,
        make_arrays=lambda: (normal(bench, *shape), normal(bench, *shape), torch.rand(shape, device=bench.device) / 8),
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("wave"),
        bytes=16 * shape[0] * shape[1] * shape[2],
    )


@tile.kernel
def gravity(bodies, out, softening, BI: tile.Const = 64, BJ: tile.Const = 64):
    """All-pairs accelerations, from each body's position and mass."""
    N = bodies.shape[0]
    for i in tile.grid(tile.tiles(N, BI)):
        x, y, z = (bodies[i, axis][:, None] for axis in range(3))
        ax = ay = az = tile.zeros((BI,))
        for j in tile.tiles(N, BJ):
            others = bodies[j, :]
            dx, dy, dz = others[:, 0] - x, others[:, 1] - y, others[:, 2] - z
            inverse = tile.rsqrt(dx * dx + dy * dy + dz * dz + softening)
            pull = others[:, 3] * inverse * inverse * inverse
            ax += (pull * dx).sum(axis=1)
            ay += (pull * dy).sum(axis=1)
            az += (pull * dz).sum(axis=1)
        out[i, :] = tile.stack((ax, ay, az), axis=1)


def gravity_row(bench):
    n, softening = bench.size(20_000, 150), 0.01

    def call(bodies):
        launch(gravity, bodies, out := bodies.new_empty(n, 3), softening)
        return out

    def reference(bodies):
        positions, masses = bodies[:, :3].double(), bodies[:, 3:].double()
        offsets = (positions - some[:, None] for some in positions.split(1024))
        return torch.cat([(d * masses * (d.square().sum(2, keepdim=True) + softening) ** -1.5).sum(1) for d in offsets])

    return Row(
        title="All-pairs N-body gravity",
        group=GROUP,
        make_arrays=lambda: (torch.cat([normal(bench, n, 3), torch.rand(n, 1, device=bench.device)], 1),),
        call=call,
        reference=reference,
        tolerance=1e-3,
        baseline=twin("gravity", softening),
        flop=20 * n * n,
        dtype="f32",
        bytes=28 * n,
    )


def collide(f, omega):
    """The BGK collision of nine populations."""
    density = sum(f)
    inverse = 1 / density
    ux = (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) * inverse
    uy = (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) * inverse
    rest = 1 - 1.5 * (ux * ux + uy * uy)
    along = 0.0, ux, uy, -ux, -uy, ux + uy, uy - ux, -ux - uy, ux - uy
    return [f[q] + omega * (WEIGHTS[q] * density * (rest + cu * (3 + 4.5 * cu)) - f[q]) for q, cu in enumerate(along)]


@tile.kernel
def lattice_boltzmann(f, solid, out, omega, TY: tile.Const = 4, TX: tile.Const = 128):
    """One periodic D2Q9 step: pull, then collide, or bounce back in solid cells."""
    _, Y, X = f.shape
    for y, x in tile.grid(tile.tiles(Y, TY), tile.tiles(X, TX)):
        pulled = [f[q, (y.index - cy) % Y, (x.index - cx) % X] for q, (cx, cy) in enumerate(VELOCITIES)]
        relaxed = collide(pulled, omega)
        wall = solid[y, x] != 0
        for q, (cx, cy) in enumerate(VELOCITIES):
            out[q, y, x] = tile.where(wall, pulled[VELOCITIES.index((-cx, -cy))], relaxed[q])


def lattice_boltzmann_row(bench):
    (y, x), omega = bench.size((1800, 2560), (10, 150)), 1.7

    def make_arrays():
        f = torch.stack([weight * (1 + 0.05 * normal(bench, y, x)) for weight in WEIGHTS])
        return f, (torch.rand(y, x, device=bench.device) < 0.1).to(torch.uint8)

    def call(f, solid):
        launch(lattice_boltzmann, f, solid, out := torch.empty_like(f), omega)
        return out

    def reference(f, solid):
        pulled = [f[q].double().roll((cy, cx), (0, 1)) for q, (cx, cy) in enumerate(VELOCITIES)]
        bounced = [pulled[VELOCITIES.index((-cx, -cy))] for cx, cy in VELOCITIES]
        return torch.where(solid != 0, torch.stack(bounced), torch.stack(collide(pulled, omega)))

    return Row(
        title="D2Q9 lattice Boltzmann step",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("lattice_boltzmann", omega),
        bytes=73 * y * x,
    )


@tile.kernel
def thomas(lower, diagonal, upper, rhs, x, SYSTEMS: tile.Const = 128):
    """The Thomas algorithm, on a tridiagonal system in each column."""
    N, count = rhs.shape
    factors = tile.scratch((N, count), tile.float32)
    for s in tile.grid(tile.tiles(count, SYSTEMS)):
        c = d = tile.zeros((SYSTEMS,))
        for i in range(N):
            a = lower[i, s]
            inverse = 1 / (diagonal[i, s] - a * c)
            c, d = upper[i, s] * inverse, (rhs[i, s] - a * d) * inverse
            factors[i, s] = c
            x[i, s] = d
        for i in reversed(range(N - 1)):
            d = x[i, s] - factors[i, s] * d
            x[i, s] = d


def thomas_row(bench):
    n, count = bench.size((96, 160_000), (13, 150))

    def make_arrays():
        lower, upper = (-torch.rand(n, count, device=bench.device) for _ in range(2))
        return lower, 1 - lower - upper, upper, normal(bench, n, count)

    def call(*arrays):
        launch(thomas, *arrays, x := torch.empty_like(arrays[0]))
        return x

    def reference(*arrays):
        lower, diagonal, upper, x = (array.double() for array in arrays)
        for i in range(1, n):
            ratio = lower[i] / diagonal[i - 1]
            diagonal[i] -= ratio * upper[i - 1]
            x[i] -= ratio * x[i - 1]
        x[-1] /= diagonal[-1]
        for i in reversed(range(n - 1)):
            x[i] = (x[i] - upper[i] * x[i + 1]) / diagonal[i]
        return x

    return Row(
        title="Batched tridiagonal solve",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("thomas"),
        bytes=20 * n * count,
    )


@tile.kernel
def dg_volume(u, derivatives, velocity, out, ELEMENTS: tile.Const = tile.auto):
    """The volume term of nodal discontinuous Galerkin advection on tetrahedra."""
    for e in tile.grid(tile.tiles(u.shape[0], ELEMENTS)):
        nodes = u[e, :]
        out[e, :] = -sum(velocity[axis, e][:, None] * (nodes @ derivatives[axis]) for axis in range(3))


def dg_volume_row(bench):
    elements, nodes = bench.size((250_000, 56), (150, 20))

    def call(u, derivatives, velocity):
        launch(dg_volume, u, derivatives, velocity, out := torch.empty_like(u))
        return out

    return Row(
        title="Discontinuous Galerkin volume term",
        group=GROUP,
        make_arrays=lambda: (
            normal(bench, elements, nodes),
            normal(bench, 3, nodes, nodes),
            normal(bench, 3, elements),
        ),
        call=call,
        reference=lambda u, derivatives, velocity: -(velocity[:, :, None] * (u.double() @ derivatives.double())).sum(0),
        tolerance=1e-5,
        baseline=twin("dg_volume"),
        flop=6 * elements * nodes**2,
        dtype="f32",
        bytes=elements * (8 * nodes + 12),
    )


def rows(bench):
    return [make(bench) for make in (wave_row, gravity_row, lattice_boltzmann_row, thomas_row, dg_volume_row)]
