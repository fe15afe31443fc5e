"""`tiledsl compile`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tiledsl.cli import flags
from tiledsl.cli.files import write
from tiledsl.cli.reporting import Misuse, as_misuse, show, working
from tiledsl.cli.selection import Selection
from tiledsl.diagnostics import Code, error

if TYPE_CHECKING:
    from tiledsl.cli.target import Loaded

Form = Literal["cubin", "ptx", "llvm", "ir", "passes", "scheduled", "sass", "c", "source", "explain"]
_SUFFIXES: dict[str, Form] = {
    ".ptx": "ptx",
    ".ll": "llvm",
    ".tile": "ir",
    ".sass": "sass",
    ".c": "c",
    ".h": "c",
    ".py": "source",
}


@flags.selects_kernel
def compile_command(
    selection: Selection,
    emit: Annotated[
        Form | None,
        typer.Option(help="A cubin, unless the output ends in .ptx, .ll, .tile, .sass, .c, .h or .py."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", readable=False, help="Without it, text is printed and a cubin is KERNEL.cubin."),
    ] = None,
    name: Annotated[
        str | None, flags.value("--name", "NAME", "For C: NAME_launch, in place of the kernel's name.")
    ] = None,
) -> None:
    """Compile a kernel or a formula. No GPU is needed."""
    # This brings in NumPy and the front end, which `--help` and `--version` should not wait for.
    from tiledsl.cli.target import LoadedFormula, load
    from tiledsl.export import c

    form = emit or _SUFFIXES.get(output.suffix if output else "", "cubin")
    with working():
        with as_misuse():
            if name is not None and form != "c":
                raise error(Code.ARGUMENTS, "`--name` names the functions of a C launcher, so it needs `--emit c`")
            c.check_name(name)
        result: str | bytes
        target = load(selection.target)
        if isinstance(target, LoadedFormula):
            from tiledsl.cli.formulas import emitted

            result = emitted(selection, target, form, output)
        else:
            result = _of_kernel(selection, target, form, output, name)
    if result:
        typer.echo(result, nl=result[-1:] != "\n")


def _of_kernel(selection: Selection, target: Loaded, form: Form, output: Path | None, name: str | None) -> str | bytes:
    """What is to be printed."""
    from tiledsl.cli.arguments import prepare
    from tiledsl.export import c, cubins

    if form in ("source", "explain"):
        raise Misuse(error(Code.ARGUMENTS, f"only a formula has the form `{form}`"))
    loaded, bound = prepare(selection, target)
    result: str | bytes
    if form == "ir":
        result = loaded.kernel.trace(*bound.args, **bound.kwargs)
    elif form == "passes":
        parts: list[str] = []
        try:
            loaded.kernel._dump_passes(parts.append, bound.args, bound.kwargs)
        except Exception:
            typer.echo("\n".join(parts), err=True)  # the passes that led up to the failure
            raise
        result = "\n".join(parts)
    else:
        compiled = loaded.kernel.compile(*bound.args, **bound.kwargs)
        show(compiled.advice)
        if form == "cubin":
            output = output or Path(f"{loaded.kernel.name}.cubin")
            result = cubins.pack(compiled.cubin, compiled._exported())
        elif form == "c":
            header, result = c.generate(compiled._exported(), compiled.cubin, name)
            if output:
                header_path, output = c.paths_for(output)
                write(header_path, header, loaded.path)
        else:
            result = getattr(compiled, "scheduled_ir" if form == "scheduled" else form)
    if output:
        write(output, result, loaded.path)
    return "" if output else result
