"""`tiledsl check`."""

from __future__ import annotations

from typing import Annotated

import typer

from tiledsl.cli import flags
from tiledsl.cli.verdicts import check


def check_command(
    target: flags.Target,
    arch: flags.Arch = None,
    signature: flags.Signature = None,
    const: flags.Constants = None,
    option: flags.Options = None,
    plan: flags.PlanFile = None,
    serial: Annotated[bool, typer.Option("--serial", help="Check a serial kernel only as written.")] = False,
    in_json: flags.Json = False,
) -> None:
    """Prove that a kernel is well typed, fits the hardware, and cannot hang or race. No GPU is needed."""
    check(target, arch, signature, const, option, plan, serial, in_json)
