"""The flags that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Target = Annotated[str, typer.Argument(metavar="TARGET", help="file.py, file.py:kernel or file.tile")]
Arch = Annotated[str | None, typer.Option("--arch", metavar="ARCH", help="The GPU architecture. The default is sm_90.")]
Signature = Annotated[
    str | None,
    typer.Option("--signature", metavar="TYPES", help='The parameters that are not constants, as in "bf16[M,K], i64".'),
]
Constants = Annotated[list[str] | None, typer.Option("--const", metavar="NAME=VALUE", help="A constant. Repeatable.")]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="NAME=VALUE", help="A kernel option, such as stages=3. Repeatable."),
]
PlanFile = Annotated[
    Path | None, typer.Option("--plan", metavar="FILE", readable=False, help="Follow a plan that `plan --save` wrote.")
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=N,...", help="A size or an integer scalar, such as M=4096. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Answer, and report errors, in JSON on standard output.")]
