"""Loops and branches. Each loop has a known greatest number of iterations, which bounds what it accumulates."""

from contextlib import contextmanager

from tests.fuzz.arithmetic import combine
from tests.fuzz.case import Statement
from tests.fuzz.memory import observe
from tests.fuzz.values import Expression, Span


@contextmanager
def block(w, **fields):
    """A scope, at whose end everything that nothing has read is made to reach an output."""
    with w.scope(**fields) as scope:
        yield scope
        for variable in scope.readable + scope.variables:
            if variable.text in w.unread:
                observe(w, variable)


def _trip_count(w):
    return w.weighted({0: 1.5, 1: 2, 2: 3, 3: 4, 4: 2, 5: 2, 6: 1} if w.trip_count == 1 else {0: 1, 1: 2, 2: 4, 3: 2})


def tiles_range(w, name, size, count):
    """The text of a range of at most `count` spans that is the same for the whole launch, and its span."""
    extent = max(count * size - w.choose(0, 0, 1, size // 2, size - 1), 0)
    stop = w.size_argument(extent)
    return f"tile.tiles({stop}, {size})", Span(name, size, extent, stop)


@contextmanager
def span_loop(w, size):
    name, trip_count = w.name("k"), _trip_count(w)
    text, span = tiles_range(w, name, size, trip_count)
    outer = [axis for axis in w.grid if isinstance(axis, Span) and axis.extent <= 6 * size]
    match w.weighted({"whole": 8, "ragged": 2, "late": 1, "causal": 3 * bool(outer)}):
        case "ragged":
            text = f"tile.tiles({span.stop} - abs({w.integer()}) * {size // 2 + 1}, {size})"
        case "late":
            text = f"tile.tiles(abs({w.integer()}) * {w.choose(1, 8, size)}, {span.stop}, {size})"
        case "causal":
            text, span = f"tile.tiles({outer[0].name}.stop, {size})", Span(name, size, outer[0].extent)
            trip_count = -(-span.extent // size)
    number = Expression(f"{name}.number", "int64", (), max(trip_count, 1))
    with block(w, trip_count=max(trip_count, 2), spans=[span], readable=[number]) as scope:
        yield span
    w.emit(f"for {name} in {f'reversed({text})' if w.chance(0.1) else text}:", body=tuple(scope.statements))


@contextmanager
def counted_loop(w):
    name, trip_count = w.name("j"), _trip_count(w)
    count = w.integer(3) if w.chance(0.4) else w.scalar_argument(trip_count)
    with block(w, trip_count=count.bound + 1, readable=[Expression(name, "int64", (), 2 * count.bound + 2)]) as scope:
        yield None
    if w.chance(0.3):
        # The count is stepped first, so that neither `continue` nor shrinking can make the loop endless.
        also = f" and ({w.condition()})" if w.chance(0.3) else ""
        w.emit(f"{name} = {count}\nwhile {name} > 0{also}:\n    {name} -= 1", body=tuple(scope.statements))
    else:
        bounds = w.choose("{}", "{}", "1, {}", "{}, 0, -1", "-1, 2 * {}, 2", str(min(trip_count, count.bound)))
        w.emit(f"for {name} in range({bounds.format(count)}):", body=tuple(scope.statements))


@contextmanager
def strided_loop(w):
    """Its step, and so its direction, may be known only at run time."""
    name, trip_count, step, start = w.name("j"), _trip_count(w), w.choose(1, 1, 2, 3, -1, -2), w.choose(0, 0, 1, -2)
    start -= min(step, 0) * trip_count
    stop = start + trip_count * step - (step // abs(step)) * w.random.randrange(abs(step) + 2 * (trip_count == 0))
    bounds = ", ".join(str(w.scalar_argument(n) if w.chance(0.65) else n) for n in (start, stop, step))
    index = Expression(name, "int64", (), max(abs(start), abs(stop), 1))
    with block(w, trip_count=max(trip_count, 2), readable=[index]) as scope:
        yield index
    w.emit(f"for {name} in range({bounds}):", body=tuple(scope.statements))


def any_loop(w, size=None):
    return span_loop(w, size or w.size()) if w.chance(0.75 if size else 0.45) else counted_loop(w)


def loop(w, fill):
    w.tile()
    with any_loop(w):
        fill(w, w.random.randint(1, 3))
        assign(w)


def branch(w, fill):
    condition, arms = w.condition(), []
    for _ in range(w.choose(1, 2)):
        with block(w) as scope:
            fill(w, w.random.randint(0, 2))
            assign(w)
        arms.append(tuple(scope.statements))
    w.emit(f"if {condition}:", body=arms[0], orelse=arms[1] if arms[1:] else ())


def assign(w):
    """Give a variable of an outer scope a new value, which the loops and branches in between must carry."""
    outer = [variable for scope in w.scopes[:-1] for variable in scope.variables]
    if not outer:
        return
    target = w.choose(*outer, *outer[-2:])
    twins = [v for v in outer if v != target and v.then(target.text) == target]
    if twins and w.chance(0.3):
        w.emit("{0}, {1} = {1}, {0}".format(target, w.choose(*twins)))
    else:
        value = combine(w, target) if w.chance(0.85) else w.value(target.shape)
        w.emit(f"{target} = {value.fit(target.dtype, target.bound)}")
    w.unread.add(target.text)


def jump(w):
    inside_loop = any(scope.trip_count for scope in w.scopes)
    word = w.choose("break", "continue") if inside_loop else "continue"
    w.emit(f"if ({w.integer()} + {w.integer()}) % 3 == 2:", body=(Statement(word),))
