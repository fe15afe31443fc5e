"""`tiledsl check`."""

from __future__ import annotations

from typing import Annotated

import typer

from tiledsl.cli import flags
from tiledsl.cli.selection import Selection


@flags.selects_kernel
def check_command(
    selection: Selection,
    serial: Annotated[bool, typer.Option("--serial", help="Check a serial kernel only as written.")] = False,
    in_json: flags.Json = False,
) -> None:
    """Prove that a kernel is well typed, fits the hardware, and cannot hang or race. No GPU is needed."""
    from tiledsl.cli.verdicts import check

    check(selection, serial, in_json)
