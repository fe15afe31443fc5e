"""The operation table. Parser, printer, type checker and reference page all derive from it.

To add an operation, declare it here, give it a rule in the interpreter, and lower it in `codegen_ptx`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, Literal

from tiledsl.ir import rules
from tiledsl.ir.nodes import KernelIR, Number, Op, Value
from tiledsl.ir.phases import LOWERINGS
from tiledsl.ir.types import RefType, SharedType, Type

REQUIRED: Any = object()


class Effect(Enum):
    NONE = "none"
    """It may be moved, merged or dropped. An operation with regions has the effects of what it holds."""
    READS = "reads"
    """It may be dropped, but keeps its place among writes."""
    WRITES = "writes"
    """It is kept, in order."""


class Trait(set[str]):
    """The names of the operations that declare a property. `is_mma(op)` tests an operation for it."""

    def __call__(self, op: Op) -> bool:
        return op.name in self


is_elementwise = Trait()
"""Each operand is a scalar, or has the result's rank and broadcasts to it."""
is_rearrangement = Trait()
"""It moves a tile's elements without changing them, so it may need a layout conversion."""
is_mma = Trait()
"""A matrix multiply-accumulate of `a`, `b` and an optional accumulator. `dot_into` has no result."""
is_reduction = Trait()
"""It combines elements along its `axis`. Scans count."""
is_reference = Trait()
"""It names global memory for an access."""
is_global_access = Trait()
"""Its threads access global memory themselves, through the reference that is its first operand."""
is_global_write = Trait()
"""Such an access that writes."""
is_atomic = Trait()
is_control_flow = Trait()
"""Its regions hold the kernel's own work, unlike the combiner of a `fold`."""
is_loop = Trait()
is_serial_loop = Trait()
"""A loop whose iterations run in order, unlike the grid's."""
is_scheduled = Trait()
"""It belongs to explicit schedules."""
is_async = Trait()
"""It starts work that goes on after it returns."""
is_await = Trait()
"""It waits for such work."""
is_shared_access = Trait()
"""It reads or writes its operands that are buffers."""
is_buffer_view = Trait()
"""Given a buffer, it names the same shared memory in another way."""
is_pipeline_step = Trait()
"""One of the four steps by which a slot passes through a pipeline: two of its producer, and two of its consumer."""
is_producer_step = Trait()
is_consumer_step = Trait()
uses_flags = Trait()
"""It orders this rank with others."""
is_flag_wait = Trait()
is_turn = Trait()
"""It takes or passes a role's turn."""


@dataclass(frozen=True)
class Operand:
    name: str
    count: Literal["one", "optional", "many"] = "one"
    default: Number | None = None
    """The constant that stands in when it is left out: a bool, or a number of the first operand's dtype."""


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: Literal["int", "ints", "bool", "number", "string", "word", "dtype", "fields", "shared_layout", "python"]
    """A `python` attribute is an object that the text form leaves out."""
    default: Any = REQUIRED
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Declaration:
    name: str
    operands: tuple[Operand, ...]
    attributes: tuple[Attribute, ...]
    rule: Callable[[Op], list[Type]]
    doc: str
    effect: Effect
    regions: int


OPERATIONS: dict[str, Declaration] = {}


def _declare(
    name: str,
    operands: str | tuple[Operand, ...],
    rule: Callable[[Op], list[Type]],
    doc: str,
    *attributes: Attribute,
    effect: Effect = Effect.NONE,
    regions: int = 0,
    traits: Iterable[Trait] = (),
) -> None:
    """In `operands`, `name?` is optional and `*name` stands for any number."""
    if isinstance(operands, str):
        operands = tuple(
            Operand(word.strip("*?"), "many" if word[0] == "*" else "optional" if word[-1] == "?" else "one")
            for word in operands.split()
        )
    OPERATIONS[name] = Declaration(name, operands, attributes, rule, doc, effect, regions)
    for trait in traits:
        trait.add(name)


def _elementwise(name: str, operands: str, kinds: str, doc: str, *attributes: Attribute) -> None:
    _declare(name, operands, rules.arithmetic(kinds), doc, *attributes, traits=[is_elementwise])


_DTYPE = Attribute("dtype", "dtype")
_AXIS = Attribute("axis", "int")
_SHAPE = Attribute("shape", "ints")
_MESSAGE = Attribute("message", "string", "")
_PRECISION = Attribute("precision", "word", "full", ("full", "tf32", "fast"))
_COMBINER = Attribute("kind", "word", choices=("add", "mul", "minimum", "maximum"))
_APPROX = Attribute("approx", "bool", False)
_MASK = Operand("mask", default=True)
_ORDERING = (
    Attribute("order", "word", "relaxed", ("relaxed", "acquire", "release", "acq_rel")),
    Attribute("scope", "word", "gpu", ("block", "gpu", "system")),
)
_NUMBERS, _BITS, _ALL = "int uint float", "bool int uint", "bool int uint float"

# Making and converting tiles
_declare("constant", "", rules.constant, "A scalar.", Attribute("value", "number"), _DTYPE)
_declare("iota", "", rules.iota, "The integers from 0 up to `size`.", Attribute("size", "int"), _DTYPE)
_declare(
    "cast",
    "x",
    rules.cast,
    "Convert. Floats round to nearest even; to an integer they truncate and saturate, and NaN gives 0.",
    _DTYPE,
    Attribute("saturate", "bool", False),
    traits=[is_elementwise],
)
_declare(
    "bitcast", "x", rules.bitcast, "The same bits as another type of equal width.", _DTYPE, traits=[is_elementwise]
)

# Arithmetic
_elementwise("add", "x y", _NUMBERS, "`x + y`. Integers wrap.")
_elementwise("sub", "x y", _NUMBERS, "`x - y`.")
_elementwise(
    "mul",
    "x y",
    _NUMBERS,
    "`x * y`. With `skip_ones`, a warp skips it when all that it holds of a broadcast float32 factor is 1.",
    Attribute("skip_ones", "bool", False),
)
_elementwise("div", "x y", "float", "`x / y`. With `approx`, float32 may use the hardware's reciprocal.", _APPROX)
_elementwise("floordiv", "x y", _NUMBERS, "`x // y`, as in Python. An integer divided by 0 gives 0.")
_elementwise("mod", "x y", _NUMBERS, "`x % y`, as in Python. An integer modulo 0 gives 0.")
_elementwise("cdiv", "x y", "int uint", "`x / y` rounded up, or 0 when `y` is 0.")
_elementwise("pow", "x y", _NUMBERS, "`x ** y`. For integers, a negative `y` gives the true result truncated, or 0.")
_elementwise("neg", "x", _NUMBERS, "`-x`.")
_elementwise("abs", "x", _NUMBERS, "The absolute value.")
_elementwise("fma", "x y z", "float", "`x * y + z`, rounded once.")
_elementwise("minimum", "x y", _ALL, "The lesser, or NaN if either is.")
_elementwise("maximum", "x y", _ALL, "The greater, or NaN if either is.")
_elementwise("fmin", "x y", "float", "The lesser, ignoring NaN.")
_elementwise("fmax", "x y", "float", "The greater, ignoring NaN.")
_elementwise("and", "x y", _BITS, "`x & y`.")
_elementwise("or", "x y", _BITS, "`x | y`.")
_elementwise("xor", "x y", _BITS, "`x ^ y`.")
_elementwise("not", "x", _BITS, "`~x`.")
_elementwise("shl", "x y", "int uint", "`x << y`. A count that is negative or too large shifts every bit out.")
_elementwise("shr", "x y", "int uint", "`x >> y`, with the same rule for the count.")

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
for _name, _symbol in COMPARISONS.items():
    _declare(_name, "x y", rules.compare, f"`x {_symbol} y`.", traits=[is_elementwise])
_declare("where", "condition x y", rules.where, "`x` where the condition holds, else `y`.", traits=[is_elementwise])

for _name, _way in {"floor": "down", "ceil": "up", "trunc": "toward zero", "rint": "to nearest even"}.items():
    _elementwise(_name, "x", "float", f"Round {_way}.")
MATHS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "tanh", "sigmoid", "erf")
for _name in MATHS:
    _elementwise(_name, "x", "float", f"The function `{_name}`.", _APPROX)
_elementwise("arctan2", "y x", "float", "The angle of the point `(x, y)`.")
_declare(
    "inline_ptx",
    "*inputs",
    rules.cast,
    "Pure PTX on each element: `$0` is the result, and `$1` onward the inputs.",
    Attribute("text", "string"),
    _DTYPE,
    Attribute("twin", "python", None),
    traits=[is_elementwise],
)

# Shapes
_declare("broadcast", "x", rules.broadcast, "Repeat a scalar, or a tile along its axes of size 1.", _SHAPE)
_declare(
    "reshape",
    "x",
    rules.reshape,
    "The same elements, in row-major order, in another shape.",
    _SHAPE,
    traits=[is_rearrangement],
)
_declare(
    "transpose",
    "x",
    rules.transpose,
    "Permute the axes of a tile or buffer.",
    Attribute("axes", "ints"),
    traits=[is_buffer_view, is_rearrangement],
)
_declare(
    "slice",
    "x",
    rules.slice_,
    "Element `i` is `x[starts + i * steps]`, which must lie inside `x`.",
    Attribute("starts", "ints"),
    Attribute("steps", "ints"),
    _SHAPE,
    traits=[is_rearrangement],
)
_declare("concatenate", "*tiles", rules.concatenate, "Join tiles along an axis.", _AXIS, traits=[is_rearrangement])
_declare(
    "take",
    "x indices",
    rules.take,
    "Pick along an axis; the other axes match. Negative indices count from the end, and those outside give 0.",
    _AXIS,
)

# Dots, reductions and scans
_declare(
    "dot",
    "a b acc? a_scales? b_scales?",
    rules.dot,
    "`acc + a @ b` for matrices, in at least 32 bits. Scales are in the blocked layout, and with them a `u8` operand "
    "holds two e2m1 numbers in each byte along K. One operand in place of both scales is metadata, in any shape, with "
    "which `a` is first decompressed; it needs 16-bit floats, and M and K in multiples of 64.",
    _PRECISION,
    traits=[is_mma],
)
_declare(
    "dequantize",
    "values scales",
    rules.dequantize,
    "A matrix of fp8, or of e2m1 packed as `u8`, times a scale for every 32 values of a row, or 16 if that is e4m3.",
    _DTYPE,
)
_declare(
    "decompress",
    "values metadata",
    rules.decompress,
    "A matrix with 2:4 sparsity. Each nibble of the 16-bit `metadata`, low ones first, places two neighbouring values "
    "among four columns, by two bits each. If those are equal, the second goes to the other column of that pair.",
)
_declare(
    "reduce",
    "x",
    rules.reduce,
    "Combine along an axis, which keeps size 1, in any order.",
    _COMBINER,
    _AXIS,
    traits=[is_reduction],
)
_declare(
    "fold",
    "*tiles",
    rules.fold,
    "Like `reduce`, but in order. Its associative region combines the earlier scalars with the later ones.",
    _AXIS,
    regions=1,
    traits=[is_reduction],
)
_declare("scan", "*tiles", rules.scan, "Every inclusive prefix of a `fold`.", _AXIS, regions=1, traits=[is_reduction])

# Global memory
_declare(
    "span", "start stop?", rules.span, "`size` positions; those from `stop` on are not valid.", Attribute("size", "int")
)
_declare(
    "at",
    "array *indices",
    rules.at,
    "Name memory, with an index for each axis. A scalar drops its axis; a span or integer tile adds its own.",
    traits=[is_reference],
)
_declare(
    "pick",
    "array *indices",
    rules.pick,
    "Name memory by integer tiles that broadcast against each other.",
    traits=[is_reference],
)
_declare(
    "window", "array start stop", rules.window, "The part of an array from `start` up to `stop` on one axis.", _AXIS
)
_declare(
    "stack",
    "*arrays",
    rules.stack,
    "Parameters of one shape and strides, which the kernel does not write, along a new first axis. Only a scalar can "
    "index that axis. With `peers`, they are one for each rank, and may be written. With `scratch` too, only "
    "collective kernels use them, and nothing in them outlasts a call. With `chunk`, they are contiguous vectors of "
    "any lengths, and may be written; a row is that many elements of one, whose last row may be partial.",
    Attribute("peers", "bool", False),
    Attribute("scratch", "bool", False),
    Attribute("chunk", "int", 0),
)
_declare("stride", "array", rules.stride, "The distance between neighbours along an axis, in elements.", _AXIS)
_declare(
    "restride",
    "array *sizes_then_strides",
    rules.restride,
    "An array at the same address, with other sizes and strides, counted in elements of `dtype`.",
    _DTYPE,
)
_declare(
    "subsample",
    "array *starts",
    rules.subsample,
    "An array whose position `i` is `start + step * i` on every axis but the last. It can only be loaded from.",
    Attribute("steps", "ints"),
)
_declare(
    "im2col",
    "subsample *counts",
    rules.im2col,
    "A matrix with a row for each position of the leading axes, of which all but the first have `counts` positions.",
)
_declare(
    "scratch",
    "*sizes",
    rules.scratch,
    "A row-major workspace in global memory that belongs to one call.",
    _DTYPE,
    Attribute("zero", "bool", False),
    Attribute("name", "python", None),
    effect=Effect.READS,
)
_declare(
    "load",
    (Operand("source"), _MASK, Operand("fill", default=0)),
    rules.load,
    "Read memory. Elements that are outside, not valid or masked off take `fill`.",
    effect=Effect.READS,
    traits=[is_global_access],
)
_declare(
    "store",
    (Operand("target"), Operand("value"), _MASK),
    rules.store,
    "Write memory, except for elements that are outside, not valid or masked off.",
    effect=Effect.WRITES,
    traits=[is_global_access, is_global_write],
)
_declare(
    "atomic",
    (Operand("target"), Operand("value"), _MASK),
    rules.atomic,
    "Update each element atomically, and give its old value, or 0 where it is skipped.",
    Attribute("kind", "word", choices=("add", "minimum", "maximum", "and", "or", "xor", "exchange")),
    *_ORDERING,
    effect=Effect.WRITES,
    traits=[is_atomic, is_global_access, is_global_write],
)
_declare(
    "atomic_cas",
    (Operand("target"), Operand("expected"), Operand("value"), _MASK),
    rules.atomic,
    "Replace each element that equals `expected`, and give its old value.",
    *_ORDERING,
    effect=Effect.WRITES,
    traits=[is_atomic, is_global_access, is_global_write],
)

# Several ranks
_declare(
    "flags",
    "pads rank *sizes",
    rules.flags,
    "Flags on every rank, in a peer array of `i64` that was zeroed once. A wait for one fails after `timeout` seconds.",
    Attribute("timeout", "number", 600),
)
_on_flags = partial(_declare, effect=Effect.WRITES)
_on_flags(
    "barrier",
    "flags *numbers",
    rules.on_flags,
    "Lower all flags, and wait for every rank to get here. It fails unless they give the same numbers.",
    traits=[uses_flags],
)
_on_flags(
    "signal_flag",
    "flags *position",
    rules.on_flags,
    "Release this iteration's earlier accesses, and raise a flag. Its position starts with a rank, or else is on all.",
    traits=[uses_flags],
)
_on_flags(
    "wait_for_flag",
    "flags *position",
    rules.on_flags,
    "Wait until this rank's flags whose positions start with `position` are raised, and acquire what they release.",
    traits=[uses_flags, is_flag_wait],
)
_declare(
    "after_flag",
    "flags *position",
    rules.on_flags,
    "A `wait_for_flag` that gives 0, and is dropped if that is unused. Added to a position, it moves with its access.",
    effect=Effect.READS,
    traits=[uses_flags, is_flag_wait],
)

# Checks and output
_declare(
    "require",
    "condition",
    rules.require,
    "Checked at launch, so the compiler may assume it.",
    _MESSAGE,
    effect=Effect.WRITES,
)
_declare("assert", "condition", rules.assert_, "Checked when interpreted or debugged.", _MESSAGE, effect=Effect.WRITES)
_declare(
    "print",
    "*values",
    rules.print_,
    "Print a line, with a value for each `{}` of the format. `{{` and `}}` are braces.",
    Attribute("format", "string"),
    effect=Effect.WRITES,
)

# Control flow
_declare(
    "grid",
    "*counts_then_initial",
    rules.grid,
    "The parallel loop, over one count for each axis. Several take effect in order.",
    regions=1,
    traits=[is_loop, is_control_flow],
)
_declare(
    "for",
    "start stop step *initial",
    rules.for_,
    "A loop over `range`. With a step of 0 it has no iterations.",
    regions=1,
    traits=[is_loop, is_serial_loop, is_control_flow],
)
_declare(
    "while",
    "*initial",
    rules.while_,
    "Run the second region while the first yields true.",
    regions=2,
    traits=[is_loop, is_serial_loop, is_control_flow],
)
_declare("if", "condition", rules.if_, "Run one of two regions.", regions=2, traits=[is_control_flow])

# Explicit schedules. Every operation from here on is `is_scheduled`, and most are kept in order.
_SERIAL = set(OPERATIONS)
_scheduled = partial(_declare, effect=Effect.WRITES)
_scheduled(
    "phase",
    "",
    rules.phase,
    "One of a kernel's several grids, with its own pipelines and roles. `order` to `pair` are its `traversal`. With "
    "`overlap`, a separate launch starts half of its `resident` blocks, so that the next launch can load ahead.",
    Attribute("launches", "word", LOWERINGS[0], LOWERINGS),
    Attribute("order", "ints", ()),
    Attribute("band", "int", 1),
    Attribute("reverse", "ints", ()),
    Attribute("resident", "int", 0),
    Attribute("cluster", "int", 1),
    Attribute("dynamic", "bool", False),
    Attribute("across", "int", 1),
    Attribute("pair", "bool", False),
    Attribute("overlap", "bool", False),
    regions=1,
    traits=[is_control_flow],
)
_scheduled(
    "signal",
    "",
    rules.nothing,
    "Add one to this phase's counter, and so release the role's accesses to global memory. Blocks without work in a "
    "phase skip all of it.",
)
_scheduled(
    "wait_for",
    "",
    rules.nothing,
    "Wait for every signal that the `phases`, numbered from 0 in source order, owe from before this phase began.",
    Attribute("phases", "ints"),
)
_scheduled(
    "role",
    "",
    rules.role,
    "Warp specialization: a group of warps with its own code. `registers` is each thread's budget; 0 leaves it to the "
    "compiler. Each of its `replicas` has `warps` warps and its own buffers, and uses pipelines by itself.",
    Attribute("name", "word"),
    Attribute("warps", "int"),
    Attribute("registers", "int", 0),
    Attribute("replicas", "int", 1),
    regions=1,
    traits=[is_control_flow],
)
_scheduled("replica", "", rules.replica, "Which replica of its role this is, from 0.", effect=Effect.READS)
_AMONG = Attribute("among", "word", "replicas", ("replicas", "warpgroups"))
_scheduled(
    "take_turn",
    "",
    rules.turn,
    "Wait for the role's turn, as in ping-pong; replica 0 has it first. The warpgroups of a role without replicas can "
    "take turns too, if all that one does in its turn is wait for slots, issue dots and compute on its own elements.",
    _AMONG,
    traits=[is_turn],
)
_scheduled(
    "pass_turn", "", rules.turn, "Give the turn to the next in order, wrapping around.", _AMONG, traits=[is_turn]
)
_scheduled(
    "pipeline",
    "",
    rules.pipeline,
    "A ring of `depth` slots, guarded by mbarriers. Each field is in shared memory, or in `tensor` memory. Those with "
    "`ring` share their slots with each other's phases, so that a loader runs ahead from one phase into the next.",
    Attribute("name", "word"),
    Attribute("depth", "int"),
    Attribute("fields", "fields"),
    Attribute("ring", "bool", False),
    effect=Effect.READS,
)
_scheduled(
    "acquire",
    "pipeline",
    rules.take_slot,
    "Wait until the next slot is free, and give it for writing.",
    traits=[is_producer_step, is_pipeline_step],
)
_scheduled(
    "commit",
    "pipeline",
    rules.pass_slot,
    "Hand the oldest acquired slot to its readers, once its copies land.",
    traits=[is_producer_step, is_pipeline_step],
)
_scheduled(
    "wait",
    "pipeline",
    rules.take_slot,
    "Wait until the next slot is full, and give it for reading.",
    traits=[is_consumer_step, is_pipeline_step],
)
_scheduled(
    "release",
    "pipeline",
    rules.pass_slot,
    "Hand the oldest slot that was waited for back to its writers.",
    traits=[is_consumer_step, is_pipeline_step],
)
_scheduled(
    "skip",
    "pipeline count",
    rules.skip,
    "Pass over slots that another replica reads, while holding none. Each slot then has one reader, and the replicas "
    "must take turns so that they wait for the slots in order.",
)
_scheduled("field", "slot", rules.field, "One buffer of a slot.", Attribute("name", "word"), effect=Effect.NONE)
_scheduled(
    "shared",
    "",
    rules.shared,
    "A buffer in shared memory that belongs to one role.",
    _DTYPE,
    _SHAPE,
    Attribute("layout", "shared_layout", None),
    effect=Effect.READS,
)
_scheduled(
    "view",
    "buffer part?",
    rules.view,
    "A box within a buffer, from `starts + part * steps` on. `part` must be known to keep it inside, as a replica is.",
    Attribute("starts", "ints"),
    _SHAPE,
    Attribute("steps", "ints", ()),
    effect=Effect.NONE,
    traits=[is_buffer_view],
)
_scheduled(
    "read", "buffer", rules.read, "The tile that a buffer holds.", effect=Effect.READS, traits=[is_shared_access]
)
_scheduled("write", "buffer value", rules.write, "Put a tile in a buffer.", traits=[is_shared_access])
_scheduled(
    "rescale",
    "buffer factor",
    rules.rescale,
    "Multiply each row of an accumulator in tensor memory by its factor. A warp whose factors are all 1 does nothing.",
    traits=[is_shared_access],
)
_scheduled(
    "copy_async",
    "source target",
    rules.copy_async,
    "Start a copy between global and shared memory. A buffer's rows may stand for all but the last of the memory's "
    "axes. A copy into a slot is awaited by the slot's readers. "
    "With `add`, a copy to global memory adds atomically. With `multicast`, the blocks of a cluster, which must all "
    "name the same memory, share the work of a copy into a slot. With `along`, only those along that grid axis do.",
    Attribute("add", "bool", False),
    Attribute("multicast", "bool", False),
    Attribute("along", "int", -1),
    traits=[is_shared_access, is_async],
)
_scheduled(
    "dot_async",
    "a b acc? a_scales? b_scales?",
    rules.dot_async,
    "Start a `dot`. `b` and any scales or metadata are buffers, `a` a buffer or a tile, and `acc` a tile or the "
    "future of an earlier dot.",
    _PRECISION,
    traits=[is_mma, is_shared_access, is_async],
)
_scheduled(
    "dot_into",
    "a b acc accumulate a_scales? b_scales?",
    rules.dot_into,
    "Start a `dot` of slots into `acc`, a slot's buffer in tensor memory, which it overwrites unless `accumulate`. The "
    "role's `commit` or `release` of any of these slots takes effect once the dot has finished.",
    _PRECISION,
    traits=[is_mma, is_shared_access],
)
_scheduled(
    "await", "pending", rules.await_, "Wait for a future and give its tile, or for a copy's token.", traits=[is_await]
)
_scheduled("retire", "future", rules.retire, "Wait until a dot has finished reading its operands.", traits=[is_await])
_scheduled(
    "ready", "value?", rules.ready, "A finished future that holds a tile, or a finished token.", effect=Effect.NONE
)
_scheduled(
    "cluster_reduce",
    "x",
    rules.cluster_reduce,
    "Combine the tiles of the cluster's blocks through DSMEM, element by element, in block order. With as many "
    "`parts` as blocks, each gets only its own part along `axis`. All must reach it equally often, in one role.",
    _COMBINER,
    Attribute("parts", "int", 1),
    Attribute("axis", "int", 0),
    effect=Effect.READS,
)
_scheduled(
    "convert",
    "x",
    rules.convert,
    "Layout conversion: the same tile in another layout.",
    effect=Effect.NONE,
    traits=[is_rearrangement],
)
_scheduled(
    "timestamp",
    "log",
    rules.timestamp,
    "Record when the role passes here, in `blocks` of the launch's blocks. `log` is a `u64` parameter with one axis, "
    "of fixed size. Sites 0 and 1 mark the role's start and end. `tiledsl profile` inserts these and reads the log.",
    Attribute("site", "int"),
    Attribute("blocks", "int", 1),
)
is_scheduled.update(OPERATIONS.keys() - _SERIAL)


def effect_of(op: Op) -> Effect:
    """The strongest effect of `op` and of all that it holds."""
    effects = {OPERATIONS[inner.name].effect for inner in op.walk()}
    return next(effect for effect in (Effect.WRITES, Effect.READS, Effect.NONE) if effect in effects)


def has_effect(op: Op) -> bool:
    return OPERATIONS[op.name].effect is Effect.WRITES


def writes_global(op: Op) -> bool:
    stores = op.name == "copy_async" and isinstance(op.operands[1].type, RefType)
    return stores or is_global_write(op)


def written_buffer(op: Op) -> Value | None:
    place = {"write": 0, "rescale": 0, "copy_async": 1, "dot_into": 2}.get(op.name)
    return op.operands[place] if place is not None and isinstance(op.operands[place].type, SharedType) else None


def product_of(dot: Op) -> Value:
    """Where a dot's sums go: its result, or its buffer in tensor memory."""
    return dot.operands[2] if dot.name == "dot_into" else dot.result


def scales_of(dot: Op) -> list[Value]:
    return [] if metadata_of(dot) else dot.operands[4 if dot.name == "dot_into" else 3 :]


def metadata_of(dot: Op) -> Value | None:
    """Of a dot whose `a` has 2:4 sparsity."""
    return dot.operands[3] if dot.name != "dot_into" and len(dot.operands) == 4 else None


def is_issuer(role: Op) -> bool:
    return any(op.name == "dot_into" for op in role.walk())


def has_schedule(kernel: KernelIR) -> bool:
    return any(map(is_scheduled, kernel.body.walk()))
