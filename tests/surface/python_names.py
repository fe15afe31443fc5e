"""The public names of the Python API, with their parameters and defaults."""

import dataclasses
import dis
import importlib
import inspect
import operator

import tiledsl as tile
from tiledsl import distributed, ops, plans, profiler, testing

MODULES = {
    "tile": tile,
    "tile.random": tile.random,
    "distributed": distributed,
    "ops": ops,
    "plans": plans,
    "profiler": profiler,
    "testing": testing,
}
REACHED = {
    "jit.compiled": "Prediction",
    "jit.exported": "LoadedKernel",
    "jit.autotune.report": "Trial Tuning",
    "compiler": "Resources",
    "diagnostics": "Edit Location Related",
    "frontend.schedules": "Buffer Future Pipeline Token",
    "fusion.inspection": "Inspection",
    "ir.nodes": "Traversal",
    "ops.huggingface.patching": "PatchReport",
    "passes.plan": "LoopPlan PipelinePlan RolePlan StepPlan Structure",
    "runtime": "Device",
}
"""Classes that users get instances of, but cannot import. Their members are promised, and their homes are not."""
CONSTRUCTED = ops.QuantizedWeight, ops.PackedWeight, ops.SparseWeight, tile.Error
"""Only tiledsl makes instances of the other classes."""
INTERNAL = {
    "Array": "AS_TILE ir",
    "Buffer": "AS_TILE ir",
    "Future": "AS_TILE ir",
    "Kernel": "__getitem__",
    "Pipeline": "ir",
    "Span": "AS_TILE ir is_whole limit",
    "Tile": "ir number truth weak",
    "Token": "ir",
}
"""Not promised. The front end's modules share most of these, on values that exist only while a kernel is traced."""
OPERATORS = {name for name in vars(operator) if name.startswith("__")} - {"__eq__", "__ne__"} | {
    f"__{name}__" for name in ("bool", "divmod", "dlpack", "dlpack_device", "float", "int", "iter", "len")
}


def parameters(function, is_method=False):
    given = [*inspect.signature(function).parameters.values()][is_method:]
    bare = str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))
    # A place in memory is given as an array and an index, or as `x.at[...]` for the two.
    return bare.replace("(place,", "(x, index,")


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("tiledsl")]
    names = {name for base in own for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    if inspect.isfunction(kind.__init__):
        names |= {step.argval for step in dis.get_instructions(kind.__init__) if step.opname == "STORE_ATTR"}
    for name in sorted(names - set(INTERNAL.get(kind.__name__, "").split())):
        value, path = getattr(kind, name, None), f"{kind.__name__}.{name}"
        if name[0] != "_":
            # A tile's methods forward to the functions of the same names.
            has_own = inspect.isfunction(value) and value.__name__ == name
            yield path + (parameters(value, is_method=True) if has_own else "")
        elif callable(value) and name in OPERATORS:
            yield path


def lines():
    classes = [
        getattr(importlib.import_module(f"tiledsl.{module}"), name)
        for module, names in REACHED.items()
        for name in names.split()
    ]
    yield f"tile.__version__: {type(tile.__version__).__name__}"
    for prefix, module in MODULES.items():
        for name in sorted(module.__all__):
            value = getattr(module, name)
            classes += [value] * inspect.isclass(value)
            is_called = value in CONSTRUCTED if inspect.isclass(value) else callable(value) and name != "Const"
            yield f"{prefix}.{name}" + (parameters(value) if is_called else "")
    for kind in sorted(classes, key=lambda kind: kind.__name__):
        yield from members(kind)
