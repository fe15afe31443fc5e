"""Writing a warm launcher for a function that only allocates with `empty`, takes views, and calls `launch`.

The function first runs for real, and its launches are logged. It then runs on `SymbolicTensor`s, which shows where each
array of each launch comes from. The two runs must agree. For a matmul the launcher reads, simplified:

    def warm_launcher(args):
        a, b, = args
        if not same_layouts(a, b): return
        pa = a.data_ptr(); pb = b.data_ptr()
        if (pa | pb) & 15 or not is_current(): return
        c = allocate((64, 32), (32, 1), bfloat16); pc = c.data_ptr()
        start(stream(0), (pa, pb, pc))
        return c, ()

Some of the arguments' sizes, strides and integers may be symbolic, and the function's decisions about them then become
guards. A function that does anything else, such as writing to an argument or asking torch for a copy, gets no launcher.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tiledsl.frontend import element_name
from tiledsl.integrations import launching
from tiledsl.integrations.arrays import find_dtype
from tiledsl.integrations.symbolic_tensors import Context, SymbolicTensor, UntraceableError
from tiledsl.jit.arguments import constant_key
from tiledsl.jit.dynamic_shapes import DynamicWriter, variant_of
from tiledsl.jit.kernel import Kernel
from tiledsl.jit.launcher import Buffer, Prepared
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import Arguments, Array
from tiledsl.runtime.generated_python import tuple_of
from tiledsl.runtime.gpu import GpuLauncher
from tiledsl.runtime.interop import is_tensor, read_array
from tiledsl.symint import SymInt, hint_of
from tiledsl.targets import VECTOR_BYTES

Function = Callable[..., tuple[Any, ...]]
WarmLauncher = Callable[[tuple[Any, ...]], tuple[Any, ...] | None]
"""From a call's arguments to its result, or to None if it declines."""


class Launch(NamedTuple):
    kernel: Kernel
    prepared: Prepared
    arguments: Arguments
    """They keep no memory alive."""
    others: dict[str, Any]
    """The value of each parameter, or of each element of a tuple, that is no array."""


class Run(NamedTuple):
    args: tuple[Any, ...]
    result: tuple[Any, ...]
    launches: list[Launch]


def _leaves(kernel: Kernel, args: tuple[Any, ...], constants: dict[str, Any]) -> dict[str, Any]:
    def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, tuple):
            for number, item in enumerate(value):
                yield from flattened(element_name(name, number), item)
        else:
            yield name, value

    values = kernel._binder.values(args, constants)
    return dict(leaf for name, at, _ in kernel._binder.slots(args, constants) for leaf in flattened(name, values[at]))


def logged(function: Function, args: tuple[Any, ...]) -> Run:
    launches = []

    def log(kernel: Kernel, /, *given: Any, **constants: Any) -> None:
        kernel(*given, **constants)
        prepared, arguments, _ = kernel._prepared_call(given, constants)
        arrays = {name: value.disowned() for name, value in arguments.items() if isinstance(value, Array)}
        others = {name: value for name, value in _leaves(kernel, given, constants).items() if name not in arrays}
        launches.append(Launch(kernel, prepared, {**arguments, **arrays}, others))

    with launching.diverted_to(log):
        return Run(args, function(*args), launches)


def _need(condition: object) -> None:
    if not condition:
        raise UntraceableError


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, Array):
        return any(map(_is_symbolic, (value.address, *value.shape, *value.strides)))
    return isinstance(value, SymInt)


class _Tracer:
    def __init__(self, run: Run, pattern: Sequence[int | None]) -> None:
        self._writer = writer = DynamicWriter()
        self._run, self._launches, self._pattern = run, iter(run.launches), iter(pattern)
        self._roots: dict[int, Any] = {}
        """By hint, since equal numbers are taken to stay equal."""
        self._tensors: dict[int, SymbolicTensor] = {}
        self._addresses: dict[Buffer, int] = {}
        """In the real run."""
        self._returned: dict[SymbolicTensor, str] = {}
        self._shapes: list[tuple[int, ...]] = []
        self._context: Context | None = None
        self.args = self._read("args", run.args, "args")
        writer.read_arrays({x.buffer.tensor: (x.shape, x.strides) for x in self._tensors.values()})
        _need(writer.bound == set(map(repr, self._roots.values())))
        for name, (_, tensor) in writer.arrays.items():
            symbolic = self._tensors[id(tensor)]
            symbolic.buffer.address, self._addresses[symbolic.buffer] = writer.words[name], tensor.data_ptr()
            self._returned[symbolic] = symbolic.buffer.tensor
        writer.expect_alignments({buffer.address: address for buffer, address in self._addresses.items()})

    def _number(self, value: int) -> Any:
        if next(self._pattern) is not None:
            return value
        return self._roots.setdefault(value, self._writer.symbols.new(value))

    def _read(self, variable: str, value: Any, name: str) -> Any:
        """Guard an argument, and give what stands for it. It takes the numbers in the order of `signature_of`."""
        writer = self._writer
        if isinstance(value, tuple):
            writer.refuse(f"type({variable}) is not {writer.constant(type(value))}")
            items = enumerate(zip(writer.unpack(variable, len(value)), value, strict=True))
            return getattr(value, "_make", tuple)([self._read(*item, element_name(name, n)) for n, item in items])
        if is_tensor(value):
            writer.arrays[name] = variable, value
            self._context = self._context or Context(value, writer.allocate)
            _need(value.device == self._context.beside.device)
            layout = (tuple(map(self._number, numbers)) for numbers in (value.shape, value.stride()))
            rest = 0, value.data_ptr() % VECTOR_BYTES, value.requires_grad
            made = SymbolicTensor(self._context, Buffer(variable, ""), value.dtype, next(layout), next(layout), *rest)
            return self._tensors.setdefault(id(value), made)
        if type(value) is int and isinstance(symbol := self._number(value), SymInt):
            writer.refuse(f"type({variable}) is not int")
            writer.bind(symbol, variable)
            return symbol
        writer.expect_constant(variable, value, name)
        return value

    def _matched(self, tensor: Any, real: Array | None) -> Array:
        """The real array with the tensor's layout, and an address that is only aligned as the tensor's is."""
        _need(isinstance(tensor, SymbolicTensor) and real and 0 not in tensor.shape)
        assert real
        start = real.address - hint_of(tensor.offset) * real.dtype.itemsize
        _need(start % VECTOR_BYTES == tensor.misalignment and self._addresses.setdefault(tensor.buffer, start) == start)
        shape, strides = (tuple(map(hint_of, numbers)) for numbers in (tensor.shape, tensor.strides))
        _need(find_dtype(tensor.dtype) == real.dtype and real.is_identical(real._replace(shape=shape, strides=strides)))
        return real._replace(address=tensor.low_address, shape=tensor.shape, strides=tensor.strides)

    def launch(self, kernel: Kernel, /, *args: Any, **constants: Any) -> None:
        writer, real, values = self._writer, next(self._launches), _leaves(kernel, args, constants)
        prepared, launcher, k = real.prepared, real.prepared.launch, self._writer.constant
        _need(kernel is real.kernel and isinstance(launcher, GpuLauncher) and not launching.is_changed())
        writer.refuse(f"{k(kernel)}._epoch is not {k(kernel._epoch)}")
        arguments, words = self._scalars(real, values)
        tensors = {name: values[name] for name, value in real.arguments.items() if isinstance(value, Array)}
        _need(values.keys() == {*tensors, *real.others})
        first_at: dict[int, str] = {}
        for name, tensor in tensors.items():
            arguments[name] = self._matched(tensor, real.arguments[name])
            offset = tensor.offset * tensor.dtype.itemsize
            words[name] = tensor.buffer.address + ("" if type(offset) is int and not offset else f" + {offset!r}")
            # A specialization may rely on two arguments being one array.
            first = first_at.setdefault(real.arguments[name].address, name)
            if tensors[first].buffer is not tensor.buffer:
                writer.refuse(f"{words[name]} != {words[first]}")
        # As long as only new allocations are written, they overlap no argument, and declining halfway does no harm.
        _need(all(tensors[name].buffer.layout for name in prepared.written_tensors))
        homes, is_first = {name: tensor.buffer for name, tensor in tensors.items()}, not self._shapes
        self._shapes += [tensor.shape for tensor in tensors.values()]
        # The function may have chosen by the number of SMs, so the first launch makes sure that they are the same.
        device = driver.gpu(arguments[next(iter(tensors))].device).device_for(launcher.stream_for(real.arguments))
        if any(map(_is_symbolic, arguments.values())):
            _need(not device._green and variant_of(prepared, real.arguments))
            _need(writer.launch_resized(prepared, arguments, words, homes, needs_all_sms=is_first))
        else:
            if device._green:
                launcher.check_clusters(device)
            writer.launch(prepared, words, homes.values(), device if is_first else None)

    def _scalars(self, real: Launch, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The number and the word for each scalar. Only one that is passed on as an integer stays symbolic."""
        launcher, numbers, words = real.prepared.launch, {}, {}
        declared = {each.name: each.type.dtype for each in launcher.interface.arguments}
        for name, wanted in real.others.items():
            value = values[name]
            if isinstance(value, SymInt) and name in real.arguments and declared[name].is_integer:
                _need(type(wanted) is int and value.hint == wanted)
                _need(declared[name].limits[0] <= value <= declared[name].limits[1])
                numbers[name], words[name] = value, repr(value)
                continue
            _need(constant_key(int(value) if isinstance(value, SymInt) else value, name) == constant_key(wanted, name))
            if name in real.arguments:
                numbers[name] = real.arguments[name]
                words[name] = self._writer.constant(launcher.wiring.value_of(name, real.arguments))
        return numbers, words

    def _expression(self, value: Any, real: Any) -> str:
        """Python that rebuilds a part of the result."""
        k = self._writer.constant
        if isinstance(real, tuple):
            items = tuple_of(self._expression(*pair) for pair in zip(value, real, strict=True))
            return items if type(real) is tuple else f"{k(getattr(real, '_make', type(real)))}({items})"
        if isinstance(value, SymInt):
            _need(type(real) is int and value.hint == real)
            return repr(value)
        if not is_tensor(real):
            _need(constant_key(value, "") == constant_key(real, ""))  # It refuses whatever could hide an array.
            return k(real)
        if value not in self._returned:
            self._matched(value, read_array(real, ""))
            self._returned[value] = self._view(value)
        return self._returned[value]

    def _view(self, x: SymbolicTensor) -> str:
        base, layout = x.buffer.tensor, x.buffer.layout
        if layout and base not in self._returned.values() and x.is_dense(math.prod(layout[0])):
            x.buffer.layout = x.shape, x.strides, x.dtype  # Allocating it in this layout saves taking the view.
            return base
        return f"{base}.as_strided({x.shape!r}, {x.strides!r}, {base}.storage_offset() + {x.offset!r})"

    def finish(self, result: Any, admitted: Collection[tuple[int, ...]]) -> WarmLauncher:
        returned = self._expression(result, self._run.result)
        _need(self._shapes and next(self._launches, None) is None)
        if self._roots:
            _need(self._writer.symbols.specialized.isdisjoint(self._writer.bound))  # It would serve no other size.
            self._writer.expect_classes(self._shapes, admitted)
        return self._writer.finish("args", returned, [tensor.buffer for tensor in self._returned])


def write_warm_launcher(
    function: Function, run: Run, pattern: Sequence[int | None], admitted: Collection[tuple[int, ...]] = ()
) -> WarmLauncher | None:
    """`pattern` has the numbers of the run's signature, or None for each that is symbolic.

    With any of those, the launcher serves only calls whose launches have classes of sizes that are `admitted`.
    """
    try:
        tracer = _Tracer(run, pattern)
        with launching.diverted_to(tracer.launch):
            return tracer.finish(function(*tracer.args), admitted)
    except Exception:  # The real run succeeded, so the function did something that only a real tensor allows.
        return None
