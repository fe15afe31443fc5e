"""What the commands do with a formula, where they would take a kernel."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from pathlib import Path

from tiledsl.cli.arguments import ONE_KERNEL, assignments, options_of, read_value
from tiledsl.cli.files import write
from tiledsl.cli.references import find_reference, read_inputs
from tiledsl.cli.reporting import Misuse, as_misuse
from tiledsl.cli.selection import Selection
from tiledsl.cli.target import LoadedFormula
from tiledsl.diagnostics import Code, error
from tiledsl.export import cubins
from tiledsl.fusion.emission.programs import module_text
from tiledsl.fusion.explanation import explained
from tiledsl.fusion.passes import Prepared
from tiledsl.fusion.testing import Subject
from tiledsl.ir.text import parse_signature

_TEXTS = {"ptx": "ptx", "llvm": "llvm", "ir": "ir", "scheduled": "scheduled_ir", "sass": "sass"}


def subject_of(
    selection: Selection,
    target: LoadedFormula,
    reference: str | None = None,
    inputs: Sequence[str] | None = None,
    sizes: Sequence[str] | None = None,
    precision: str | None = None,
) -> Subject:
    """`--const` gives any parameter a value, and `--signature` describes the others."""
    found, namespace = find_reference(target, target.formula, reference)
    with as_misuse():
        if selection.plan or precision:
            raise error(Code.ARGUMENTS, "`--plan` and `--precision` are for a kernel", help=ONE_KERNEL)
        formula = target.formula.with_options(**options_of(selection))
        parameters = inspect.signature(formula).parameters
        values = {name: read_value(x, target.namespace) for name, x in assignments("--const", selection.const or ())}
        given = read_inputs(inputs, target.namespace | namespace)
        if unknown := next((name for name in (*values, *given) if name not in parameters), None):
            raise error(Code.ARGUMENTS, f"`{formula.name}` has no parameter `{unknown}`")
        names, types = [name for name in parameters if name not in values], parse_signature(selection.signature or "")
        if len(types) > len(names) or any(
            parameters[x].default is inspect.Parameter.empty for x in names[len(types) :]
        ):
            message = (
                f"`{formula.name}` takes {len(names)} arguments ({', '.join(names)}), but {len(types)} are described"
            )
            raise error(Code.SIGNATURE, message, help='give a type for each, as in --signature "bf16[M,128], f32"')
        pairs = assignments("--size", [part for item in sizes or () for part in item.split(",")])
        fixed = {name: read_value(text, {}) for name, text in pairs}
        return Subject(
            formula, target.has_gradients, values | dict(zip(names, types, strict=False)), given, fixed, found
        )


def prepared(selection: Selection, target: LoadedFormula) -> list[Prepared]:
    return subject_of(selection, target).described().prepare(compiles=True)


def emitted(selection: Selection, target: LoadedFormula, form: str, output: Path | None) -> str:
    """What is to be printed. Cubins go into the folder `output`."""
    if form not in (*_TEXTS, "cubin", "source", "explain"):
        raise Misuse(error(Code.ARGUMENTS, f"only a kernel has the form `{form}`", help=ONE_KERNEL))
    if form == "cubin" and output and not output.is_dir():
        raise Misuse(
            error(Code.ARGUMENTS, f"a formula has a cubin for each kernel, so `{output}` must be a folder that exists")
        )
    passes = (bound := subject_of(selection, target).described()).prepare(compiles=True)
    kernels = [each for one in passes for each in one.compiled]
    if form == "cubin":
        for each in kernels:
            write((output or Path()) / f"{each.name}.cubin", cubins.pack(each.cubin, each._exported()), target.path)
        return ""
    if form in _TEXTS:
        text = "\n".join(getattr(each, _TEXTS[form]) for each in kernels)
    elif form == "source":
        text = module_text([each.program for each in passes])
    else:
        text = "\n\n".join(explained(each, bound.values) for each in passes)
    if output:
        write(output, text, target.path)
    return "" if output else text
