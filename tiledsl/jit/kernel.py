"""The `@tile.kernel` object.

A call goes down a list of caches, and stops at the first that knows it:

1. a warm launcher (the fast path), if the call is like an earlier one in all but addresses and scalars,
   or one for dynamic shapes, if its sizes are new but their class is not;
2. a launcher prepared for its exact shapes and strides, which gets a warm launcher when it is used again;
3. the specialization and plan that were selected for its arrays' facts (such as alignment) and its class of sizes;
4. the autotune cache and the cost model, which select among variants that are each compiled once for all sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, Error, error
from tiledsl.frontend import Auto
from tiledsl.frontend.context import ACTIVE
from tiledsl.frontend.inlining import is_traced_call
from tiledsl.ir.launch import Interface
from tiledsl.ir.phases import is_phased
from tiledsl.ir.table import is_serial_loop
from tiledsl.ir.text import print_kernel
from tiledsl.jit import dynamo, pickling
from tiledsl.jit.autotune_cache import AutotuneCache, Call, Key, KeyFunction, class_of
from tiledsl.jit.call_site import at_call_site, errors_at_call_site
from tiledsl.jit.calls import call_from_kernel
from tiledsl.jit.choices import Candidate, Choices
from tiledsl.jit.compiled import CompiledKernel
from tiledsl.jit.dynamic_shapes import DynamicLaunchers
from tiledsl.jit.launcher import Prepared, WarmLauncher, decline, shapes_of, write_warm_launcher
from tiledsl.jit.loading import host_runner, launcher_for
from tiledsl.jit.options import Options
from tiledsl.jit.selection import Selector
from tiledsl.jit.specialization import Request, Specialization, Specializations
from tiledsl.jit.stored import driver_of
from tiledsl.jit.torch_op.definition import derived_backward
from tiledsl.jit.torch_op.operation import Operation
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import HOST, Arguments
from tiledsl.runtime.checks import Checker, common_device
from tiledsl.runtime.gpu import ClusterError, GpuLauncher
from tiledsl.runtime.interop import has_jax_refs, is_tensor, stream_handle
from tiledsl.runtime.occupancy import cluster_sms
from tiledsl.runtime.torch_state import is_intercepted, is_traced, mark_written, release_frames
from tiledsl.targets import DEFAULT_ARCH, Target, find_target

if TYPE_CHECKING:
    from tiledsl.jit.autotune import Tuning

MAX_PREPARED = 4096
"""Launchers kept by one kernel. Sizes that never repeat would otherwise fill memory with them."""


_MAX_WARM_LAUNCHERS = 8
"""For one set of shapes, and for one `Prepared`, which may need several since guards also cover autograd's state."""


class _Selection(NamedTuple):
    specialization: Specialization
    constraints: Constraints
    launcher: Callable[[Arguments], Callable[[Arguments], None]]
    """From a call's arguments to a launcher for their shapes and strides."""


class Kernel:
    """A function or IR text that runs on whichever device holds its arguments."""

    def __init__(self, specializations: Specializations, options: Options, tuned: AutotuneCache | None = None) -> None:
        self._specializations, self._options = specializations, options
        self._source, self._binder = specializations.source, specializations.source.binder
        self._autotune_cache = tuned or AutotuneCache()
        self._autotune_cache.kernels.add(self)
        self._label = dynamo.enrol(self)
        self._vet: Callable[[Interface, Mapping[str, Any]], None] | None = None
        """May refuse a specialization, given the call's value for each parameter."""
        self.name = self.__name__ = self._binder.name
        self.__signature__ = self._binder.signature
        self._forget()

    def _forget(self) -> None:
        """Calls may select something else from now on."""
        self._epoch = object()
        self._evict()

    def _evict(self) -> None:
        self._latest: WarmLauncher = decline
        self._warm_launchers: dict[Hashable, list[WarmLauncher]] = {}
        self._dynamic = DynamicLaunchers()
        self._prepared: dict[Hashable, Prepared] = {}
        self._selections: dict[Hashable, _Selection] = {}
        self._narrowed: dict[int, Kernel] = {}

    @property
    def _identity(self) -> Hashable:
        return self._specializations, self._options

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self.__signature__.parameters)})>"

    @errors_at_call_site
    def with_options(self, /, **options: Any) -> Kernel:
        """This kernel with some options changed. The two share whatever they compile."""
        changed = Kernel(self._specializations, self._options.merged(options), self._autotune_cache)
        changed.__dict__ = self.__dict__ | changed.__dict__
        return changed

    with_options._torchdynamo_inline = dynamo.traced_with_options  # type: ignore[attr-defined]

    def __copy__(self) -> Kernel:
        """As for a function, a copy is the kernel itself."""
        return self

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.reduce(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        warm_launcher = self._latest  # Python specializes this load, but not that of a method call.
        try:
            if not warm_launcher(args, kwargs):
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

    @errors_at_call_site
    def tune(self, /, *args: Any, key: Key | None = None, **kwargs: Any) -> Tuning:
        """Measure the best few choices and plans, and then launch once, with the fastest.

        It governs later calls with the same `key`: some parameters' names, or a function of some parameters. By default
        that is the arrays' sizes, rounded up to powers of two. A key in the autotune cache is not measured again.
        """
        tuning = self._tune(args, kwargs, None if key is None else KeyFunction(key, self._binder))
        self(*args, **kwargs)
        return tuning

    @errors_at_call_site
    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """Compile for arrays, or for descriptions such as `"bf16[M,K]"`. It needs no GPU, and launches nothing."""
        request, (specialization, picks, _), options = self._resolve(args, kwargs)
        compilation = specialization.compiled(self._target(request), options)
        values = self._binder.bind(args, kwargs, self._binder.declared)
        sizes = {name: size for name, size in picks.items() if isinstance(values[name], Auto)}
        return CompiledKernel(specialization, compilation, request.arguments, sizes)

    def _dump_passes(self, write: Callable[[str], object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from tiledsl.compiler import dump_passes

        request, best, options = self._resolve(args, kwargs)
        kernel = best.specialization.kernel
        dump_passes(kernel, self._target(request), options.constraints, write, driver_of(kernel))

    @errors_at_call_site
    def trace(self, /, *args: Any, **kwargs: Any) -> str:
        """The text of the IR that `compile` would start from."""
        return print_kernel(self._resolve(args, kwargs)[1].specialization.kernel)

    @errors_at_call_site
    def torch_op(
        self,
        name: str,
        *,
        outputs: Mapping[str, Callable[..., Any]] | None = None,
        backward: Callable[..., Any] | None = None,
        setup_context: Callable[..., Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        example: Sequence[Any] | None = None,
        definition: Callable[..., Any] | None = None,
    ) -> Any:
        """This kernel as a `torch.library` custom operation, such as `"mylib::scale"`.

        It takes the kernel's arguments and writes in place, except for `outputs`: it allocates each of those with the
        function given, and returns them. `constants` are fixed, and `example` holds arguments as `compile` takes them.
        A `definition` is a formula for the outputs, from which the backward pass follows.
        """
        binder, fixed, traced = self._binder, dict(constants or {}), None
        if example is not None or binder.parameters.keys() <= {*binder.defaults, *binder.declared, *fixed}:
            values = binder.bind(tuple(example or ()), fixed, binder.declared)
            traced = self._specializations.get(Request(self._source, values)).interface, values
        operation = Operation(self._source, traced, outputs or {}, fixed)
        if definition is not None:
            if backward or setup_context:
                raise error(Code.ARGUMENTS, "give either a `definition` or a `backward`")
            backward, setup_context = derived_backward(operation, definition)
        registered = operation.register(name, self._vetted(operation.check_writes), backward, setup_context)
        return pickling.by_name(registered, name, self)

    @errors_at_call_site
    def jax_op(
        self, *, outputs: Mapping[str, Callable[..., Any]] | None = None, definition: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """This kernel as a pure function of JAX arrays, which also runs inside `jax.jit`.

        It takes the kernel's arguments except for `outputs`, each of which has the shape and dtype of what its function
        gives. It returns those, and then the new value of each other argument that the kernel writes.
        A `definition` is a formula for all of those, from which the gradients follow.
        """
        from tiledsl.jit.jax_op import jax_op

        return jax_op(self, outputs, definition)

    def _vetted(self, vet: Callable[[Interface, Mapping[str, Any]], None]) -> Kernel:
        copy = self.with_options()
        copy._vet = vet
        return copy

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Request, Candidate, Options]:
        values = self._binder.bind(args, kwargs, self._binder.declared)
        request = Request(self._source, values)
        best, options = self._select(values, request)
        if not request.described:
            Checker(best.specialization.interface, request.arguments)(request.arguments)
        return request, best, options

    def _select(self, values: dict[str, Any], request: Request) -> tuple[Candidate, Options]:
        """What autotuning found fastest, or else what the cost model expects to be."""
        selector, best = self._selector(values, request), None
        if not request.described and (device := common_device(request.arguments)) != HOST:
            best = self._autotune_cache.find(Call(selector.choices, driver.gpu(device), self._options))
        best = best or self._predict(selector, request)
        return best, self._options.merged(best.changes) if best.changes else self._options

    def _selector(self, values: dict[str, Any], request: Request) -> Selector:
        target, device = self._target(request), common_device(request.arguments)
        sms = target.cluster_sms() if device == HOST else cluster_sms(driver.gpu(device).device, target)
        choices = Choices(self._specializations, values, request.arguments)
        return Selector(choices, request.described, target, self._options, sms)

    def _predict(self, selector: Selector, request: Request) -> Candidate:
        if not selector.choices.options:
            plain = Candidate(self._specializations.get(request), {}, {})
            ops = plain.specialization.kernel.body.walk()
            may_vary = is_phased(plain.specialization.kernel) or any(x.name == "dot" or is_serial_loop(x) for x in ops)
            if request.described or not may_vary:
                return plain
        return selector.best() or Candidate(self._specializations.get(request), {}, {})

    def _target(self, request: Request) -> Target:
        device = common_device(request.arguments)
        if self._options.arch is None and device != HOST:
            return driver.gpu(device).target()
        return find_target(self._options.arch or DEFAULT_ARCH)

    def _launch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if ACTIVE.get() and is_traced_call((args, kwargs)):
            return call_from_kernel(self, args, kwargs)
        shapes = shapes_of(args, kwargs)
        for warm_launcher in self._warm_launchers.get(shapes, ()):
            if warm_launcher is not self._latest and warm_launcher(args, kwargs):
                self._latest = warm_launcher
                return
        if self._dynamic.call(shapes, args, kwargs):
            return
        if has_jax_refs((*args, *kwargs.values())):
            from tiledsl.jit.jax_op import call_on_refs

            return call_on_refs(self, args, kwargs)
        is_watched = is_intercepted()
        if is_watched and not self._vet and is_traced() and dynamo.holds_tensor((args, *kwargs.values())):
            return dynamo.call_as_operation(self, args, kwargs)
        prepared, arguments, is_new = self._prepared_call(args, kwargs)
        if prepared.warm_launchers_left and not is_watched:
            if not is_new:
                self._add_warm_launcher(args, kwargs, arguments, prepared)
            elif prepared.variant:
                self._dynamic.learn(shapes, self._binder, (args, kwargs), arguments, prepared)
        if prepared.written_tensors:
            mark_written(arguments, prepared.written_tensors)
        prepared.launch(arguments)

    def _prepared_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Prepared, Arguments, bool]:
        """The launcher for a call that passes its checks, its arguments, and whether its layout is new."""
        (key, layouts), arguments = self._binder.read(args, kwargs)
        if keys := self._autotune_cache.keys:
            values = self._binder.bind(args, kwargs)
            key = key, *[each(values) for each in keys]
        if (prepared := self._prepared.get((key, layouts))) and prepared.is_current():
            prepared.check(arguments)
            return prepared, arguments, False
        if len(self._prepared) >= MAX_PREPARED:
            self._evict()
        prepared = self._prepared[key, layouts] = self._prepare(args, kwargs, key, arguments)
        return prepared, arguments, True

    def _launch_narrower(self, fault: ClusterError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Retry with a cluster that the green context can place, unless the user asked for the larger one."""
        asked = self._options.constraints
        blocks = fault.largest if asked.cluster else 0  # The first retry only gives up multicast.
        if not (asked.plan or (asked.split and asked.cluster) or asked.cluster_size > 1):
            if blocks not in self._narrowed:
                self._narrowed[blocks] = self.with_options(split=blocks or asked.split, cluster=1)
                self._narrowed[blocks]._vet = self._vet
            try:
                return self._narrowed[blocks](*args, **kwargs)
            except Error as other:
                raise at_call_site(Error([*fault.diagnostics, *other.diagnostics])) from None
        raise at_call_site(fault) from None

    def _add_warm_launcher(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments, prepared: Prepared
    ) -> None:
        prepared.warm_launchers_left -= 1
        self._latest = write_warm_launcher(self._binder, args, kwargs, arguments, prepared)
        like = shapes_of(args, kwargs)
        self._warm_launchers[like] = [self._latest, *self._warm_launchers.get(like, ())][:_MAX_WARM_LAUNCHERS]

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable, arguments: Arguments) -> Prepared:
        """Check the arguments, and prepare a launcher for their layout."""
        check, form, key = None, key, (key, class_of(arguments))
        if (selection := self._selections.get(key)) and selection.specialization.is_current():
            try:
                check = selection.specialization.checker(arguments, has_facts=True)
            except Error:
                check = None  # Another specialization may take the sizes that this one refuses.
        if selection and check:
            check(arguments)
        else:
            values, device = self._binder.bind(args, kwargs), common_device(arguments)
            request = Request(self._source, values, arguments)
            if device == HOST and self._options.backend == "interpreter":
                sized = Choices(self._specializations, values, arguments).any_accepted()
                specialization, options = sized or self._specializations.get(request), self._options
            else:
                (specialization, *_), options = self._select(values, request)
            if self._vet:
                self._vet(specialization.interface, values)
            # A call that is going to be refused should not wait for the compiler first.
            check = specialization.checker(arguments)
            check(arguments)
            launcher = self._load(specialization, options, arguments)
            selection = self._selections[key] = _Selection(specialization, options.constraints, launcher)
            release_frames(device)
        specialization, launch = selection.specialization, selection.launcher(arguments)
        written = [
            a.name for a in specialization.interface.arguments if a.written and is_tensor(arguments[a.name].owner)
        ]
        # A warm launcher does not evaluate autotune keys, so it would miss a change in a scalar that a key reads.
        is_plain = (
            isinstance(launch, GpuLauncher) and not launch.foreign and not self._autotune_cache.reads_scalars(arguments)
        )
        is_dynamic = not (specialization.ownership or self._autotune_cache.keys)
        variant = (form, specialization, selection.constraints) if is_dynamic else None
        return Prepared(specialization.is_current, check, launch, written, _MAX_WARM_LAUNCHERS * is_plain, variant)

    def _load(
        self, specialization: Specialization, options: Options, arguments: Arguments
    ) -> Callable[[Arguments], Callable[[Arguments], None]]:
        if (device := common_device(arguments)) == HOST:
            run = host_runner(specialization, options)
            return lambda _: run
        return launcher_for(
            specialization, options, driver.gpu(device), arguments, stream_handle(options.stream)
        ).resized

    def _tune(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: KeyFunction | None) -> Tuning:
        from tiledsl.jit import autotune

        values, arguments = self._binder.bind(args, kwargs), self._binder.read(args, kwargs)[1]
        request, tuned = Request(self._source, values, arguments), self._autotune_cache
        if (device := common_device(arguments)) == HOST:
            return autotune.Tuning({}, {})
        selector = self._selector(values, request)
        call = Call(selector.choices, driver.gpu(device), self._options)
        if best := tuned.find(call, [key]):
            found = autotune.Tuning(*autotune.settings_of(best))
        else:
            best, found = autotune.measure(call, self._predict(selector, request), selector.ranked())
            tuned.keep(call, key, best)
        if (key and tuned.add_key(key)) or found.trials:
            for kernel in list(tuned.kernels):
                kernel._forget()
        return found
