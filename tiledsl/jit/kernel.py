"""The `@tile.kernel` object.

A call goes down a list of caches, and stops at the first that knows it:

1. a shortcut, which launches at once if the call is like an earlier one in all but addresses and scalars;
2. a launcher prepared for its exact shapes and strides, which gets a shortcut when it is used again;
3. the variant and plan that were selected for its facts and its class of sizes;
4. tuning's winners and the cost model, which select among variants that are traced and compiled once for all sizes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir.launch import Interface
from tiledsl.jit import dynamo
from tiledsl.jit.autotune_cache import Call, Key, KeyFunction, Winners, class_of
from tiledsl.jit.call_site import at_call_site
from tiledsl.jit.choices import choose, open_choices
from tiledsl.jit.compiled import CompiledKernel
from tiledsl.jit.launcher import Shortcut, hint, no_shortcut, write_shortcut
from tiledsl.jit.loading import host_runner, launcher_for
from tiledsl.jit.options import Options
from tiledsl.jit.sources import Source
from tiledsl.jit.specialization import Request, Specialization, Specializations
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import HOST, Arguments
from tiledsl.runtime.checks import Checker, common_device
from tiledsl.runtime.gpu import ClusterError, GpuLauncher
from tiledsl.runtime.interop import is_tensor, stream_handle
from tiledsl.runtime.torch_state import is_intercepted, mark_written, refuse_tracers
from tiledsl.targets import DEFAULT_ARCH, Target, find_target

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from tiledsl.jit.autotune import Tuning

MAX_PREPARED = 4096
"""Launchers kept by one kernel. Sizes that never repeat would otherwise fill memory with them."""


_MAX_SHORTCUTS = 8
"""For one hint, and from one launcher, which may need several: a shortcut also depends on autograd's state."""


class _Selection(NamedTuple):
    variant: Specialization
    launcher: Callable[[Arguments], Callable[[Arguments], None]]
    """Prepares for the layout of some arguments."""


@dataclass(slots=True)
class _Prepared:
    is_current: Callable[[], bool]
    check: Checker
    launch: Callable[[Arguments], None]
    written_tensors: list[str]
    shortcuts_left: int


class _Family:
    """What a kernel shares with its `with_options` copies."""

    def __init__(self) -> None:
        self.winners = Winners()
        self.kernels: weakref.WeakSet[Kernel] = weakref.WeakSet()


class Kernel:
    """A function or IR text that runs on whichever device holds its arguments."""

    def __init__(self, variants: Specializations, options: Options, family: _Family | None = None) -> None:
        self._variants, self._binder, self._options = variants, variants.source.binder, options
        self._family = family or _Family()
        self._family.kernels.add(self)
        self._label = dynamo.enrol(self)
        self._vet: Callable[[Interface, Mapping[str, Any]], None] | None = None
        """May refuse a variant, given the call's value for each parameter."""
        self.name = self.__name__ = self._binder.name
        self.__signature__ = self._binder.signature
        self._forget()

    def _forget(self) -> None:
        self._latest: Shortcut = no_shortcut
        self._shortcuts: dict[int, list[Shortcut]] = {}
        self._prepared: dict[Hashable, _Prepared] = {}
        self._selections: dict[Hashable, _Selection] = {}
        self._narrowed: dict[int, Kernel] = {}

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self.__signature__.parameters)})>"

    @property
    def _source(self) -> Source:
        return self._variants.source

    def with_options(self, /, **options: Any) -> Kernel:
        """This kernel with some options changed. The two share whatever they compile."""
        try:
            changed = Kernel(self._variants, self._options.merged(options), self._family)
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__
        changed.__dict__ = self.__dict__ | changed.__dict__
        return changed

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        shortcut = self._latest  # Python specializes this load, but not that of a method call.
        try:
            if not shortcut(args, kwargs):
                self._launch(args, kwargs)
        except ClusterError as fault:
            self._launch_narrower(fault, args, kwargs)
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__

    __call__._torchdynamo_inline = dynamo.traced_call  # type: ignore[attr-defined]

    def __getitem__(self, grid: object) -> NoReturn:
        advice = f"call `{self.name}(...)`; its grid is the loop `for ... in tile.grid(...)` inside it"
        raise at_call_site(error(Code.ARGUMENTS, "a kernel is launched without a grid in brackets", help=advice))

    __iter__ = None  # Python would otherwise iterate by way of `__getitem__`.

    def tune(self, /, *args: Any, key: Key | None = None, **kwargs: Any) -> Tuning:
        """Measure the best few choices and plans, and then launch once, with the fastest.

        It governs later calls with the same `key`: some parameters' names, or a function of some parameters. By default
        that is the arrays' sizes, rounded up to powers of two. A winner that is known already is not measured again.
        """
        try:
            tuning = self._tune(args, kwargs, None if key is None else KeyFunction(key, self._binder))
            self(*args, **kwargs)
            return tuning
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """Compile for arrays, or for descriptions such as `"bf16[M,K]"`. It needs no GPU, and launches nothing."""
        try:
            request, variant, options = self._resolve(args, kwargs)
            compilation = variant.compiled(self._target(common_device(request.arguments)), options)
            return CompiledKernel(variant, compilation, request.arguments)
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__

    def _compile_in(self, pool: Executor, /, *args: Any, **kwargs: Any) -> None:
        """Start `compile` in a pool of processes. Once it ends, calls find it done; if it fails, they compile anew."""
        try:
            request, variant, options = self._resolve(args, kwargs)
            variant.compile_in(pool, self._target(common_device(request.arguments)), options)
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__

    def trace(self, /, *args: Any, **kwargs: Any) -> str:
        """The text of the IR that `compile` would start from."""
        try:
            return self._resolve(args, kwargs)[1].text
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__

    def torch_op(
        self,
        name: str,
        *,
        outputs: Mapping[str, Callable[..., Any]] | None = None,
        backward: Callable[..., Any] | None = None,
        setup_context: Callable[..., Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        example: Sequence[Any] | None = None,
    ) -> Any:
        """This kernel as a `torch.library` custom operation, such as `"mylib::scale"`.

        It takes the kernel's arguments and writes in place, except for `outputs`: it allocates each of those with the
        function given, and returns them. `constants` are fixed, and `example` holds arguments as `compile` takes them.
        """
        from tiledsl.jit.torch_op import Operation

        binder, fixed, traced = self._binder, dict(constants or {}), None
        try:
            needed = {n for n, p in binder.signature.parameters.items() if p.default is p.empty}
            if example is not None or needed <= {*binder.declared, *fixed}:
                values = binder.bind(tuple(example or ()), fixed, binder.declared)
                traced = self._variants.get(Request(self._source, values)).interface, values
            operation = Operation(self._source, traced, outputs or {}, fixed)
            return operation.register(name, self._vetted(operation.check_writes), backward, setup_context)
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__

    def _vetted(self, vet: Callable[[Interface, Mapping[str, Any]], None]) -> Kernel:
        copy = self.with_options()
        copy._vet = vet
        return copy

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Request, Specialization, Options]:
        values = self._binder.bind(args, kwargs, self._binder.declared)
        request = Request(self._source, values)
        variant, options = self._select(values, request)
        if not request.described:
            Checker(variant.interface, request.arguments)(request.arguments)
        return request, variant, options

    def _select(self, values: dict[str, Any], request: Request) -> tuple[Specialization, Options]:
        """What tuning found fastest, or else what the cost model expects to be."""
        if not request.described and (device := common_device(request.arguments)) != HOST:
            call = Call(self._variants, values, request.arguments, driver.gpu(device), self._options)
            if winner := self._family.winners.find(call):
                return winner.variant, self._options.merged(winner.changes)
        variant, changes = self._predict(values, request)
        return variant, self._options.merged(changes) if changes else self._options

    def _predict(self, values: dict[str, Any], request: Request) -> tuple[Specialization, dict[str, int]]:
        changes: dict[str, int] = {}
        if open_choices(values):
            target = self._target(common_device(request.arguments))
            request, changes = choose(self._variants, values, request, target, self._options)
        return self._variants.get(request), changes

    def _target(self, device: int) -> Target:
        if self._options.arch is None and device != HOST:
            return driver.gpu(device).target()
        return find_target(self._options.arch or DEFAULT_ARCH)

    def _launch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for shortcut in self._shortcuts.get(hint(args, kwargs), ()) if self._shortcuts else ():
            if shortcut is not self._latest and shortcut(args, kwargs):
                self._latest = shortcut
                return
        if is_watched := is_intercepted():
            refuse_tracers(self.name, (args, *kwargs.values()))
        (key, layouts), arguments = self._binder.read(args, kwargs)
        if keys := self._family.winners.keys:
            values = self._binder.bind(args, kwargs)
            key = key, *[each(values) for each in keys]
        prepared = self._prepared.get((key, layouts))
        if prepared is None or not prepared.is_current():
            if len(self._prepared) >= MAX_PREPARED:
                self._forget()
            prepared = self._prepared[key, layouts] = self._prepare(args, kwargs, key, arguments)
        else:
            prepared.check(arguments)
            if prepared.shortcuts_left and not is_watched:
                self._add_shortcut(args, kwargs, arguments, prepared)
        if prepared.written_tensors:
            mark_written(arguments, prepared.written_tensors)
        prepared.launch(arguments)

    def _launch_narrower(self, fault: ClusterError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Clusters that the compiler or tuning chose give way to smaller ones. Those that the user asked for do not."""
        asked, blocks = self._options.constraints, fault.largest
        if not (asked.plan or asked.split or (asked.cluster or 1) > 1):
            if blocks not in self._narrowed:
                self._narrowed[blocks] = self.with_options(split=blocks, cluster=1)
                self._narrowed[blocks]._vet = self._vet
            try:
                return self._narrowed[blocks](*args, **kwargs)
            except Error as other:
                raise at_call_site(Error([*fault.diagnostics, *other.diagnostics])) from None
        raise at_call_site(fault) from None

    def _add_shortcut(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments, prepared: _Prepared
    ) -> None:
        assert isinstance(prepared.launch, GpuLauncher)
        prepared.shortcuts_left -= 1
        parts = prepared.is_current, prepared.check, prepared.launch, prepared.written_tensors
        self._latest = write_shortcut(self._binder, (args, kwargs), arguments, *parts)
        like = hint(args, kwargs)
        self._shortcuts[like] = [self._latest, *self._shortcuts.get(like, ())][:_MAX_SHORTCUTS]

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable, arguments: Arguments) -> _Prepared:
        """A launcher for arguments that have been checked."""
        check, key = None, (key, class_of(arguments))
        if (selection := self._selections.get(key)) and selection.variant.is_current():
            try:
                check = selection.variant.checker(arguments, has_facts=True)
            except Error:
                check = None  # Another variant may take the sizes that this one refuses.
        if selection and check:
            check(arguments)
        else:
            values, device = self._binder.bind(args, kwargs), common_device(arguments)
            request = Request(self._source, values, arguments)
            if device == HOST and self._options.backend == "interpreter":
                variant, options = self._variants.get(request), self._options
            else:
                variant, options = self._select(values, request)
            if self._vet:
                self._vet(variant.interface, values)
            # A call that is going to be refused should not wait for the compiler first.
            check = variant.checker(arguments)
            check(arguments)
            selection = self._selections[key] = _Selection(variant, self._load(variant, options, arguments))
        variant, launch = selection.variant, selection.launcher(arguments)
        written = [a.name for a in variant.interface.arguments if a.written and is_tensor(arguments[a.name].owner)]
        # A shortcut does not ask tuning's keys, so it cannot follow one that reads a scalar.
        is_plain = (
            isinstance(launch, GpuLauncher) and not launch.foreign and not self._family.winners.reads_scalars(arguments)
        )
        return _Prepared(variant.is_current, check, launch, written, _MAX_SHORTCUTS * is_plain)

    def _load(
        self, variant: Specialization, options: Options, arguments: Arguments
    ) -> Callable[[Arguments], Callable[[Arguments], None]]:
        if (device := common_device(arguments)) == HOST:
            run = host_runner(variant, options)
            return lambda _: run
        return launcher_for(variant, options, driver.gpu(device))(arguments, stream_handle(options.stream)).resized

    def _tune(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: KeyFunction | None) -> Tuning:
        from tiledsl.jit import autotune

        values, arguments = self._binder.bind(args, kwargs), self._binder.read(args, kwargs)[1]
        request, winners = Request(self._source, values, arguments), self._family.winners
        if (device := common_device(arguments)) == HOST:
            return autotune.Tuning({}, {})
        call = Call(self._variants, values, arguments, driver.gpu(device), self._options)
        if winner := winners.find(call, [key]):
            found = autotune.Tuning(*autotune.settings_of(winner))
        else:
            winner, found = autotune.measure(call, *self._predict(values, request))
            winners.keep(call, key, winner)
        if (key and winners.add_key(key)) or found.trials:
            for kernel in list(self._family.kernels):
                kernel._forget()
        return found
