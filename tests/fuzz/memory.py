"""Statements that use global memory.

Grid iterations never race: an array that is written has an axis for each axis of the grid, unless it is only updated
by one kind of atomic whose old values nobody uses.
"""

import math

from tests.fuzz.case import Statement
from tests.fuzz.values import CAPACITY, FLOATS, Expression, Span, spell
from tests.fuzz.writer import DTYPES


def load(w):
    w.let(w.load(w.shape()))


def gather(w):
    shape = w.tile().shape
    array = w.array("x", w.weighted(DTYPES), (7, 9))
    rows, columns = (index.fit("int32", 6) for index in (w.value(shape), w.broadcastable(shape)))
    mask = f", mask={w.mask(shape)}" if w.chance(0.3) else ""
    spec = w.parameters[array]
    w.let(Expression(f"tile.gather({array}, ({rows} + 2, {columns} + 3){mask})", spec.dtype, shape, spec.bound))


def _own_axes(w, axes):
    """The indices and extents of the axes that set this grid iteration apart."""
    counts = dict(zip(map(id, w.grid), w.grid_counts, strict=True))
    return [(f"{axis.name}.number" if isinstance(axis, Span) else str(axis), counts[id(axis)]) for axis in axes]


def _distinct_index(w, size):
    """An index that names no position twice, and an extent."""
    extent = max(size + w.choose(0, 0, 0, 0, -1, 5), 1)
    match w.weighted({"slice": 12, "span": 2, "scatter": 1}):
        case "slice":
            return f"0:{size}", extent
        case "span":
            return f"tile.span({w.integer()} - 1, {size}, {w.integer()} + {size})", extent + 8
    return w.choose((f"{size - 1} - tile.arange({size})", extent), (f"2 * tile.arange({size}) + 1", 2 * extent))


def _shuffled(w, positions, size):
    """An index that names the same `size` positions in another order, which each iteration chooses."""
    step = next(step for step in (w.choose(1, 3, 7), 1) if math.gcd(step, size) == 1)
    return f"{positions} + (tile.arange({size}) * {step} + {w.varying(size)}) % {size}"


def _private(w, shape, dtype, stem, bound=3, awkward=None):
    """A new array, and the text of an index that names a tile of it which belongs to this grid iteration.

    `awkward` gives one axis a "stop" or a "window" that varies, or makes it a "scatter".
    """
    left, indices, window = list(w.grid), [], None
    odd_axis = w.choose(0, *range(len(shape))) if awkward else None
    for axis, size in enumerate(shape):
        span = next((axis for axis in left if isinstance(axis, Span) and axis.size == size), None)
        if span and w.chance(0.85):
            left.remove(span)
            indices.append((span.name, span.extent + w.choose(0, 0, 0, 3)))
        else:
            span = None
            indices.append(_distinct_index(w, size))
        if axis != odd_axis:
            continue
        extent = indices[-1][1]
        if awkward == "window":
            # Iterations that share an axis must agree on where its window starts.
            start = w.scalar_argument(w.choose(-1, 0, 3, 8)) if span else w.varying(size // 2)
            window = f".window({start}, {extent} - {w.varying(size)}, axis={axis - len(shape)})"
        elif awkward == "stop":
            indices[-1] = w.cut_short(span or Span(f"tile.span(0, {size})", size, extent)).name, extent
        else:
            indices[-1] = _shuffled(w, f"{span.name}.start" if span else w.choose(0, -2), size), extent
    indices = _own_axes(w, left) + indices
    array = w.array(stem, dtype, [extent for _, extent in indices], bound)
    return array + (window or ""), ", ".join(text for text, _ in indices)


def store(w, value, dtype=None):
    """Write a value to an output of its own."""
    narrow = value.dtype == "float32" and w.chance(0.3 + w.awkwardness / 2)
    awkward = w.choose("stop", "window", "scatter") if value.shape and w.chance(w.awkwardness) else None
    # The store rounds a value that is exact, so it too is the same everywhere.
    dtype = dtype or (w.choose("float16", "bfloat16") if narrow else value.dtype)
    array, index = _private(w, value.shape, dtype, "out", awkward=awkward)
    if w.chance(0.07 + w.awkwardness / 3):
        w.emit(f"tile.store({array}.at[{index}], {value}, mask={w.mask(w.choose(value.shape, value.shape, ()))})")
    else:
        w.emit(f"{array}[{index}] = {value}")


def observe(w, value):
    """Make some output depend on `value`, on each occasion that it is computed."""
    w.unread.discard(value.text)
    if w.trip_count == 1 and (len(w.scopes) == 1 or w.chance(0.5)):
        store(w, value)
    elif w.chance(0.3):
        array, index = _private(w, value.shape, "int32", "out")
        w.emit(f"{array}[{index}] += {value.astype('int32')}")
    else:
        if value.shape not in w.checksums:
            name = w.checksums[value.shape] = w.name("checksum")
            w.scopes[0].statements.insert(
                0, Statement(f"{name} = tile.zeros({value.shape}, tile.int32)", defines=(name,))
            )
        w.emit("{0} = {0} * 3 + {1}".format(w.checksums[value.shape], value.astype("int32")))


def read_back(w):
    """Stores and loads that overlap within one iteration's part of an array, perhaps under two names."""
    x = w.tile()
    own, dtype = _own_axes(w, w.grid), w.choose(x.dtype, x.dtype, "float16", "int32")
    side = max(x.shape)
    extents = [side + 2] * 2 if len(x.shape) == 2 and side * side <= 4 * w.most_elements else [n + 2 for n in x.shape]
    array = w.array("state", dtype, [count for _, count in own] + extents)
    names, bound = (array, w.alias(array) if w.chance(0.4) else array), min(CAPACITY[dtype], 30)

    def place(shape):
        starts = [w.choose(0, 0, 0, 1, 2) for _ in shape]
        indices = [f"{start}:{start + size}" for start, size in zip(starts, shape, strict=True)]
        return f"{w.choose(*names)}[{', '.join([text for text, _ in own] + indices)}]"

    for step in w.choose("sl", "sl", "lsl", "ssl", "ls"):
        if step == "s":
            w.emit(f"{place(x.shape)} = {x.fit(dtype, bound)}")
        else:
            shape = x.shape[::-1] if len(x.shape) == 2 and w.chance(0.3) else x.shape
            w.let(Expression(place(shape), dtype, shape, bound))


def update_in_place(w):
    x, dtype = w.tile().fit(w.choose("float32", "int32", "float16"), 30), w.choose("float32", "int32", "bfloat16")
    array, index = _private(w, x.shape, dtype, "state")
    old = w.let(Expression(f"{array}[{index}]", dtype, x.shape, 30), assignable=False)
    axis = w.random.randrange(len(x.shape))
    peak = w.choose("0", f"tile.max({old}, axis={axis}, keepdims=True).astype({spell(x.dtype)})")
    new = x.then(f"({old.astype(x.dtype)} - {peak} + {x})", bound=90)
    w.emit(f"{w.alias(array) if w.chance(0.3) else array}[{index}] = {new.fit(dtype, 30)}")


def shared_atomic(w):
    x, dtype = w.tile(), w.choose("int32", "int32", "int64", "uint32", "float32", *FLOATS)
    x = x.fit(dtype, 6)
    indices = [w.index(size) for size in x.shape]
    duplicates = math.prod(size for size, (*_, span) in zip(x.shape, indices, strict=True) if not span)
    exact = 3 + x.bound * duplicates * w.trip_count * math.prod(w.grid_counts) <= CAPACITY[dtype]
    kinds = ["max", "min"] + ["add"] * 4 * exact + ["and", "or", "xor"] * (dtype not in FLOATS)
    array = w.array("total", dtype, [extent for _, extent, _ in indices])
    mask = f", mask={w.mask(x.shape)}" if w.chance(0.25) else ""
    w.emit(f"tile.atomic_{w.choose(*kinds)}({array}.at[{', '.join(text for text, *_ in indices)}], {x}{mask})")


def private_atomic(w):
    x = (w.tile() if w.chance(0.6) else w.value(())).fit(w.choose("int32", "int64", "float32"), 6)
    array, index = _private(w, x.shape, x.dtype, "cell")
    kind = w.choose("add", "add", "max", *["exchange", "cas"] * (x.dtype != "float32"))
    operands = f"1, {x}" if kind == "cas" else x
    w.let(x.then(f"tile.atomic_{kind}({array}.at[{index}], {operands})", bound=3 + x.bound * w.trip_count))
