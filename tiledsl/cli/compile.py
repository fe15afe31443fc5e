"""`tiledsl compile`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tiledsl.cli import flags
from tiledsl.cli.files import write
from tiledsl.cli.reporting import show, working


class Form(StrEnum):
    CUBIN = "cubin"
    PTX = "ptx"
    LLVM = "llvm"
    IR = "ir"
    SCHEDULED = "scheduled"


_SUFFIXES = {".ptx": Form.PTX, ".ll": Form.LLVM, ".tile": Form.IR}


def compile_command(
    target: flags.Target,
    arch: flags.Arch = None,
    signature: flags.Signature = None,
    const: flags.Constants = None,
    option: flags.Options = None,
    plan: flags.PlanFile = None,
    emit: Annotated[
        Form | None, typer.Option(help="What to produce: a cubin, unless the output ends in .ptx, .ll or .tile.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", readable=False, help="Without it, text is printed and a cubin is KERNEL.cubin."),
    ] = None,
) -> None:
    """Compile a kernel. No GPU is needed."""
    # This brings in NumPy and the front end, which `--help` and `--version` should not wait for.
    from tiledsl.cli.arguments import prepare

    form = emit or _SUFFIXES.get(output.suffix if output else "", Form.CUBIN)
    with working():
        loaded, bound = prepare(target, arch, signature, const, option, plan)
        if form is Form.IR:
            result = loaded.kernel.trace(*bound.args, **bound.kwargs)
        else:
            compiled = loaded.kernel.compile(*bound.args, **bound.kwargs)
            show(compiled.advice)
            result = getattr(compiled, "scheduled_ir" if form is Form.SCHEDULED else form.value)
        if output or form is Form.CUBIN:
            write(output or Path(f"{loaded.kernel.name}.cubin"), result, loaded.path)
            return
    typer.echo(result, nl=not result.endswith("\n"))
