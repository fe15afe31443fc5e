"""Statements that compute a tile from others."""

import math

from tests.fuzz.values import CAPACITY, FLOATS, FP8, SIGNED, Expression, spell
from tests.fuzz.writer import DTYPES


def combine(w, x):
    """An elementwise function of `x` and something else, in the shape of `x`."""
    x, y = x.numeric(), w.broadcastable(x.shape)
    room = CAPACITY[x.dtype]
    match w.weighted({"sum": 5, "product": 2, "extreme": 2, "where": 2, "fma": 1}):
        case "sum":
            x, y = (v.fit(x.dtype, room // 2) for v in (x, y))
            first, second = w.choose((x, y), (y, x))
            return x.then(f"({first} {w.choose('+', '-')} {second})", bound=x.bound + y.bound)
        case "product":
            x, y = (v.fit(x.dtype, math.isqrt(room)) for v in (x, y))
            return x.then(f"({x} * {y})", bound=x.bound * y.bound)
        case "extreme":
            y = y.fit(x.dtype)
            return x.then(f"tile.{w.choose('minimum', 'maximum')}({x}, {y})", bound=max(x.bound, y.bound))
        case "where":
            y = y.fit(x.dtype)
            return x.then(f"tile.where({w.mask(x.shape)}, {x}, {y})", bound=max(x.bound, y.bound))
    x, y = (v.fit(x.dtype, math.isqrt(room // 2)) for v in (x, y))
    text = f"tile.fma({x}, {y}, {x})" if x.dtype in FLOATS else f"({x} * {y} + {x})"
    return x.then(text, bound=x.bound * (y.bound + 1))


def binary(w):
    w.let(combine(w, w.tile()))


def scalar(w):
    w.let(combine(w, w.value(())), "s")


def unary(w):
    x = w.tile()
    match w.weighted({"sign": 2, "convert": 3, "compare": 1, "bits": 2, "divide": 1, "maths": 2, "positions": 1}):
        case "sign":
            x = x.numeric()
            w.let(x.then(w.choose("(-{})", "abs({})", "tile.sign({})", "tile.clip({}, -1, 2)").format(x)))
        case "convert":
            w.let(x.fit(w.weighted(DTYPES)))
        case "compare":
            x = x.numeric()
            y = w.broadcastable(x.shape).fit(x.dtype)
            w.let(x.then(f"({x} {w.choose('<', '<=', '==', '!=', '>')} {y})", dtype="bool", bound=1))
        case "bits":
            # Integers wrap alike everywhere, so only the result needs a bound.
            x = x.fit(w.choose(*SIGNED))
            y = w.broadcastable(x.shape).fit(x.dtype)
            mixed = w.choose("{0} * 109 ^ {1}", "~{0} | {1}", "{0} << {1}", "{0} * 77 >> {1}", "{0} * {0} & {1} - 9")
            w.let(x.then(f"(({mixed.format(x, y)}) % 13)", bound=12))
        case "divide":
            x = x.fit(w.choose(*SIGNED))
            y = w.broadcastable(x.shape).fit(x.dtype) if w.chance(0.5) else w.choose(-4, -3, 2, 5)
            bound = max(x.bound, getattr(y, "bound", 5))
            w.let(x.then(w.choose("({} // {})", "({} % {})", "tile.cdiv({}, {})").format(x, y), bound=bound))
        case "maths":
            # On whole numbers none of these comes near a point where its rounding would flip.
            x = x.fit("float32", 100)
            functions = (
                "tile.floor(tile.exp2(tile.minimum({}, 5)) + 0.25)",
                "tile.rint(tile.sqrt(abs({})))",
                "tile.rint(4 * tile.tanh({}))",
                "tile.rint({} / 3)",
                "tile.ceil(tile.log2(abs({}) + 1.5))",
            )
            w.let(x.then(w.choose(*functions).format(x), bound=34))
        case "positions":
            axis = w.random.randrange(len(x.shape))
            x, y = x.fit("int64", 2**20), w.along(w.positions(x.shape[axis]), axis, len(x.shape))
            w.let(x.then(f"({x} + {y})", bound=x.bound + y.bound))


def _resized(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _summable(x, count):
    """`x` in a type in which any `count` of its elements add up exactly, and the type of that sum."""
    x = x.numeric()
    dtype = x.dtype if x.dtype in ("int64", "float64") else "float32" if x.dtype in FLOATS else "int32"
    return x.fit(bound=CAPACITY[dtype] // count), dtype


_LATEST = "lambda p, q: tile.where(q != 0, q, p)"
_AFFINE = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"


def _in_order(w, function, x, axis, extra=""):
    """A `reduce` or `scan` by a function that is associative but does not commute."""
    if w.chance(0.5):
        return x.then(f"tile.{function}({_LATEST}, {x}, axis={axis}{extra})")
    x = x.fit(w.choose("int32", "float32"), 1000)
    text = f"tile.{function}({_AFFINE}, (tile.sign({x} + 1), {x}), axis={axis}{extra})[1]"
    return x.then(text, bound=x.bound * x.shape[axis])


def reduction(w):
    x = w.tile().numeric()
    axis, keep = w.random.randrange(len(x.shape)), w.chance(0.5)
    count, shape = x.shape[axis], _resized(x.shape, axis, *[1] * keep)
    where = f"axis={axis}, keepdims=True" if keep else f"axis={axis}"
    if w.chance(0.15):
        count, shape, where = math.prod(x.shape), (), "axis=None"
    match kind := w.weighted(
        {"sum": 6, "max": 2, "min": 1, "argmax": 1, "argmin": 0.5, "any": 0.5, "all": 0.5, "reduce": 1}
    ):
        case "sum":
            x, dtype = _summable(x, count)
            w.let(Expression(f"tile.sum({x}, {where})", dtype, shape, x.bound * count))
        case "max" | "min":
            w.let(x.then(f"tile.{kind}({x}, {where})", shape=shape))
        case "argmax" | "argmin":
            w.let(Expression(f"tile.{kind}({x}, {where})", "int64", shape, count))
        case "any" | "all":
            w.let(Expression(f"tile.{kind}({x} {'>' if kind == 'any' else '<'} 2, {where})", "bool", shape, 1))
        case "reduce":
            folded = _in_order(w, "reduce", x, axis)
            w.let(folded.then(folded.text, shape=_resized(x.shape, axis)))


def scan(w):
    x = w.tile().numeric()
    axis, reverse = w.random.randrange(len(x.shape)), w.choose("", "", ", reverse=True")
    if w.chance(0.35):
        w.let(_in_order(w, "scan", x, axis, reverse))
    else:
        x, dtype = _summable(x, x.shape[axis])
        w.let(x.then(f"tile.cumsum({x}, axis={axis}{reverse})", dtype=dtype, bound=x.bound * x.shape[axis]))


def order(w):
    """Sorting takes many steps, so it gets small tiles."""
    x = (
        w.pick(lambda v: v.shape and math.prod(v.shape) <= 256) or w.load((w.choose(1, 3, 4), w.choose(5, 8)))
    ).numeric()
    axis = w.random.randrange(len(x.shape))
    k = w.random.randint(1, x.shape[axis])
    values = x.then(f"tile.sort({x}, axis={axis})")
    indices = Expression(f"tile.argsort({x}, axis={axis})", "int64", x.shape, x.shape[axis])
    top = indices.then(f"tile.topk({x}, {k}, axis={axis})[1]", shape=_resized(x.shape, axis, k))
    w.let(w.choose(values, indices, top))


def rearrange(w):
    x = w.tile()
    rank, axis = len(x.shape), w.random.randrange(len(x.shape))
    size, before = x.shape[axis], ":, " * axis
    roomy = 2 * math.prod(x.shape) <= w.most_elements
    kinds = {
        "transpose": 4 * (rank > 1),
        "reshape": 4,
        "slice": 4,
        "row": 2,
        "flip": 1,
        "take": 1,
        "triangle": rank == 2,
    }
    match w.weighted(kinds | {"concatenate": 3 * roomy, "stack": roomy and rank < 3, "broadcast": roomy and rank < 3}):
        case "transpose":
            axes = tuple(w.random.sample(range(rank), rank)) if rank > 2 else (1, 0)
            w.let(x.then(f"tile.transpose({x}, {axes})", shape=tuple(x.shape[a] for a in axes)))
        case "reshape":
            left, shape = math.prod(x.shape), ()
            for _ in range(w.choose(0, 1, 1, 1, 2)):
                shape += (w.choose(*(d for d in range(1, left + 1) if left % d == 0)),)
                left //= shape[-1]
            w.let(x.then(f"tile.reshape({x}, {(*shape, left)})", shape=(*shape, left)))
        case "slice":
            start, step = w.choose(0, size // 2, w.random.randrange(size)), w.choose(1, 1, 1, 2, 3)
            stop = w.choose(size, max(size // 2, start + 1), w.random.randint(start + 1, size))
            shape = _resized(x.shape, axis, len(range(start, stop, step)))
            w.let(x.then(f"{x}[{before}{start}:{stop}:{step}]", shape=shape))
        case "row":
            position = w.random.randrange(-size, size) if w.chance(0.5) else f"{w.integer()} % {size}"
            w.let(x.then(f"{x}[{before}{position}]", shape=_resized(x.shape, axis)))
        case "flip":
            w.let(x.then(f"tile.flip({x}, axis={axis})"))
        case "take":
            indices = w.value(x.shape).fit("int32", 100)
            w.let(x.then(f"tile.take_along_axis({x}, {indices} * 5 % {size}, axis={axis})"))
        case "triangle":
            x = x.numeric() if x.dtype in FP8 else x
            w.let(x.then(f"tile.{w.choose('tril', 'triu')}({x}, {w.choose(0, 0, 1, -2)})"))
        case "concatenate":
            y = w.value(_resized(x.shape, axis, w.choose(size, size, min(size, 3)))).fit(x.dtype)
            shape = _resized(x.shape, axis, size + y.shape[axis])
            w.let(x.then(f"tile.concatenate(({x}, {y}), axis={axis})", shape=shape, bound=max(x.bound, y.bound)))
        case "stack":
            y, axis = w.value(x.shape).fit(x.dtype), w.random.randint(0, rank)
            shape = (*x.shape[:axis], 2, *x.shape[axis:])
            w.let(x.then(f"tile.stack(({x}, {y}), axis={axis})", shape=shape, bound=max(x.bound, y.bound)))
        case "broadcast":
            w.let(x.then(f"tile.broadcast_to({x}, {(2, *x.shape)})", shape=(2, *x.shape)))


def create(w):
    shape, dtype = w.shape(), w.choose(*FLOATS, *SIGNED)
    w.let(Expression(f"tile.full({shape}, {w.choose(0, 2, w.integer().fit(dtype))}, {spell(dtype)})", dtype, shape, 8))
