"""Loops without dots that a pass looks for: those that only accumulate, and those whose loads can be prefetched."""

from tests.fuzz.control import any_loop, assign, strided_loop
from tests.fuzz.products import start_sum
from tests.fuzz.values import Expression
from tests.fuzz.writer import DTYPES

_UPDATES = ("{} + {}", "{} + {}", "{1} + {0}", "tile.maximum({}, {})", "tile.minimum({}, {})")


def summing_loop(w, fill):
    shape, dtypes = w.shape(), ("float32", "float32", "int32", "int64", "float64")
    totals = [start_sum(w, "total", shape, w.choose(*dtypes), w.choose(0, 0, 2, -1)) for _ in range(w.choose(1, 1, 2))]
    if w.chance(0.3):
        w.emit(f"{totals[0]} = {totals[0]} + {w.broadcastable(shape).fit(totals[0].dtype, 30)}")
    with strided_loop(w) if w.chance(0.3) else any_loop(w, shape[0]):
        for total in totals:
            update = w.choose(*_UPDATES)
            for _ in range(w.choose(1, 1, 2)):
                w.emit(f"{total} = {update.format(total, w.load(shape).fit(total.dtype, 30))}")
        fill(w, 1)
        bound = 32 + 60 * w.trip_count
    for total in totals:
        w.declare(total.then(total.text, bound=bound))


def _following(w, shape, index):
    """A load whose place, mask and fill may each follow from the loop's index."""
    indices = [(text, extent) for text, extent, _ in map(w.index, shape)]
    match w.weighted({"row": 4, "span": 2 * bool(shape), "gather": 2 * bool(shape), "fixed": 1}):
        case "row":
            indices.insert(0, (w.choose("{}", "{} + 1", "2 * {}", "{} % 3").format(index), index.bound + 1))
        case "span":
            size, step = shape[-1], w.choose(shape[-1], 1, 8)
            stop = w.choose("", "", f", {size} + {index} * {step // 2}")
            indices[-1] = f"tile.span({index} * {step}, {size}{stop})", index.bound * step + size // 2 + 1
        case "gather":
            rows = w.choose(f"tile.arange({shape[0]}) % 5", w.value(shape[:1]).fit("int32", 6))
            indices[0] = f"{rows} + {index}", index.bound + 4
    indices = indices or [("0", 1)]
    array = w.array("x", w.weighted(DTYPES), [extent for _, extent in indices])
    place, spec = f"{array}.at[{', '.join(text for text, _ in indices)}]", w.parameters[array]
    masks = [f"{index} % 2 == 0", w.mask(shape)]
    masks += [f"{w.along(w.positions(shape[-1]), len(shape) - 1, len(shape))} % 4 != {index}"] if shape else []
    mask = f", mask={w.choose(*masks)}" if w.chance(0.5) else ""
    fill = w.choose(False, True) if spec.dtype == "bool" else w.choose(0, 0, 2, index.fit(spec.dtype, 3))
    return Expression(f"tile.load({place}, fill={fill}{mask})", spec.dtype, shape, spec.bound)


def streaming_loop(w, fill):
    shape = w.tile().shape
    with strided_loop(w) as index:
        for _ in range(w.choose(1, 2, 3)):
            w.let(_following(w, w.choose(shape, shape, shape[-1:], ()), index))
        fill(w, w.choose(0, 1, 2))
        assign(w)
