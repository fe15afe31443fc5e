"""`tiledsl compile`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tiledsl.cli.output import write
from tiledsl.cli.reporting import KERNEL_ERROR, USAGE_ERROR, exits_with, show


class Form(StrEnum):
    CUBIN = "cubin"
    PTX = "ptx"
    LLVM = "llvm"
    IR = "ir"
    SCHEDULED = "scheduled"


_SUFFIXES = {".ptx": Form.PTX, ".ll": Form.LLVM, ".tile": Form.IR}


def compile_command(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="file.py, file.py:kernel or file.tile")],
    arch: Annotated[str | None, typer.Option(help="The GPU architecture. The default is sm_90.")] = None,
    signature: Annotated[
        str | None, typer.Option(help='The parameters that are not constants, as in "bf16[M,K], f32[128], i64".')
    ] = None,
    const: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A constant. Repeatable.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A kernel option, such as stages=3. Repeatable.")
    ] = None,
    emit: Annotated[
        Form | None, typer.Option(help="What to produce: a cubin, unless the output ends in .ptx, .ll or .tile.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", readable=False, help="Without it, text is printed and a cubin is KERNEL.cubin."),
    ] = None,
) -> None:
    """Compile a kernel. No GPU is needed."""
    # These bring in NumPy and the front end, which `--help` and `--version` should not wait for.
    from tiledsl.cli.arguments import arguments_for, assignments, read_value
    from tiledsl.cli.target import load

    form = emit or _SUFFIXES.get(output.suffix if output else "", Form.CUBIN)
    # Whatever the kernel's file prints must stay out of the text that this command prints.
    with redirect_stdout(sys.stderr):
        loaded = load(target)
        with exits_with(USAGE_ERROR):
            options = {name: read_value(text, {}) for name, text in assignments("--option", option or ())}
            kernel = loaded.kernel.with_options(**options | ({} if arch is None else {"arch": arch}))
            bound = arguments_for(loaded, signature, const or ())
        with exits_with(KERNEL_ERROR):
            if form is Form.IR:
                result = kernel.trace(*bound.args, **bound.kwargs)
            else:
                compiled = kernel.compile(*bound.args, **bound.kwargs)
                show(compiled.advice)
                result = getattr(compiled, "scheduled_ir" if form is Form.SCHEDULED else form.value)
    if output is None and form is not Form.CUBIN:
        typer.echo(result, nl=not result.endswith("\n"))
        return
    with exits_with(USAGE_ERROR):
        data = result.encode() if isinstance(result, str) else result
        write(output or Path(f"{kernel.name}.cubin"), data, loaded.path)
