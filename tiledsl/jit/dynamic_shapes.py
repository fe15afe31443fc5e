"""Warm launchers for dynamic shapes: each serves torch tensors of any sizes that select the same variant.

A launcher of `launcher.py` compares whole layouts, and has all that follows from them in its argument buffer. One of
these reads the sizes and strides, guards the facts that its variant was compiled for, and computes the rest:

    m, k = a.shape; row, one = a.stride()
    if m < 2 or k < 2 or one != 1 or row < one * k or gcd(128, row * 2) != 128 ...: return
    ...
    blocks = cdiv(m, 128) * cdiv(n, 256)

It is found by the classes of the call's sizes. A shape that keeps coming back gets a launcher of its own.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from tiledsl.integers import size_class
from tiledsl.ir.launch import Step
from tiledsl.jit.arguments import Binder
from tiledsl.jit.launcher import LauncherWriter, Prepared, WarmLauncher
from tiledsl.jit.sizes import LINE_BYTES, pitch_of
from tiledsl.runtime.arrays import MAX_MAP_SIZE, MAX_MAP_STRIDE_BYTES, Arguments, Array
from tiledsl.runtime.formulas import write_formula
from tiledsl.runtime.generated_python import tuple_of
from tiledsl.runtime.gpu import GpuLauncher
from tiledsl.runtime.interop import is_tensor
from tiledsl.runtime.torch_state import is_intercepted
from tiledsl.targets import VECTOR_BYTES

_VISITS = 8
"""After this many calls a shape goes down the general path, and so gets its own launcher."""
_MOST_REMEMBERED = 1 << 14
_MOST_FOR_A_CLASS = 4


class _Classes(dict[int, int]):
    def __missing__(self, size: int) -> int:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        return self.setdefault(size, size_class(size))


_class_of = _Classes().__getitem__


class DynamicLaunchers:
    """Those of one kernel."""

    def __init__(self) -> None:
        self._by_class: dict[tuple[int, ...], list[WarmLauncher]] = {}
        self._by_variant: dict[Hashable, list[WarmLauncher]] = {}
        self._visits: dict[int, int] = {}

    def launch(self, shapes: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """`shapes` are those of `shapes_of`."""
        if not self._by_class or (visits := self._visits.get(like := hash(shapes), 0)) >= _VISITS:
            return False
        for launcher in self._by_class.get(_classes(shapes), ()):
            if launcher(args, kwargs):
                if len(self._visits) >= _MOST_REMEMBERED:
                    self._visits.clear()
                self._visits[like] = visits + 1
                return True
        return False

    def learn(
        self,
        variant: Hashable,
        shapes: tuple[Any, ...],
        binder: Binder,
        call: tuple[tuple[Any, ...], dict[str, Any]],
        arguments: Arguments,
        prepared: Prepared,
    ) -> None:
        """From a call that has passed its checks. A variant's first shape gets no launcher, as most have no second."""
        if len(self._visits) >= _MOST_REMEMBERED:
            self._visits.clear()
        self._visits[hash(shapes)] = _VISITS
        arrays = [value for value in arguments.values() if isinstance(value, Array)]
        if not all(is_tensor(array.owner) and _nesting(array) is not None for array in arrays):
            return
        key = variant, *[(pitch_of(a), _nesting(a), a.address % VECTOR_BYTES, a.owner.requires_grad) for a in arrays]
        if key not in self._by_variant:
            self._by_variant[key] = []
            return
        if not (made := self._by_variant[key]):
            made.append(_written(binder, *call, arguments, prepared))
        others = self._by_class.get(classes := _classes(shapes), [])
        self._by_class[classes] = [*made, *(each for each in others if each not in made)][:_MOST_FOR_A_CLASS]


def _classes(shapes: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple([_class_of(size) for shape in shapes if shape for size in shape])


def _nesting(array: Array) -> tuple[int, ...] | None:
    """The axes that step through memory, innermost first. None unless each steps over the whole of the one before."""
    axes = sorted(
        (axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]),
        key=array.strides.__getitem__,
    )
    reach = 1
    for axis in axes:
        if array.strides[axis] < reach:
            return None
        reach = array.strides[axis] * array.shape[axis]
    return None if array.is_empty or reach * array.dtype.itemsize >= MAX_MAP_STRIDE_BYTES else tuple(axes)


class _Writer(LauncherWriter):
    def __init__(self) -> None:
        super().__init__()
        self.shapes: dict[str, list[str]] = {}
        self.strides: dict[str, list[str]] = {}
        self.spans: dict[str, str] = {}
        """For each array, its bytes from the first to the last."""

    def leaf(self, step: Step) -> str:
        name, *axis = step.inputs
        return (
            self.words[name]
            if step.name == "argument"
            else (self.shapes if step.name == "size" else self.strides)[name][axis[0]]
        )

    def read_tensor(self, name: str, array: Array) -> None:
        """Guard all that `facts_of` and `class_of` ask of it, but for its sizes."""
        (variable, tensor), k, itemsize = self.arrays[name], self.constant, array.dtype.itemsize
        self.refuse(f"type({variable}) is not {k(type(tensor))} or {variable}.dtype is not {k(tensor.dtype)}")
        self.refuse(f"{variable}.device != {k(tensor.device)} or {variable}.is_neg()")
        self.refuse(f"{variable}.requires_grad is not {tensor.requires_grad}")
        shape = self.shapes[name] = [self.local() for _ in array.shape]
        strides = self.strides[name] = [self.local() for _ in array.shape]
        address = self.words[name] = self.local()
        self.lines += [
            f"try: {tuple_of(shape)} = {variable}.shape; {tuple_of(strides)} = {variable}.stride()"
            f"; {address} = {variable}.data_ptr(); held = len({variable}.untyped_storage())",
            "except (ValueError, RuntimeError): return",
        ]
        nesting, reach = _nesting(array) or (), "1"
        tests = [
            f"{shape[axis]} != 1" if size == 1 else f"not 1 < {shape[axis]} < {MAX_MAP_SIZE}"
            for axis, size in enumerate(array.shape)
        ]
        tests += [strides[axis] for axis, size in enumerate(array.shape) if size > 1 and axis not in nesting]
        for axis in nesting:
            tests.append(
                f"{strides[axis]} != 1"
                if array.strides[axis] == 1
                else f"{strides[axis]} < {2 if reach == '1' else reach}"
            )
            reach = f"{strides[axis]} * {shape[axis]}"
            if array.strides[axis] == 1 and itemsize < VECTOR_BYTES:
                is_whole = array.shape[axis] * itemsize % VECTOR_BYTES == 0
                tests.append(f"{shape[axis]} & {VECTOR_BYTES // itemsize - 1} {'!=' if is_whole else '=='} 0")
        if rows := [strides[axis] for axis in nesting if array.strides[axis] != 1]:
            tests.append(f"{k(math.gcd)}({LINE_BYTES // itemsize}, {', '.join(rows)}) != {pitch_of(array) // itemsize}")
        self.refuse(" or ".join([*tests, f"{reach} >= {MAX_MAP_STRIDE_BYTES // itemsize}"]))
        last = " + ".join(f"({shape[axis]} - 1) * {strides[axis]}" for axis in nesting) or "0"
        span = self.spans[name] = self.assign(f"({last} + 1) * {itemsize}")
        self.refuse(f"{address} == (offset := {variable}.storage_offset() * {itemsize}) or held < offset + {span}")


def _written(
    binder: Binder, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments, prepared: Prepared
) -> WarmLauncher:
    writer, launcher = _Writer(), prepared.launch
    assert isinstance(launcher, GpuLauncher) and launcher.own_stream
    writer.read_call(binder, args, kwargs, prepared)
    writer.refuse(f"{writer.constant(is_intercepted)}() or not {writer.condition_of(prepared.is_current)}")
    for name in writer.arrays:
        writer.read_tensor(name, arguments[name])
    words, spans, declared = writer.words, writer.spans, {each.name: each.type for each in launcher.interface.arguments}
    writer.expect_alignments({words[name]: arguments[name].address for name in writer.arrays})
    named: dict[object, str] = {}
    for name in writer.arrays:
        for size, variable in zip(declared[name].shape, writer.shapes[name], strict=True):
            if isinstance(size, int) or named.setdefault(size, variable) != variable:
                writer.refuse(f"{variable} != {named.get(size, size)}")
        if same := getattr(declared[name], "same_as", None):
            mine, theirs = (tuple_of([words[x], *writer.shapes[x], *writer.strides[x]]) for x in (name, same))
            writer.refuse(f"{mine} != {theirs}")
    for name, other, *_ in prepared.check.pairs:
        if not arguments[name].is_identical(arguments[other]):
            writer.refuse(f"-{spans[other]} < {words[other]} - {words[name]} < {spans[name]}")
    for check in launcher.interface.checks:
        writer.refuse(f"not {write_formula(writer, check.condition, writer.leaf)}")
    ordinal = next(arguments[name].device for name in writer.arrays)
    stream = writer.assign(f"{writer.constant(launcher.own_stream)}({ordinal})")
    bump = writer.guard_autograd(prepared.written_tensors) if prepared.written_tensors else []
    is_written = launcher.write_resized_start(writer, stream, words, writer.leaf, bump)
    return writer.finish("args, kwargs", str(is_written))
