"""`tiledsl fmt`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tiledsl.cli.files import read_text, write
from tiledsl.cli.reporting import KERNEL_ERROR, Misuse, working
from tiledsl.diagnostics import Code, error


def fmt_command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", readable=False, help=".tile files")],
    check: Annotated[bool, typer.Option("--check", help="Change nothing, and fail if a file would change.")] = False,
) -> None:
    """Format IR text in place. Comments and names are kept."""
    status = 0
    for path in files:
        try:
            with working():
                changed = _format(path, check)
        except SystemExit as failure:
            status = max(status, int(failure.code or 0))
            continue
        if changed:
            typer.echo(f"{'would reformat' if check else 'reformatted'} {path}")
            status = max(status, KERNEL_ERROR * check)
    raise typer.Exit(status)


def _format(path: Path, check: bool) -> bool:
    from tiledsl.cli.formatter import format_text

    if path.suffix.lower() != ".tile":
        raise Misuse(error(Code.TARGET, f"`{path}` is not a .tile file"))
    text = read_text(path)
    formatted = format_text(text, str(path))
    if formatted != text and not check:
        write(path, formatted)
    return formatted != text
