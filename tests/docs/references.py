"""The parts of the manual that are generated from the code. Each lies between two comments that name it."""

import inspect
import re
import typing
from collections import defaultdict

import numpy as np
import typer

import tiledsl as tile
from tests.docs.pages import ROOT
from tiledsl import ops
from tiledsl.cli.commands import app
from tiledsl.cli.manual import explanations

_PART = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_GROUPS = {
    "Kernels": ("api", "rewrite", "arguments", "exported", "interop", "device_array", "operation"),
    "Formulas": ("formula",),
    "Grids and spans": ("ranges",),
    "Memory": ("memory", "arrays"),
    "Creating tiles": ("creation",),
    "Conversions": ("conversions",),
    "Arithmetic and maths": ("arithmetic", "derivatives"),
    "Shapes": ("shapes",),
    "Dots, reductions and sorting": ("dot", "reductions", "sorting"),
    "Random numbers": ("random",),
    "Several ranks": ("collectives",),
    "Printing": ("checks",),
    "Explicit schedules": ("schedules",),
}
"""The modules whose functions stand under each heading."""


def _table(header, rows):
    lines = [header, *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    first, *rest = ("| " + " | ".join(line) + " |" for line in lines)
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _call(name, function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return f"`{name}{text}`".replace("'", '"').replace(", /", "").replace("(place,", "(x, index,")


def _meaning(name, function):
    if text := inspect.getdoc(function):
        return " ".join(text.split())
    assert hasattr(np, name), f"`{name}` needs a docstring, since NumPy has no function of that name"
    return "As in NumPy."


def _function_table(named):
    """Functions that differ only in their names share a row."""
    alike = defaultdict(list)
    for name, function in named:
        meaning = _meaning(name, function).replace(f"`{name.removeprefix('atomic_')}`", "that function")
        alike[_call("", function), meaning[0].upper() + meaning[1:]].append((name, function))
    rows = [
        (", ".join([*(f"`{name}`" for name, _ in others), _call(*last)]), meaning if others else _meaning(*last))
        for (_, meaning), (*others, last) in alike.items()
    ]
    return _table(("Function", "Meaning"), rows)


def functions():
    named = {name: getattr(tile, name) for name in tile.__all__}
    named |= {f"random.{name}": getattr(tile.random, name) for name in tile.random.__all__}
    headings = {module: heading for heading, modules in _GROUPS.items() for module in modules}
    groups = {heading: [] for heading in _GROUPS}
    for name, function in sorted(named.items()):
        if inspect.isfunction(function):
            module = "formula" if ".fusion." in function.__module__ else function.__module__.rpartition(".")[2]
            assert module in headings, f"give {function.__module__} a heading in {__file__}"
            groups[headings[module]].append((name, function))
    auto = "\n| `auto` | As a constant's default, [leaves a tile's size](tiles.md) to the compiler. |"
    return "\n\n".join(
        f"## {heading}\n\n{_function_table(group)}" + auto * (heading == "Kernels") for heading, group in groups.items()
    )


def operations(family):
    rows = []
    for name in sorted(ops.__all__):
        function = inspect.unwrap(getattr(ops, name))
        if inspect.isfunction(function) and function.__module__.startswith(f"tiledsl.ops.{family}."):
            text = re.sub(r"(?m)^    (\S.*)$", r"`\1`", inspect.getdoc(function))
            path = function.__module__.replace(".", "/") + ".py"
            assert (ROOT / path).exists()
            rows.append((f"[{_call(name, function)}](../{path})", " ".join(text.split())))
    return _table(("Operation", "Gives"), rows)


def _flag(parameter):
    """Read from the annotation, since the objects that typer builds from it differ between its versions."""
    kind, info = typing.get_args(parameter.annotation)
    literals = [each for each in (kind, *typing.get_args(kind)) if typing.get_origin(each) is typing.Literal]
    value = "|".join(choice for each in literals for choice in typing.get_args(each)) or info.metavar or "FILE"
    if isinstance(info, typer.models.ArgumentInfo):
        return f"`{value}`", info.help
    names = [name for name in (info.default, *info.param_decls) if isinstance(name, str)]
    names = sorted(names, key=len) or ["--" + parameter.name.replace("_", "-")]
    default = f" The default is {parameter.default}." if type(parameter.default) is int else ""
    return "`" + ", ".join(names) + f" {value}" * (kind is not bool) + "`", info.help + default


def commands():
    summaries, takers = [], defaultdict(list)
    for command in app.registered_commands:
        summaries.append((f"`{command.name}`", _meaning(command.name, command.callback)))
        for parameter in inspect.signature(command.callback, eval_str=True).parameters.values():
            takers[_flag(parameter)].append(f"`{command.name}`")
    flags = [(flag, ", ".join(names), meaning) for (flag, meaning), names in takers.items()]
    flags.sort(key=lambda row: -row[1].count(","))
    return f"{_table(('Command', 'Job'), summaries)}\n\n{_table(('Argument or flag', 'Of', 'Meaning'), flags)}"


def diagnostics():
    return _table(("Code", "Meaning"), [(f"`{code}`", title) for code, (title, _) in explanations().items()])


def updated(text):
    generators = {each.__name__: each for each in (functions, operations, commands, diagnostics)}

    def part(match):
        name, *arguments = match[2].split()
        return f"{match[1]}\n{generators[name](*arguments)}\n\n{match[3]}"

    return _PART.sub(part, text)
