"""`tiledsl compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from tiledsl.cli import flags
from tiledsl.cli.files import write
from tiledsl.cli.reporting import as_misuse, show, working
from tiledsl.cli.selection import Selection
from tiledsl.diagnostics import Code, error

Form = Literal["cubin", "ptx", "llvm", "ir", "passes", "scheduled", "sass", "c"]
_SUFFIXES: dict[str, Form] = {".ptx": "ptx", ".ll": "llvm", ".tile": "ir", ".sass": "sass", ".c": "c", ".h": "c"}


@flags.selects_kernel
def compile_command(
    selection: Selection,
    emit: Annotated[
        Form | None,
        typer.Option(help="A cubin, unless the output ends in .ptx, .ll, .tile, .sass, .c or .h."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", readable=False, help="Without it, text is printed and a cubin is KERNEL.cubin."),
    ] = None,
    name: Annotated[
        str | None, flags.value("--name", "NAME", "For C: NAME_launch, in place of the kernel's name.")
    ] = None,
) -> None:
    """Compile a kernel. No GPU is needed."""
    # This brings in NumPy and the front end, which `--help` and `--version` should not wait for.
    from tiledsl.cli.arguments import prepare
    from tiledsl.export import c, cubins

    form = emit or _SUFFIXES.get(output.suffix if output else "", "cubin")
    with working():
        with as_misuse():
            if name is not None and form != "c":
                raise error(Code.ARGUMENTS, "`--name` names the functions of a C launcher, so it needs `--emit c`")
            c.check_name(name)
        loaded, bound = prepare(selection)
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
            return
    typer.echo(result, nl=result[-1:] != "\n")
