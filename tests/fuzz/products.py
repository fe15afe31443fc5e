"""Dots: alone, accumulated over loops, and in the shape of attention."""

from contextlib import ExitStack

from tests.fuzz.control import any_loop, span_loop
from tests.fuzz.operands import awkward_operand
from tests.fuzz.values import CAPACITY, FP8, Expression, Span, accumulator, spell

_TYPES = {
    ("float16", None): 8,
    ("bfloat16", None): 8,
    ("float32", "tf32"): 3,
    ("float8_e4m3fn", None): 2,
    ("float8_e5m2", None): 1,
    ("float8_e4m3fn", "fast"): 1,
    ("int8", None): 3,
    ("uint8", None): 1,
    ("float32", None): 2,
    ("int32", None): 0.5,
    ("float64", None): 0.5,
}
_OPERAND_BOUND = 30
_FP8_SUM_BOUND = 2**13


def _operand(w, shape, dtype, spans=None):
    """Loaded as it is, loaded transposed, loaded and then computed on, or taken from a variable."""
    spans = {axis: span for axis, span in (spans or {}).items() if span}
    if w.chance(0.25 if spans else 0.6) and (found := w.pick(lambda v: shape in (v.shape, v.shape[::-1]))):
        found = found.fit(dtype, _OPERAND_BOUND)
        return found if found.shape == shape else found.then(f"{found}.T", shape=shape)
    computed, transposed = w.chance(0.15), w.chance(0.35)
    if transposed:
        spans = {1 - axis: span for axis, span in spans.items()}
    stored = shape[::-1] if transposed else shape
    if w.chance(w.awkwardness):
        value, computed = awkward_operand(w, stored, dtype, spans).fit(dtype, _OPERAND_BOUND), False
    else:
        value = w.load(stored, None if computed else dtype, spans, plain=w.chance(0.8))
    if w.chance(0.4):
        value = w.let(value)
        w.unread.discard(value.text)
    if computed:
        value = value.numeric().then(f"({value.numeric()} - 1)", bound=value.bound + 1).fit(dtype)
    return value.then(f"{value}.T", shape=shape) if transposed else value


def _other_type(w, dtype):
    return w.choose(dtype, *FP8) if dtype in FP8 else dtype


def _product(w, a, b, precision, acc=None):
    """The text of `acc + a @ b`."""
    if precision or (acc and w.chance(0.3)):
        return f"tile.dot({a}, {b}{f', {acc}' * bool(acc)}{f', precision={precision!r}' * bool(precision)})"
    return f"({acc} + {a} @ {b})" if acc else f"({a} @ {b})"


def _rows(w):
    """A number of rows, and the span of the grid that they follow, if any."""
    spans = [axis for axis in w.grid if isinstance(axis, Span)]
    return (spans[0].size, spans[0]) if spans and w.chance(0.7) else (max(w.size(), w.size()), None)


def _beside(w, size):
    """A size that makes a tile of tolerable size together with `size`."""
    other = w.size()
    return other if other * size <= w.most_elements else max(w.most_elements // size // 8 * 8, 1)


def dot(w):
    dtype, precision = w.weighted(_TYPES)
    a = w.pick(lambda v: len(v.shape) == 2 and v.shape[1] <= 128) if w.chance(0.6) else None
    if not a:
        M, rows = _rows(w)
        a = _operand(w, (M, _beside(w, M)), dtype, {0: rows})
    a, (M, K) = a.fit(dtype, _OPERAND_BOUND), a.shape
    b = _operand(w, (K, _beside(w, max(M, K))), _other_type(w, dtype))
    if w.chance(0.15):
        a, b = (x.then(f"{x}.T", shape=x.shape[::-1]) for x in (b, a))
    shape = (a.shape[0], b.shape[1])
    acc = w.value(shape).fit(accumulator(dtype), 1000) if w.chance(0.4) else None
    bound = a.bound * b.bound * K + (acc.bound if acc else 0)
    w.let(Expression(_product(w, a, b, precision, acc), accumulator(dtype), shape, bound))


def start_sum(w, stem, shape, dtype, fill=0):
    """A variable that a loop is to carry. It is declared once the loop's end has settled its bound."""
    name = w.name(stem)
    w.emit(f"{name} = tile.full({shape}, {fill}, {spell(dtype)})", defines=(name,))
    return Expression(name, dtype, shape, max(abs(fill), 1))


def dot_loop(w, fill):
    dtype, precision = w.weighted(_TYPES)
    (M, rows), wide = _rows(w), accumulator(dtype)
    N = _beside(w, M)
    K, columns = (
        _beside(w, max(M, N)),
        next((s for s in w.grid if isinstance(s, Span) and s.size == N and s is not rows), None),
    )
    sums = [start_sum(w, "acc", (M, N), wide, w.choose(0, 0, 1)) for _ in range(w.choose(1, 1, 1, 2))]
    bounds, outside = [1] * len(sums), w.trip_count
    fixed = w.let(_operand(w, (M, K), dtype, {0: rows})) if w.chance(0.15) else None
    with ExitStack() as loops:
        if outside == 1 and w.may_loop and w.chance(0.2):
            loops.enter_context(any_loop(w))
        inner = loops.enter_context(any_loop(w, K) if w.may_loop else span_loop(w, K))
        if w.chance(0.15):
            w.scopes[-1].readable.append(sums[0].then(sums[0].text, bound=CAPACITY[wide]))
        fill(w, w.choose(0, 0, 0, 1, 2))
        a = fixed or _operand(w, (M, K), dtype, {0: rows, 1: inner})
        targets = list(range(len(sums))) + [0] * w.chance(0.15)
        if len(targets) > 1 and not fixed:
            a = w.let(a)
        w.unread.discard(a.text)
        for target in targets:
            b = _operand(w, (K, N), _other_type(w, dtype), {0: inner, 1: columns})
            limit = _FP8_SUM_BOUND if dtype in FP8 else CAPACITY[wide]
            gain = K * w.trip_count // outside
            left, b = (x.fit(x.dtype, 1) if 2 * a.bound * b.bound * gain > limit else x for x in (a, b))
            bounds[target] += left.bound * b.bound * gain
            update = f"{sums[target]} = {_product(w, left, b, precision, sums[target])}"
            w.emit(f"if {w.condition()}:\n    {update}" if w.chance(0.07) else update)
        fill(w, w.choose(0, 0, 0, 1))
    for total, bound in zip(sums, bounds, strict=True):
        w.declare(total.then(total.text, bound=bound))


def attention_loop(w, fill):
    """An online softmax in all but its numbers: weights are 8, 4, 2, 1 or 0, and a new peak flips what came before."""
    dtype = w.choose("float16", "bfloat16")
    M, rows = _rows(w)
    N = _beside(w, M)
    D, E = _beside(w, max(M, N)), _beside(w, max(M, N))
    queries = w.let(_operand(w, (M, D), dtype, {0: rows}), "q", assignable=False)
    w.unread.discard(queries.text)
    peak, total = start_sum(w, "peak", (M, 1), "float32", -(2**18)), start_sum(w, "mass", (M, 1), "float32")
    acc, outside = start_sum(w, "acc", (M, E), "float32"), w.trip_count
    with span_loop(w, N) as keys:
        k, v = _operand(w, (N, D), dtype, {0: keys}), _operand(w, (N, E), dtype, {0: keys})
        keep = f"{keys.name}.valid[None, :]"
        if rows and w.chance(0.6):
            keep += f" & ({keys.name}.index[None, :] <= {rows.name}.index[:, None]{w.choose('', '', ' + 5')})"
        scores, new_peak, weights, rescale = (w.name(stem) for stem in ("scores", "new_peak", "weights", "rescale"))
        product = f"{queries} @ {k}.T"
        for name, text in {
            scores: f"tile.where({keep}, {product}, -math.inf)" if w.chance(0.75) else product,
            new_peak: f"tile.maximum({peak}, tile.max({scores}, axis=1, keepdims=True))",
            weights: f"tile.floor(tile.exp2(tile.floor(({scores} - {new_peak}) * 0.125) + 3) + 0.25)",
            rescale: f"tile.where({new_peak} > {peak}, -1.0, 1.0)",
        }.items():
            w.emit(f"{name} = {text}", defines=(name,))
        w.emit(f"{total} = {total} * {rescale} + tile.sum({weights}, axis=1, keepdims=True)")
        w.emit(f"{acc} = {acc} * {rescale} + {weights}.astype({spell(dtype)}) @ {v}")
        w.emit(f"{peak} = {new_peak}")
        mass = 8 * N * w.trip_count // outside
        fill(w, w.choose(0, 0, 0, 1))
    w.declare(total.then(total.text, bound=mass))
    w.declare(acc.then(acc.text, bound=mass * v.bound))
