"""Random kernels of several grids, each with a model in NumPy. All values are small integers, so both are exact."""

import random
import textwrap
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

import tiledsl as tile

VECTORS, MATRICES = ("a", "b", "c", "d"), ("p", "q")
LAYERS = 3


class Program(NamedTuple):
    source: str
    model: str
    size: int
    trips: int

    def kernel(self, **options):
        return tile.from_source(self.source, **options)

    def arguments(self):
        draw, size = np.random.default_rng(self.size).integers, self.size
        vectors = [draw(0, 9, size).astype(np.float32) for _ in VECTORS[:-1]]
        matrices = [draw(0, 5, (40, 64)).astype(bfloat16) for _ in MATRICES]
        weights = [draw(0, 4, (LAYERS, n, n)).astype(bfloat16) for n in (size, 64)]
        return [*vectors, *matrices, *weights, self.trips]

    def expected(self):
        *arrays, trips = self.arguments()
        names = (*VECTORS[:-1], *MATRICES, "w", "u")
        scope = {name: x.astype(np.int64) for name, x in zip(names, arrays, strict=True)}
        exec(
            self.model, scope := scope | {"np": np, "trips": trips, "N": self.size, "d": np.zeros(self.size, np.int64)}
        )
        return [scope[name] for name in names]


def _statement(draw, index):
    """Of the kernel, and of the model. `index` is an integer from 0 that may vary with the loops around it."""
    out, x, y = draw.sample(VECTORS, 3)
    width, shift, rows = draw.choice((8, 32, 100, 512)), draw.randrange(60), draw.choice((4, 8, 16, 32))
    layer, (left, right) = f"({index} + {shift}) % {LAYERS}", draw.sample(MATRICES, 2)
    each = f"for i in tile.grid(tile.tiles(N, {width})):\n    "
    return draw.choice(
        [
            (
                f"{each}{out}[i] = ({x}[(i.index + {shift}) % N] + {index}) % 9",
                f"{out}[:] = (np.roll({x}, -{shift}) + {index}) % 9",
            ),
            (
                f"{each}{out}[i] = ({out}[i] + {x}[i] * {y}[N - 1 - i.index]) % 7",
                f"{out}[:] = ({out} + {x} * {y}[::-1]) % 7",
            ),
            (f"product({x}, w.sub[{layer}], {out}, {rows})", f"{out}[:] = w[{layer}] @ {x} % 9"),
            (f"looping_product({x}, w.sub[{layer}], {out}, {rows})", f"{out}[:] = w[{layer}] @ {x} % 7"),
            (
                f"row = {x}[:]\nfor i in tile.grid(tile.tiles(N, {rows})):\n"
                f"    {out}[i] = ((w[0, i, :] * row).sum(axis=1) % 5) * ((w[{layer}, i, :] * row).sum(axis=1) % 3)",
                f"{out}[:] = (w[0] @ {x} % 5) * (w[{layer}] @ {x} % 3)",
            ),
            (f"histogram({x}, {out})", f"{out}[:] = np.bincount({x}, minlength=N) % 9"),
            (
                f"for i in tile.grid(tile.tiles(N - {index} * {3 * shift}, {width})):\n    {out}[i] = {x}[i]",
                f"k = max(N - {index} * {3 * shift}, 0)\n{out}[:k] = {x}[:k]",
            ),
            (
                f"for _ in tile.grid(1):\n    {out}[:] = ({x}[:].cumsum() + {y}[:].max()) % 9",
                f"{out}[:] = ({x}.cumsum() + {y}.max()) % 9",
            ),
            (
                f"n = {x}[{shift}].astype(tile.int64)\nfor i in tile.grid(tile.tiles(N, {rows})):\n"
                f"    {out}[i] = w[n % {LAYERS}, i, :].astype(tile.float32).sum(axis=1) % 9",
                f"{out}[:] = w[{x}[{shift}] % {LAYERS}].sum(1) % 9",
            ),
            (
                f"for m in tile.grid(tile.tiles(40, {max(rows, 16)})):\n"
                f"    {left}[m, :] = ({right}[m, :] @ u[{layer}, :, :] + {x}[:64]) % 5",
                f"{left}[:] = ({right} @ u[{layer}] + {x}[:64]) % 5",
            ),
            (
                f"for m in tile.grid(40):\n    {out}[m] = {left}[m, :].astype(tile.float32).sum() % 9",
                f"{out}[:40] = {left}.sum(1) % 9",
            ),
        ]
    )


def _block(draw, index, depth):
    kernel, model = [], []
    for _ in range(draw.randint(1, 3) if depth else draw.randint(2, 3)):
        kind, name = draw.random() if depth < 2 else 1, f"t{depth}"
        if kind < 0.3:
            heads = [f"for {name} in range({draw.choice(('trips', '2', f'{index}, 3', '4, 0, -2'))}):"]
        else:
            heads = [f"if ({index} + trips) % 2 == 0:", "else:"][: draw.randint(1, 2)] if kind < 0.45 else [None]
        for head in heads:
            texts = _block(draw, name if kind < 0.3 else index, depth + 1) if head else _statement(draw, index)
            for lines, text in zip((kernel, model), texts, strict=True):
                lines.append(f"{head}\n{textwrap.indent(text, '    ')}" if head else text)
    return "\n".join(kernel), "\n".join(model)


@tile.kernel
def product(x, w, out, BN: tile.Const[int]):
    row = x[:]
    for n in tile.grid(tile.tiles(out.shape[0], BN)):
        out[n] = (w[n, :] * row).sum(axis=1) % 9


@tile.kernel
def looping_product(x, w, out, BN: tile.Const[int], BK: tile.Const[int] = 64):
    for n in tile.grid(tile.tiles(out.shape[0], BN)):
        total = tile.zeros(BN, tile.float32)
        for k in tile.tiles(x.shape[0], BK):
            total += (w[n, k] * x[k]).sum(axis=1)
        out[n] = total % 7


@tile.kernel
def histogram(x, out):
    counts = tile.scratch(out.shape[0], tile.int32, zero=True)
    for i in tile.grid(tile.tiles(x.shape[0], 64)):
        tile.atomic_add(counts, x[i].astype(tile.int32), 1, mask=i.valid)
    for i in tile.grid(tile.tiles(out.shape[0], 64)):
        out[i] = counts[i] % 9


def program(seed):
    draw = random.Random(seed)
    body, model = _block(draw, "1", 0)
    source = (
        f"import tiledsl as tile\nimport {__name__} as library\n"
        "def program(a, b, c, p, q, w, u, trips):\n"
        "    product, looping_product, histogram = library.product, library.looping_product, library.histogram\n"
        "    N = len(a)\n"
        "    d = tile.scratch(N, tile.float32, zero=True)\n" + textwrap.indent(body, "    ") + "\n"
    )
    return Program(source, model, draw.choice((64, 72, 128, 200, 256)), draw.randrange(4))
