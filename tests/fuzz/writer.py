"""The state of a kernel that is being written: its scopes, its arrays, and ways to get a value of a given shape."""

import math
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.fuzz.case import ArraySpec, Statement
from tests.fuzz.values import CAPACITY, FLOATS, FP8, SIGNED, Expression, Span, spell

PLACEMENTS = {"pitched": 10, "transposed": 4, "dense": 3, "stepped": 1, "reversed": 1, "offset": 1}
DTYPES = {
    "float32": 8,
    "int32": 6,
    "float16": 4,
    "bfloat16": 4,
    **dict.fromkeys((*FLOATS[3:], *SIGNED[1:], *FP8, "uint8", "bool"), 1),
}


@dataclass
class Scope:
    statements: list[Statement] = field(default_factory=list)
    variables: list[Expression] = field(default_factory=list)
    """Those that inner scopes may assign to, within their bounds."""
    readable: list[Expression] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    trip_count: int | None = None
    """The most that it makes, if it is a loop."""


class Writer:
    def __init__(self, seed, checked):
        self.random = random.Random(seed)
        self.seed, self.checked = seed, checked
        self.parameters = {}
        self.inputs = []
        self.sizes = {}
        """The value of each size that no array has supplied yet."""
        self.prelude = []
        self.scopes = []
        self.grid = []
        """An `Expression` or a `Span` for each axis."""
        self.grid_counts = []
        self.checksums = {}
        self.unread = set()
        self.palette = []
        self.shapes = []
        """If there are any, every new tile has one of them."""
        self.most_elements = 0
        self.awkwardness = 0.1
        """How often an operand of a dot, or a store, is anything but a plain block of an array."""
        self.may_dot = self.may_loop = True
        self.budget = 0
        self._numbers = Counter()

    # Chance

    def chance(self, probability):
        return self.random.random() < probability

    def choose(self, *options):
        return self.random.choice(options)

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def size(self):
        return self.random.choice(self.palette)

    def shape(self, rank=None):
        if shapes := [shape for shape in self.shapes if rank in (None, len(shape))]:
            return self.random.choice(shapes)
        shape = [self.size() for _ in range(rank or self.weighted({1: 2, 2: 8, 3: 1}))]
        while math.prod(shape) > self.most_elements:
            axis = self.random.randrange(len(shape))
            shape[axis] = -(-shape[axis] // 2)
        return tuple(shape)

    # Names and statements

    def name(self, stem):
        self._numbers[stem] += 1
        return f"{stem}{self._numbers[stem]}"

    def emit(self, text, **fields):
        self.budget -= 1
        self.scopes[-1].statements.append(Statement(text, **fields))

    def let(self, value, stem="t", assignable=True):
        name = self.name(stem)
        simpler = f"{name} = tile.full({value.shape}, 1, {spell(value.dtype)})" if value.dtype != "bool" else None
        self.emit(f"{name} = {value}", defines=(name,), simpler=simpler)
        return self.declare(value.then(name), assignable)

    def declare(self, variable, assignable=True):
        (self.scopes[-1].variables if assignable else self.scopes[-1].readable).append(variable)
        self.unread.add(variable.text)
        if self.checked:
            wide = variable.astype("float64")
            holds = f"(abs({wide}) <= {variable.bound}) & ({wide} == tile.floor({wide}))"
            self.scopes[-1].statements.append(Statement(f"assert tile.all({holds})"))
        return variable

    @contextmanager
    def scope(self, **fields):
        self.scopes.append(Scope(**fields))
        yield self.scopes[-1]
        self.scopes.pop()

    @property
    def trip_count(self):
        """The most times that one grid iteration runs the statement being written."""
        return math.prod(scope.trip_count or 1 for scope in self.scopes)

    @property
    def spans(self):
        return [span for scope in self.scopes for span in scope.spans]

    # Parameters

    def scalar_argument(self, value):
        name = self.name("n")
        self.parameters[name] = value
        return Expression(name, "int64", (), max(abs(value), 1))

    def size_argument(self, value):
        name = self.name("N")
        self.sizes[name] = value
        return name

    def array(self, stem, dtype, shape, bound=3, placement=None, name=None, extreme=False):
        name, placement = name or self.name(stem), placement or self.weighted(PLACEMENTS)
        self.parameters[name] = ArraySpec(
            len(self.parameters),
            dtype,
            tuple(shape),
            placement,
            None if extreme else min(bound, CAPACITY.get(dtype, bound)),
            self.seed + len(self.parameters),
        )
        return name

    def alias(self, array):
        name = self.name(f"{array}_again")
        self.parameters[name] = self.parameters[array]
        return name

    # Finding values

    def pick(self, wanted):
        """A variable in scope, most likely one that is recent and that nothing reads yet, or None."""
        found = [v for scope in self.scopes for v in scope.readable + scope.variables if wanted(v)]
        if not found:
            return None
        weights = [(place + 1) * (5 if v.text in self.unread else 1) for place, v in enumerate(found)]
        (variable,) = self.random.choices(found, weights)
        self.unread.discard(variable.text)
        return variable

    def tile(self, rank=None):
        found = self.pick(lambda v: len(v.shape) == rank if rank else v.shape)
        return found or self.let(self.load(self.shape(rank)))

    def value(self, shape):
        if self.chance(0.8) and (found := self.pick(lambda v: shape in (v.shape, v.shape[::-1]))):
            flip = found.shape != shape or (len(shape) == 2 and shape[0] == shape[1] and self.chance(0.2))
            return found.then(f"{found}.T", shape=shape) if flip else found
        return self.load(shape)

    def broadcastable(self, shape):
        """A value that broadcasts to `shape`."""
        if not shape or self.chance(0.55):
            return self.value(shape)
        if len(shape) == 1 or self.chance(0.25):
            return self.value(())
        axis = self.random.randrange(len(shape))
        kept = (*shape[:axis], 1, *shape[axis + 1 :])
        if found := self.pick(lambda v: v.shape == kept):
            return found
        return self.along(self.value((shape[axis],)), axis, len(shape))

    def along(self, vector, axis, rank):
        if rank == 1:
            return vector
        index = ", ".join(":" if dim == axis else "None" for dim in range(rank))
        return vector.then(f"{vector}[{index}]", shape=tuple(vector.shape[0] if d == axis else 1 for d in range(rank)))

    def positions(self, size):
        if (spans := [span for span in self.spans if span.size == size]) and self.chance(0.7):
            span = self.random.choice(spans)
            return Expression(f"{span.name}.index", "int64", (size,), span.extent + 2 * size + 8)
        return Expression(f"tile.arange({size}).astype(tile.int64)", "int64", (size,), size)

    def mask(self, shape):
        """The text of a condition that broadcasts to `shape`."""
        if not shape or self.chance(0.4):
            return str(self.broadcastable(shape).fit("bool"))
        first, last = (self.along(self.positions(shape[axis]), axis, len(shape)) for axis in (0, len(shape) - 1))
        if len(shape) > 1 and self.chance(0.6):
            return f"({last} {self.choose('<=', '<', '>=')} {first} + {self.integer()})"
        return self.choose(f"({first} % 3 != 1)", f"({last} < {self.integer()} + {shape[-1] // 2})")

    def integer(self, bound=8):
        """A small run-time integer."""
        found = self.pick(lambda v: not v.shape) if self.chance(0.8) else None
        return (found or self.scalar_argument(self.random.randint(0, 3))).fit("int64", bound)

    def varying(self, size):
        """The text of an integer, up to about `size`, that each iteration of the grid looks up for itself."""
        table = self.array("bounds", self.choose("int32", "uint8"), [max(count, 1) for count in self.grid_counts])
        own = ", ".join(f"{axis.name}.number" if isinstance(axis, Span) else str(axis) for axis in self.grid)
        return f"{table}[{own}].astype(tile.int64) * {self.choose(1, 8, size // 3 + 1, size // 3 + 1)}"

    def cut_short(self, span):
        """The same positions, up to a stop that varies within a launch."""
        stop = f"{span.extent} - {self.varying(span.size)}"
        return Span(f"tile.span({span.name}.start, {span.size}, {stop})", span.size, span.extent)

    def condition(self):
        def simple():
            if self.chance(0.25):
                return f"tile.sum({self.tile().fit('int32', 100)}) % 3 > 0"
            return self.choose("{} % 2 == 0", "{} % 3 != 1", "{} > 0", "{} < 2").format(self.integer())

        if self.chance(0.75):
            return simple()
        return self.choose("{} and {}", "{} or {}", "{} and not {}").format(simple(), simple())

    # Loading

    def index(self, size, taken=()):
        """The text of an index that gives an axis of `size`, an extent for the array, and the span if it is one."""
        spans = [span for span in self.spans if span.size == size and span not in taken]
        if spans and self.chance(0.75):
            span = self.choose(spans[-1], *spans)
            return span.name, span.extent, span
        extent = max(size + self.choose(0, 0, 0, -1, -3, 5), 1)
        match self.weighted({"slice": 8, "stepped": 1, "span": 3, "gather": 0.7}):
            case "slice":
                start = self.choose(0, 0, 0, 0, 1, 8)
                return f"{start}:{start + size}", start + extent, None
            case "stepped":
                return f"1:{2 * size + 1}:2", 2 * extent, None
            case "span":
                stop = f", {self.integer()} + {size - 1}" if self.chance(0.3) else ""
                return f"tile.span({self.integer()} * {self.choose(1, 1, -1, 8)}, {size}{stop})", extent + 8, None
        return f"{self.value((size,)).fit(self.choose('int32', 'int64'), 6)} + 2", 7, None

    def load(self, shape, dtype=None, spans=None, plain=False, bound=None, windowed=False):
        """Read from an array that nothing writes. `spans` gives the indices of some axes, and `bound` a new array."""
        indices, spans = [], spans or {}
        for axis, size in enumerate(shape):
            given, taken = spans.get(axis), [*spans.values(), *(span for *_, span in indices)]
            indices.append((given.name, given.extent, given) if given else self.index(size, taken))
        if not shape or self.chance(0.25):
            indices.insert(self.choose(0, 0, 0, len(indices) // 2), (str(self.integer()), self.choose(3, 4), None))
        array = self._input(dtype, indices, bound)
        spec, index = self.parameters[array], ", ".join(text for text, *_ in indices)
        if windowed:
            axis = self.random.randrange(len(indices))
            size = spec.shape[axis]
            array = f"{array}.window({self.varying(size // 2)}, {size} - {self.varying(size // 2)}, axis={axis})"
        elif not plain and self.chance(0.06):
            start = self.integer()
            axis = self.random.randrange(len(indices))
            array = f"{array}.window({start} - 1, {start} + {max(spec.shape[axis] - 2, 1)}, axis={axis})"
        if plain or self.chance(0.85):
            return Expression(f"{array}[{index}]", spec.dtype, shape, spec.bound)
        mask = f", mask={self.mask(shape)}" if self.chance(0.7) else ""
        fill = self.choose(False, True) if spec.dtype == "bool" else self.choose(0, 1, 2)
        return Expression(f"tile.load({array}.at[{index}], fill={fill}{mask})", spec.dtype, shape, spec.bound)

    def _input(self, dtype, indices, bound):
        def serves(spec):
            roomy = len(spec.shape) == len(indices) and all(
                2 * n >= i[1] for n, i in zip(spec.shape, indices, strict=True)
            )
            return roomy and dtype in (None, spec.dtype)

        if (old := [name for name in self.inputs if serves(self.parameters[name])]) and not bound and self.chance(0.4):
            array = self.random.choice(old)
            return self.alias(array) if self.chance(0.3) else array
        shape = [max(extent + self.choose(0, 0, 0, 0, -2, 9), 0) if span else extent for _, extent, span in indices]
        placement = "broadcast" if len(shape) > 1 and self.chance(0.03) else None
        array = self.array("x", dtype or self.weighted(DTYPES), shape, bound or 3, placement)
        self.inputs += [] if bound else [array]
        for axis, (*_, span) in enumerate(indices):
            if span and self.sizes.get(span.stop) == shape[axis] and self.chance(0.8):
                del self.sizes[span.stop]
                self.prelude.append(Statement(f"{span.stop} = {array}.shape[{axis}]", defines=(span.stop,)))
        return array
