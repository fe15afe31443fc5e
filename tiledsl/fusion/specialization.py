"""A traced formula as a pair of primitives, from which every framework's integration follows."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tiledsl.diagnostics import Code, Error, error
from tiledsl.fusion.backward import Backward
from tiledsl.fusion.emission.names import Names, noun
from tiledsl.fusion.emission.programs import Interface
from tiledsl.fusion.graph.nodes import Expr, Tensor, walk
from tiledsl.fusion.graph.reductions import array_shape, stored_dtype
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.graph.scalars import Values, value_of
from tiledsl.fusion.passes import Pass
from tiledsl.fusion.planning.setting import Machine
from tiledsl.fusion.planning.tiling import ROW_IN_A_BLOCK
from tiledsl.fusion.tracing.trace import Graph, fingerprint, values_of
from tiledsl.integrations.arrays import empty
from tiledsl.integrations.autograd import Differentiable, is_deterministic
from tiledsl.integrations.hardware import max_active_clusters
from tiledsl.integrations.launching import device_of, largest_cluster, target_of
from tiledsl.integrations.primitive import Launches, Primitive, Wanted
from tiledsl.runtime.arrays import HOST
from tiledsl.targets import DEFAULT_ARCH, Target, find_target

MOST_ARGUMENTS = 60
"""A custom op of torch's takes 64."""
_titles: Counter[str] = Counter()


class Naming(NamedTuple):
    formula: str
    arrays: Sequence[str]
    scalars: Sequence[str]


def machine_of(target: Target, sms: int, clusters: tuple[int, ...]) -> Machine:
    cluster = 1 << len(clusters)
    longest = ROW_IN_A_BLOCK * (1 if cluster == 1 else max(cluster // 2, 4))
    widest = 512 if target.shared.bytes > 160_000 else 256
    return Machine(sms, longest, widest, is_deterministic(), clusters, has_warpgroups=target.mma.is_async)


def _primitive(
    name: str, run: Callable[..., Launches], parameters: Mapping[str, str], results: Iterable[str]
) -> Primitive:
    function: Any = functools.partial(run)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    pairs = {"wanted": "Wanted", **parameters}.items()
    function.__signature__ = inspect.Signature([inspect.Parameter(key, kind, annotation=x) for key, x in pairs])
    function.__name__ = name
    return Primitive(function, tuple(results))


class Specialization:
    def __init__(self, graph: Graph, naming: Naming, options: Mapping[str, Any]) -> None:
        self.graph, self._options, self._passes = graph, options, dict[Hashable, Pass]()
        kinds = [{x.dtype.is_float for x in walk(each) if x.op == "symbol"} for each in graph.guards.answers]
        self._asks_of_floats, self._asks_of_both = any(True in each for each in kinds), {True, False} in kinds
        self._floats: list[float] = []
        """The latest that passed the guards."""
        self._names = names = Names()
        self.name = names.new(naming.formula)
        self._arrays = dict(zip(graph.inputs, map(names.new, naming.arrays), strict=True))
        self._scalars = dict(zip(graph.scalars, map(names.new, naming.scalars), strict=True))
        self._sizes: dict[Expr, str] = {}
        for source in graph.inputs:
            for at, size in enumerate(source.shape):
                if size.op == "symbol" and size not in self._sizes and size not in self._scalars:
                    letters = "BHGCEF" if at < len(source.shape) - 2 else "MKNDLSTUVW"
                    self._sizes[size] = names.new(letters[0], *letters[1:])
        self._results = {each: names.new("out") for each in graph.results}

    def takes_floats(self, numbers: Sequence[Any], arrays: Sequence[Any]) -> bool:
        """For a call whose sizes and integers it is known to take."""
        floats = [each for each in numbers if isinstance(each, float)]
        if self._asks_of_floats and floats != self._floats:
            if not self.graph.guards.hold(values_of(arrays, self.graph.scalars, numbers)):
                return False
            self._floats = floats if not self._asks_of_both else []
        return True

    @functools.cached_property
    def backward(self) -> Backward:
        return Backward(self.graph)

    @functools.cached_property
    def _saved_names(self) -> dict[Tensor, str]:
        names, backward = self._names, self.backward
        found = {each: names.new(f"saved_{noun(each)}") for each in backward.candidates}
        found |= {x: names.new(f"d{name}") for x, name in zip(backward.upstreams, self._results.values(), strict=True)}
        return found | {
            x: names.new(f"d{self._arrays[y]}") for x, y in zip(backward.gradients, backward.varying, strict=True)
        }

    def _named(self, tensors: Iterable[Tensor]) -> dict[Tensor, str]:
        return {each: self._results.get(each) or self._saved_names[each] for each in tensors}

    def forward_pass(self, wanted: Sequence[bool] = (), saved: Sequence[Tensor] = ()) -> Pass:
        wide = self.backward.recomputed(wanted, saved) if any(wanted) else []
        if (key := (*saved, None, *wide)) not in self._passes:
            results = self._named([*self._results, *saved])
            interface = Interface(
                self.name, self._arrays, self._scalars, results, self._sizes, self.graph.guards.answers
            )
            self._passes[key] = Pass(interface, self.graph.notes, wide, self._options)
        return self._passes[key]

    def backward_pass(self, wanted: Sequence[bool], saved: Sequence[Tensor]) -> Pass:
        if (key := (tuple(wanted), *saved)) not in self._passes:
            backward = self.backward
            upstreams = [each for each in backward.upstreams if each.dtype.is_float]
            given = self._arrays | self._named([*upstreams, *backward.results, *saved])
            results = self._named(backward.selected(wanted))
            interface = Interface(f"{self.name}_backward", given, self._scalars, results, self._sizes)
            again = backward.recomputed(wanted, saved)
            self._passes[key] = Pass(interface, backward.notes, again, self._options)
        return self._passes[key]

    def early_passes(self, wanted: Sequence[bool]) -> tuple[Pass, Pass]:
        """A forward pass that also computes the gradients, and a backward pass that only scales them."""
        if (key := ("early", *wanted)) not in self._passes:
            backward, names = self.backward, self._named(self.backward.selected(wanted)).values()
            unscaled = list(itertools.compress(backward.unscaled, wanted))
            results = self._results | dict(zip(unscaled, names, strict=True))
            notes = Notes(backward.notes.places, [*self.graph.notes.rewrites, *backward.notes.rewrites])
            notes.note(self.graph.results[0], "one number scales the gradients, so the forward pass computes them")
            interface = Interface(
                self.name, self._arrays, self._scalars, results, self._sizes, self.graph.guards.answers
            )
            self._passes[key] = Pass(interface, notes, (), self._options)
            buffers, gradients = zip(*map(backward.scaled, unscaled), strict=True)
            given = self._arrays | self._named(backward.upstreams)
            given |= {each: self._names.new(f"unscaled_{name}") for each, name in zip(buffers, names, strict=True)}
            results = dict(zip(gradients, names, strict=True))
            interface = Interface(f"{self.name}_backward", given, self._scalars, results, self._sizes)
            self._passes[key, None] = Pass(interface, Notes(), (), self._options)
        return self._passes[key], self._passes[key, None]

    def machine(self, like: Any) -> Machine:
        target = find_target(self._options["arch"]) if self._options.get("arch") else target_of(like)
        target = target or find_target(DEFAULT_ARCH)
        if (device := device_of(like)).ordinal == HOST:  # The CPU runs what the target would.
            counts = [sms // size for size, sms in enumerate(target.cluster_sms(), 1) if size.bit_count() == 1]
            return machine_of(target, target.sm_count, tuple(counts[1:]))
        doublings = range(1, largest_cluster(like).bit_length() if target.features.clusters else 1)
        return machine_of(target, device.sm_count, tuple(max_active_clusters(like, 1 << n, 1) for n in doublings))

    def _run(self, chosen: Pass, values: Values, arrays: Sequence[Any], *others: Any) -> None:
        chosen.run(values, self.machine(arrays[0]), arrays, *others)

    def fill(self, results: Sequence[Any], arrays: Sequence[Any], numbers: Sequence[Any]) -> None:
        self._run(self.forward_pass(), values_of(arrays, self.graph.scalars, numbers), arrays, *numbers, *results)

    def passes(self, wanted: Sequence[bool], values: Values) -> list[Pass]:
        """The forward pass, and the backward pass if any gradient is wanted."""
        if not any(wanted):
            return [self.forward_pass()]
        if self.backward.is_early(wanted, values):
            return list(self.early_passes(wanted))
        saved = self.backward.saved(wanted, values)
        return [self.forward_pass(wanted, saved), self.backward_pass(wanted, saved)]

    def _allocated(self, like: Any, tensors: Iterable[Tensor | None], values: Values) -> tuple[Any, ...]:
        return tuple(
            [x and empty(like, [value_of(size, values) for size in array_shape(x)], stored_dtype(x)) for x in tensors]
        )

    def _forward(self, wanted: Wanted, *args: Any) -> Launches:
        arrays, numbers = args[: len(self._arrays)], args[len(self._arrays) :]
        values = values_of(arrays, self.graph.scalars, numbers)
        chosen = self.passes(wanted, values)[0]
        kept = [each if each in chosen.interface.results else None for each in self._slots]
        results = yield self._allocated(arrays[0], [*self._results, *kept], values)
        self._run(chosen, values, arrays, *numbers, *(x for x in results if x is not None))

    def _backward(self, wanted: Wanted, *args: Any) -> Launches:
        supply, backward = iter(args), self.backward
        groups = self._results, self._arrays, self._results, self._slots, self._scalars
        upstreams, arrays, results, kept, numbers = ([next(supply) for _ in each] for each in groups)
        values = values_of(arrays, self.graph.scalars, numbers)
        gradients = [each if is_wanted else None for each, is_wanted in zip(backward.gradients, wanted, strict=True)]
        saved = {each: x for each, x in zip(self._slots, kept, strict=True) if x is not None}
        if self._early_slots and self._was_early(wanted, saved, values):
            unscaled = [saved.get(x) if flag else None for x, flag in zip(backward.unscaled, wanted, strict=True)]
            is_kept = sum(x is not None for x in unscaled) == sum(wanted)
            filled = yield tuple(unscaled) if is_kept else self._allocated(arrays[0], gradients, values)
            (first, second), outs = self.early_passes(wanted), [x for x in filled if x is not None]
            if not is_kept:  # An earlier backward pass has consumed them.
                self._run(first, values, arrays, *numbers, empty(upstreams[0]), *outs)
            sources = [x for x in unscaled if x is not None] if is_kept else outs
            return self._run(second, values, [*arrays, *upstreams, *sources], *numbers, *outs)
        gradients = yield self._allocated(arrays[0], gradients, values)  # type: ignore[assignment]
        arrays += [x for x, each in zip(upstreams, self._results, strict=True) if each.dtype.is_float]
        arrays += [x for x, each in zip(results, self._results, strict=True) if each in backward.results]
        chosen = self.backward_pass(wanted, list(saved))
        self._run(chosen, values, [*arrays, *saved.values()], *numbers, *(x for x in gradients if x is not None))

    def _was_early(self, wanted: Wanted, saved: Collection[Tensor], values: Values) -> bool:
        """The forward pass may have prepared for more gradients than are now wanted."""
        backward = self.backward
        return any(x not in saved for x in backward.saved(wanted, values)) or backward.is_early(wanted, values)

    @functools.cached_property
    def _early_slots(self) -> list[Tensor]:
        backward = self.backward
        return backward.unscaled if backward.has_one_scale and any(x.kind == "dot" for x in backward.candidates) else []

    @functools.cached_property
    def _slots(self) -> list[Tensor]:
        return [*self.backward.candidates, *self._early_slots] if self._is_differentiable else []

    @functools.cached_property
    def _is_differentiable(self) -> bool:
        count = len(self._arrays) + len(self._scalars) + 2 * len(self._results) + len(self.backward.candidates)
        count += len(self._early_slots)
        return bool(self.backward.varying) and count <= MOST_ARGUMENTS

    @functools.cached_property
    def pair(self) -> Differentiable:
        """torch's caches know an operation by its name alone, so that has a digest of the graph."""
        graph = self.graph
        digest = hashlib.sha256(
            repr((fingerprint([*graph.inputs, *graph.results]), graph.scalars)).encode()
        ).hexdigest()
        _titles[title := f"formula_{self.name}_{digest[:12]}"] += 1
        title += f"_{_titles[title]}"
        arrays = {f"x{at}": "Tensor" for at in range(len(self._arrays))}
        numbers = {f"s{at}": "float" if each.dtype.is_float else "int" for at, each in enumerate(self._scalars)}
        results = {f"y{at}": "Tensor" for at in range(len(self._results))}
        slots = {f"r{at}": "Tensor" for at in range(len(self._slots))}
        forward = _primitive(f"{title}_forward", self._forward, arrays | numbers, results | slots)
        if not self._is_differentiable:
            return Differentiable(forward, refusal=too_large)
        parameters = {f"d{name}": "Tensor" for name in results} | arrays | results | slots | numbers
        varying = [f"d{name}" for name, each in zip(arrays, graph.inputs, strict=True) if each.dtype.is_float]
        unsaved = tuple(
            name for name, each in zip(results, graph.results, strict=True) if each not in self.backward.results
        )
        backward = _primitive(f"{title}_backward", self._backward, parameters, varying)
        consumed = list(slots)[len(self.backward.candidates) :]
        return Differentiable(forward, backward, unsaved=lambda: unsaved, consumed=consumed)


def too_large(name: str) -> Error:
    message = f"this formula's gradient would take more than {MOST_ARGUMENTS} arrays, which is the limit"
    return error(Code.LIMIT, message, help="make several formulas of it")
