"""Turning `--signature`, `--const` and `--option` into the arguments of `kernel.compile`."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tiledsl.cli.reporting import as_misuse
from tiledsl.cli.selection import Selection
from tiledsl.cli.target import Loaded, LoadedFormula, load
from tiledsl.diagnostics import Code, error
from tiledsl.ir import dtypes, nodes
from tiledsl.ir.text import parse_signature
from tiledsl.jit.arguments import constant_key, first_option
from tiledsl.jit.sizes import checked_sizes
from tiledsl.jit.specialization import Request

ONE_KERNEL = "write its kernels to a file with `tiledsl compile -o kernels.py`, and name one of those"
_WORDS = {"true": True, "false": False} | {word: float(word) for word in ("inf", "-inf", "nan")}
_DTYPES = dtypes.BY_NAME | dtypes.BY_SHORT_NAME


def options_of(selection: Selection) -> dict[str, Any]:
    changes = {name: read_value(text, {}) for name, text in assignments("--option", selection.option or ())}
    own_flags = {"arch": selection.arch, "plan": selection.plan}
    return changes | {name: value for name, value in own_flags.items() if value is not None}


def prepare(
    selection: Selection, loaded: Loaded | LoadedFormula | None = None
) -> tuple[Loaded, inspect.BoundArguments]:
    """The target with its options applied, and the arguments to compile it for."""
    loaded = loaded or load(selection.target)
    with as_misuse():
        if isinstance(loaded, LoadedFormula):
            raise error(
                Code.TARGET, f"`{loaded.formula.name}` is a formula, and this command takes a kernel", help=ONE_KERNEL
            )
        loaded = replace(loaded, kernel=loaded.kernel.with_options(**options_of(selection)))
        return loaded, arguments_for(loaded, selection.signature, selection.const or ())


def read_sizes(kernel: nodes.KernelIR, items: Sequence[str] | None) -> dict[str, int]:
    with as_misuse():
        pairs = assignments("--size", [part for item in items or () for part in item.split(",")])
        return checked_sizes(kernel, {name: read_value(text, {}) for name, text in pairs})


def traced(loaded: Loaded, bound: inspect.BoundArguments) -> nodes.KernelIR:
    source = loaded.kernel._source
    values = source.binder.bind(bound.args, bound.kwargs, source.binder.declared)
    return source.build(Request(source, values).traced)[0]


def assignments(flag: str, items: Sequence[str]) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in items:
        name, _, text = (part.strip() for part in item.partition("="))
        if not name or not text:
            raise error(Code.ARGUMENTS, f"`{flag}` takes NAME=VALUE, found {item!r}")
        if name in seen:
            raise error(Code.ARGUMENTS, f"`{flag}` gives `{name}` twice")
        seen.add(name)
        yield name, text


def read_value(text: str, namespace: Mapping[str, Any]) -> Any:
    """A Python literal, a dtype, a global of the kernel's file, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return {**_WORDS, **_DTYPES, **namespace}.get(text.removeprefix("tile."), text)


def _constant(parameter: inspect.Parameter, text: str, namespace: Mapping[str, Any]) -> Any:
    default = first_option(parameter.default)
    value = read_value(text, {} if isinstance(default, str) else namespace)
    if isinstance(default, str) and not isinstance(value, str):
        return text
    accepted = {bool: (bool,), int: (int,), float: (int, float)}.get(type(default))
    if accepted and value is not None and type(value) not in accepted:
        raise error(Code.ARGUMENTS, f"the constant `{parameter.name}` takes a value like {default!r}, found `{text}`")
    constant_key(value, parameter.name)
    return value


def arguments_for(loaded: Loaded, signature: str | None, constants: Sequence[str]) -> inspect.BoundArguments:
    binder = loaded.kernel._source.binder
    parameters = binder.parameters
    values: dict[str, Any] = {}
    for name, text in assignments("--const", constants):
        if name in binder.constants:
            values[name] = _constant(parameters[name], text, loaded.namespace)
        elif name in parameters and text == "None":
            values[name] = None
        else:
            known = ", ".join(name for name in parameters if name in binder.constants)
            advice = f"its constants are {known}" if known else "none of its parameters is a `tile.Const`"
            raise error(Code.ARGUMENTS, f"`{binder.name}` has no constant `{name}`", help=advice)

    open_names = [name for name in parameters if name not in binder.constants and name not in values]
    types = [] if signature is None else parse_signature(signature)
    values |= dict(zip(open_names, types, strict=False))
    values = {**binder.defaults, **binder.declared, **values}
    if len(types) > len(open_names) or any(name not in values for name in open_names):
        found = "there is no `--signature`" if signature is None else f"`--signature` lists {len(types)}"
        message = f"`{binder.name}` takes {len(open_names)} arguments ({', '.join(open_names)}), but {found}"
        advice = 'give a type for each, as in --signature "bf16[M,K], f32[128], i64"'
        raise error(Code.SIGNATURE, message, loaded.kernel._source.location, advice)
    for name in parameters:
        if name not in values:
            raise error(Code.ARGUMENTS, f"the constant `{name}` has no default", help=f"add `--const {name}=VALUE`")
    return inspect.BoundArguments(binder.signature, values)
