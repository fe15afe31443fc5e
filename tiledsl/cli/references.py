"""Turning `--reference`, `--input` and `--size` into the arguments of `tiledsl.testing`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiledsl.cli.arguments import assignments, prepare, read_sizes, read_value, traced
from tiledsl.cli.reporting import as_misuse
from tiledsl.cli.selection import Selection
from tiledsl.cli.target import Loaded, LoadedFormula, globals_of, pick, split
from tiledsl.diagnostics import Code, error


def prepare_test(
    selection: Selection,
    target: Loaded | None,
    reference: str | None,
    inputs: Sequence[str] | None,
    sizes: Sequence[str] | None,
) -> tuple[Loaded, dict[str, Any]]:
    """The target, and the keywords to test it with."""
    loaded, bound = prepare(selection, target)
    found, namespace = find_reference(loaded, loaded.kernel, reference)
    binder = loaded.kernel._source.binder
    values = {name: bound.arguments[name] for name in binder.parameters}
    # A constant that was left to its default is not imposed on a reference kernel, which has its own tile sizes.
    constants = {n: v for n, v in values.items() if n in binder.constants and v is not binder.parameters[n].default}
    signature = [value for name, value in values.items() if name not in binder.constants]
    return loaded, {
        "reference": found,
        "signature": signature,
        "constants": constants,
        "inputs": read_inputs(inputs, loaded.namespace | namespace),
        "sizes": read_sizes(traced(loaded, bound), sizes),
    }


def read_inputs(items: Sequence[str] | None, namespace: dict[str, Any]) -> dict[str, Any]:
    given = {}
    with as_misuse():
        for name, text in assignments("--input", items or ()):
            given[name] = read_value(text, namespace)
            if isinstance(given[name], str):
                advice = "give a number, or a function of `(rng, sizes)` from the file of the kernel or its reference"
                raise error(Code.ARGUMENTS, f"`--input {name}` names `{text}`, which is not defined", help=advice)
    return given


def find_reference(loaded: Loaded | LoadedFormula, subject: Any, target: str | None) -> tuple[Any, dict[str, Any]]:
    """The reference, and the globals of its file."""
    conventional = (f"{subject.name}_reference", "reference")
    path, name = split(target) if target else (loaded.path, "")
    if target and target.isidentifier():
        path, name = loaded.path, target
    namespace = loaded.namespace if path == loaded.path else globals_of(path)
    name = name or next((each for each in conventional if each in namespace and namespace[each] is not subject), "")
    with as_misuse():
        if not name:
            return (pick(namespace, "", path) if target else None), namespace
        if not callable(namespace.get(name)):
            raise error(Code.TARGET, f"`{path}` has no function or kernel `{name}`")
        return namespace[name], namespace
