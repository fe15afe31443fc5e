"""What each node of Dynamo's graph does, in ATen's operators. A node is any call of torch's, such as `F.linear`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tiledsl.frontend.operands import find_dtype
from tiledsl.fusion.backend.aten import COMPARED, DOTS, LOWERINGS, POINTWISE, Slot, Step

_SYMBOLIC = torch.SymInt, torch.SymFloat
_PURE = "torch.nn.functional", "torch.functional", "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._ops"
_COPY = torch.ops.aten.copy_.default


class Recording(NamedTuple):
    """Its slots count the node's inputs first. Without `steps` it cannot be part of a formula."""

    steps: tuple[Step, ...] | None = None
    writes: tuple[int, ...] = ()
    """The inputs that it changes in place."""
    is_view: bool = False
    """Whether its result has no memory of its own, as a size has none."""
    is_extern: bool = False
    """Whether Inductor leaves it to a library, and so fuses nothing with it."""
    narrowest: int | None = None
    """The lesser of M and N of its dot."""

    @property
    def is_pointwise(self) -> bool:
        return self.steps is not None and all(each.name in POINTWISE for each in self.steps)


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def hint(number: Any) -> Any:
    """Without a guard. It is None for a size that depends on data."""
    return number.node.hint if isinstance(number, _SYMBOLIC) else number


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return type(value), value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    return type(value), value


def _fresh(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if type(value) is not FakeTensor or value.layout != torch.strided or value.is_conj() or value.is_neg():
        raise NotImplementedError(type(value))
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _name(target: Any) -> str:
    if not isinstance(target, torch._ops.OpOverload):
        return f"scalar.{target.__name__}"
    name, overload = f"{target.namespace}.{target._opname}".removeprefix("aten."), target._overloadname
    kind = "dim" if overload.startswith("dim") else overload
    return f"{name}.{kind}" if f"{name}.{kind}" in LOWERINGS or kind in ("dtype", "other", "decimals") else name


def _arguments(call: Node) -> list[Any]:
    parameters = call.target._schema.arguments[len(call.args) :] if hasattr(call.target, "_schema") else ()
    return [*call.args, *(call.kwargs.get(each.name, each.default_value) for each in parameters)]


def _constant(value: Any, slots: dict[Node, Slot]) -> Any:
    if isinstance(value, list | tuple):
        return tuple([_constant(each, slots) for each in value])
    if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
        return None
    if isinstance(value, (*_SYMBOLIC, complex)):
        raise NotImplementedError(value)
    return slots[value] if isinstance(value, Node) else value


def _is_supported(value: Any, device: str) -> bool:
    if not isinstance(value, torch.Tensor):
        return hint(value) is not None
    dtype = find_dtype(value.dtype)
    return bool(dtype and not dtype.is_narrow and value.device.type == device and all(map(hint, value.shape)))


def _steps(graph: Graph, device: str) -> Iterator[Step]:
    """The last one gives the result."""
    slots: dict[Node, Slot] = {}
    for call in (x for x in graph.nodes if x.target is not _COPY and (x.users or x.target is not operator.getitem)):
        if call.op == "output":
            yield Step("scalar.getitem", ((_constant(call.args[0], slots),), 0))
            return
        values = tree_leaves(call.meta.get("val"))
        if call.op == "get_attr" or not all(x is None or _is_supported(x, device) for x in values):
            raise NotImplementedError(call)
        if call.op != "placeholder":
            if (name := _name(call.target)) not in LOWERINGS:
                raise NotImplementedError(name)
            dtype = getattr(values[0], "dtype", None)
            if name in (*COMPARED, "isnan", "isinf"):
                dtype = torch.result_type(*(map_arg(call.args, lambda x: x.meta["val"]) * 2)[:2])
            yield Step(name, _constant(_arguments(call), slots), dtype and find_dtype(dtype))
        slots[call] = Slot(len(slots))


def _record(node: Node, device: str) -> Recording:
    sources, results = node.all_input_nodes, list[Any]()
    inputs = [_fresh(example(each)) for each in sources]

    def call(*given: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(sources, given, strict=True)).__getitem__)
        function, args = (getattr(args[0], node.target), args[1:]) if node.op == "call_method" else (node.target, args)
        result = function(*args, **kwargs)
        results.extend(tree_leaves(result := tuple(result) if isinstance(result, tuple | list) else result))
        return result

    graph = make_fx(torch.func.functionalize(call))(*inputs).graph
    places, calls = graph.find_nodes(op="placeholder"), [x for x in graph.nodes if x.op == "call_function"]
    writes = tuple(places.index(x.args[0]) for x in calls if x.target is _COPY)
    operators = [x.target for x in calls if hasattr(x.target, "_schema") and x.target is not _COPY]
    if any(each._schema.is_mutable for each in operators):
        raise NotImplementedError(node)
    dots = [x.meta["val"].shape[-2:] for x in calls if _name(x.target) in DOTS]
    is_extern = bool(dots) or any(x.namespace != "aten" or "attention" in x._opname for x in operators)
    tensors = [x for x in tree_leaves(example(node)) if isinstance(x, torch.Tensor)]
    given = [x for each in sources for x in tree_leaves(example(each)) if isinstance(x, torch.Tensor)]
    is_view = not writes and (not tensors or any(torch._C._is_alias_of(x, y) for x in tensors for y in given))
    found = Recording(None, writes, is_view, is_extern, min((hint(n) or 0 for x in dots for n in x), default=None))
    forms = [[(x.shape, x.dtype) for x in each if isinstance(x, torch.Tensor)] for each in (results, tensors)]
    with contextlib.suppress(NotImplementedError):
        steps = tuple(_steps(graph, device))
        if len(tensors) == 1 and not tensors[0].requires_grad and any(x.requires_grad for x in given):
            steps += (Step("detach", (Slot(len(sources) + len(steps) - 1),)),) * isinstance(example(node), torch.Tensor)
        return found._replace(steps=steps if repr(forms[0]) == repr(forms[1]) and len(places) == len(sources) else None)
    return found


def _item(node: Node, parent: Recording | None) -> Recording:
    """Of a tuple."""
    step = Step("scalar.getitem", (Slot(0), node.args[1]))
    is_lowered = parent and parent.steps and len(node.all_input_nodes) == 1
    return Recording(
        (step,) if is_lowered else None, (), bool(parent and parent.is_view), not parent or parent.is_extern
    )


def record(graph: Graph, fake_mode: Any, device: str) -> dict[Node, Recording]:
    """Nothing may be moved across a node that has none."""
    found, known, contexts = dict[Node, Recording](), dict[Any, Recording](), dict[Node, Any]()
    with contextlib.ExitStack() as stack:
        stack.enter_context(fake_mode)
        stack.enter_context(enable_python_dispatcher())
        for node in graph.nodes:
            if node.target is _enter_autocast:
                contexts[node] = _enter_autocast(*node.args)
                stack.callback(lambda key: key in contexts and _exit_autocast(contexts.pop(key)), node)
            elif node.target is _exit_autocast and node.args[0] in contexts:
                _exit_autocast(contexts.pop(node.args[0]))
            elif node.op in ("placeholder", "get_attr"):
                found[node] = Recording(is_view=True, is_extern=True)
            elif node.target is operator.getitem and isinstance(example(node.args[0]), tuple | list):
                found[node] = _item(node, found.get(node.args[0]))
            elif node.op in ("call_function", "call_method") and _is_torchs(node.target) and example(node) is not None:
                with contextlib.suppress(Exception):
                    key = node.target, _signature(node), *contexts
                    found[node] = known[key] = known.get(key) or _record(node, device)
    return found


def _signature(node: Node) -> str:
    inputs = node.all_input_nodes
    arguments = map_arg((node.args, node.kwargs), lambda each: f"%{inputs.index(each)}")
    return repr((arguments, [_described(x) for each in (node, *inputs) for x in tree_leaves(example(each))]))


def _is_torchs(target: Any) -> bool:
    """Any other function may have effects that running it again would repeat."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return False
    module = "torch" if isinstance(target, str) else getattr(target, "__module__", None) or ""
    return module in ("torch", "_operator", "math", "builtins") or module.startswith(_PURE)
