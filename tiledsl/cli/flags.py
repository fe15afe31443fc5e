"""The flags that several commands share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Concatenate

import typer

from tiledsl.cli.selection import Selection


def value(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


def file(help: str) -> Any:
    """Typer is kept from checking the file, so that a failure is reported as a diagnostic."""
    return typer.Option(metavar="FILE", readable=False, help=help)


_SELECTION = {
    "target": Annotated[
        str, typer.Argument(metavar="TARGET", help="file.py, file.py:kernel, file.py:formula or file.tile")
    ],
    "arch": Annotated[str | None, value("--arch", "ARCH", "The GPU architecture. The default is sm_90.")],
    "signature": Annotated[
        str | None, value("--signature", "TYPES", 'The parameters that are not constants, as in "bf16[M,K], i64".')
    ],
    "const": Annotated[list[str] | None, value("--const", "NAME=VALUE", "A constant. Repeatable.")],
    "option": Annotated[
        list[str] | None, value("--option", "NAME=VALUE", "A kernel option, such as stages=3. Repeatable.")
    ],
    "plan": Annotated[Path | None, file("Follow a plan that `plan --save` wrote.")],
}
"""The flag for each field of `Selection`, which `check` must be able to import without typer."""
Sizes = Annotated[
    list[str] | None, value("--size", "NAME=N,...", "A size or an integer scalar, such as M=4096. Repeatable.")
]
Inputs = Annotated[
    list[str] | None, value("--input", "NAME=VALUE", "A number, or a function of (rng, sizes). Repeatable.")
]
Json = Annotated[bool, typer.Option("--json", help="Answer, and report errors, in JSON on standard output.")]


def selects_kernel(command: Callable[Concatenate[Selection, ...], None]) -> Callable[..., None]:
    """Show Typer the flags of a `Selection` in place of the command's first parameter."""
    shared = [p.replace(annotation=_SELECTION[name]) for name, p in inspect.signature(Selection).parameters.items()]
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    def with_flags(**values: Any) -> None:
        command(Selection(*map(values.pop, Selection._fields)), **values)

    parameters, with_flags.__doc__ = [*shared, *own], command.__doc__
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags
