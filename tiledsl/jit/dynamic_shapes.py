"""Warm launchers for dynamic shapes: each serves torch tensors of any sizes that select the same variant.

A launcher of `launcher.py` compares whole layouts, and has all that follows from them in its argument buffer. One of
these reads the sizes and strides, guards the facts that its variant was compiled for, and computes the rest:

    m, k = a.shape; row, one = a.stride()
    if not 1 < m or one != 1 or row < k or row * 2 % 16 ...: return
    ...
    blocks = cdiv(m, 128) * cdiv(n, 256)

Its guards come from asking the general path's own questions of `SymInt`s. It is found by the classes of the call's
sizes. A shape that keeps coming back gets a launcher of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from tiledsl.integers import size_class
from tiledsl.ir.launch import MAX_MAP_STRIDE_BYTES, Step
from tiledsl.jit.arguments import Binder
from tiledsl.jit.launcher import Buffer, LauncherWriter, Prepared, WarmLauncher
from tiledsl.jit.sizes import pitch_of
from tiledsl.runtime.arrays import Arguments, Array, facts_along, find_unit_axis, reach
from tiledsl.runtime.expressions import write_expression
from tiledsl.runtime.gpu import GpuLauncher
from tiledsl.runtime.interop import is_tensor
from tiledsl.runtime.torch_state import is_intercepted
from tiledsl.symint import SymInt
from tiledsl.targets import VECTOR_BYTES

MOST_REMEMBERED = 1 << 14
_VISITS = 8
_MOST_FOR_A_CLASS = 4


class _Classes(dict[int, int]):
    def __missing__(self, size: int) -> int:
        if len(self) >= MOST_REMEMBERED:
            self.clear()
        return self.setdefault(size, size_class(size))


_class_of = _Classes().__getitem__


def classes_of(shapes: Iterable[Sequence[int] | None]) -> tuple[int, ...]:
    return tuple([_class_of(size) for shape in shapes if shape for size in shape])


class LaunchersByClass:
    """Finds launchers by `shapes_of` a call. It serves one shape `most_visits` times, after which that is frequent."""

    def __init__(self, most_visits: int) -> None:
        self._by_class: dict[tuple[int, ...], list[Callable[..., Any]]] = {}
        self._visits: dict[int, int] = {}
        self._most_visits = most_visits

    def call(self, shapes: tuple[Any, ...], *call: Any) -> Any:
        """The result of the first launcher that does not decline, or None."""
        if self._by_class and (visits := self._visits.get(like := hash(shapes), 0)) < self._most_visits:
            for launcher in self._by_class.get(classes_of(shapes), ()):
                if (result := launcher(*call)) is not None:
                    self._count(like, visits + 1)
                    return result
        return None

    def _count(self, like: int, visits: int) -> None:
        if len(self._visits) >= MOST_REMEMBERED:
            self._visits.clear()
        self._visits[like] = visits

    def is_frequent(self, shapes: tuple[Any, ...]) -> bool:
        return self._visits.get(hash(shapes), 0) >= self._most_visits

    def add(self, shapes: tuple[Any, ...], launchers: Sequence[Callable[..., Any]]) -> bool:
        """Whether any of them is new to the class."""
        if len(self._by_class) >= MOST_REMEMBERED:
            self._by_class.clear()
        others = self._by_class.get(classes := classes_of(shapes), [])
        self._by_class[classes] = [*launchers, *(each for each in others if each not in launchers)][:_MOST_FOR_A_CLASS]
        return any(each not in others for each in self._by_class[classes])


class DynamicLaunchers(LaunchersByClass):
    """Those of one kernel."""

    def __init__(self) -> None:
        super().__init__(_VISITS)
        self._by_variant: dict[Hashable, list[WarmLauncher]] = {}

    def learn(
        self,
        shapes: tuple[Any, ...],
        binder: Binder,
        call: tuple[tuple[Any, ...], dict[str, Any]],
        arguments: Arguments,
        prepared: Prepared,
    ) -> None:
        """From a call that has passed its checks. A variant's first shape gets no launcher, as most have no second."""
        self._count(hash(shapes), _VISITS)
        owners = [value.owner for value in arguments.values() if isinstance(value, Array)]
        if not all(map(is_tensor, owners)) or not (variant := variant_of(prepared, arguments)):
            return
        if (key := (variant, *[owner.requires_grad for owner in owners])) not in self._by_variant:
            self._by_variant[key] = []
            return
        if not (made := self._by_variant[key]):
            made.append(_written(binder, *call, arguments, prepared))
        self.add(shapes, made)


def _nesting(array: Array) -> tuple[int, ...] | None:
    """The axes that step through memory, innermost first. None unless each steps over the whole of the one before."""
    axes = sorted(
        (axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]),
        key=array.strides.__getitem__,
    )
    extent = 1
    for axis in axes:
        if array.strides[axis] < extent:
            return None
        extent = array.strides[axis] * array.shape[axis]
    return None if array.is_empty or extent * array.dtype.itemsize >= MAX_MAP_STRIDE_BYTES else tuple(axes)


def _traits(array: Array) -> Hashable:
    """All that selecting a variant and checking a call ask of one array, but for its sizes."""
    is_long, facts = tuple(size > 1 for size in array.shape), facts_along(array, find_unit_axis(array))
    return facts, is_long, int(pitch_of(array)), int(array.address % VECTOR_BYTES), _nesting(array)


def variant_of(prepared: Prepared, arguments: Arguments) -> Hashable:
    """Equal for calls that one launcher can serve. None if none can."""
    arrays = [value for value in arguments.values() if isinstance(value, Array)]
    if prepared.check.has_many_pairs:
        return None
    if prepared.variant and prepared.warm_launchers_left and all(_nesting(array) is not None for array in arrays):
        return prepared.variant, *map(_traits, arrays)
    return None


class DynamicWriter(LauncherWriter):
    def launch_resized(
        self,
        prepared: Prepared,
        arguments: Arguments,
        words: Mapping[str, str],
        homes: Mapping[str, Buffer],
        before: Sequence[str] = (),
        needs_all_sms: bool = False,
    ) -> bool:
        """As `launch`, for `arguments` with symbolic layouts, whose checks become guards. False if it cannot be done.

        An array in `homes` has an address that counts from that buffer's start, and overlaps nothing in another.
        """
        launcher: GpuLauncher = prepared.launch
        self.refuse(f"not {self.condition_of(prepared.is_current)}")
        declared, named = {each.name: each.type for each in launcher.interface.arguments}, dict[object, Any]()
        arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
        first = {name: getattr(declared[name], "same_as", None) or name for name in arrays}
        for name, array in arrays.items():
            _traits(array)  # Each question that it asks becomes a guard.
            for wanted, size in zip(declared[name].shape, array.shape, strict=True):
                if size is not (wanted := wanted if isinstance(wanted, int) else named.setdefault(wanted, size)):
                    self.refuse(f"{size!r} != {wanted!r}")
            if first[name] != name:
                self.refuse(" != ".join(repr((x.address, *x.shape, *x.strides)) for x in (array, arrays[first[name]])))
        for name, other, *_ in prepared.check.pairs:
            if homes.get(name) is homes.get(other) and first[name] != first[other]:
                x, y = arrays[name], arrays[other]
                after, behind = (reach(each.shape, each.strides) * each.dtype.itemsize for each in (x, y))
                self.refuse(f"-{behind!r} < {y.address!r} - {x.address!r} < {after!r}")

        def leaf(step: Step) -> str:
            name, *axis = step.inputs
            if step.name == "argument":
                return self.spell(arguments[name]) if name in arguments else words[name]
            return repr((arrays[name].shape if step.name == "size" else arrays[name].strides)[axis[0]])

        for check in launcher.interface.checks:
            self.refuse(f"not {write_expression(self, check.condition, leaf)}")
        stream = self._stream_of(launcher)
        with self.captured() as lines:
            is_written = launcher.write_resized_start(self, stream, words, leaf, before, needs_all_sms)
        self._steps.append((lines, homes.values()))
        return is_written

    def expect_classes(self, shapes: Iterable[Sequence[Any]], admitted: Collection[tuple[int, ...]]) -> None:
        """Guard that `classes_of(shapes)` is in a collection, which may grow later."""
        lookup = self.constant(_class_of)
        classes = [
            self.symbols.compute(f"{lookup}({size!r})", size_class(size.hint))
            if isinstance(size, SymInt)
            else size_class(size)
            for shape in shapes
            for size in shape
        ]
        self.refuse(f"{tuple(classes)!r} not in {self.constant(admitted)}")

    def read_tensor(self, name: str, array: Array) -> Array:
        """Guard all of a tensor but its layout and address, which are symbolic in the result."""
        (variable, tensor), k, itemsize = self.arrays[name], self.constant, array.dtype.itemsize
        self.refuse(f"type({variable}) is not {k(type(tensor))} or {variable}.dtype is not {k(tensor.dtype)}")
        self.refuse(f"{variable}.device != {k(tensor.device)} or {variable}.is_neg()")
        self.refuse(f"{variable}.requires_grad is not {tensor.requires_grad}")
        fields = [array.address], array.shape, array.strides
        (address,), shape, strides = (tuple[Any, ...](map(self.symbols.new, each)) for each in fields)
        self.words[name] = repr(address)
        self.lines += [
            f"try: {shape!r} = {variable}.shape; {strides!r} = {variable}.stride()"
            f"; {address!r} = {variable}.data_ptr(); held = len({variable}.untyped_storage())",
            "except (ValueError, RuntimeError): return",
        ]
        _traits(array := array._replace(address=address, shape=shape, strides=strides, owner=None))
        span = reach(shape, strides) * itemsize
        self.refuse(f"{address!r} == (offset := {variable}.storage_offset() * {itemsize}) or held < offset + {span!r}")
        return array


def _written(
    binder: Binder, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments, prepared: Prepared
) -> WarmLauncher:
    writer = DynamicWriter()
    writer.read_call(binder, args, kwargs, prepared)
    writer.refuse(f"{writer.constant(is_intercepted)}()")
    symbolic = {name: writer.read_tensor(name, arguments[name]) for name in writer.arrays}
    bump = writer.guard_autograd(prepared.written_tensors) if prepared.written_tensors else []
    if not writer.launch_resized(prepared, symbolic, writer.words, {}, bump):
        return lambda args, kwargs: None
    return writer.finish("args, kwargs", "True")
