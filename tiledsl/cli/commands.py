"""The list of commands. Each imports what is slow to load only when it runs."""

from __future__ import annotations

from typing import Annotated

import typer

from tiledsl import __version__
from tiledsl.cli.cache import cache_command
from tiledsl.cli.compile import compile_command
from tiledsl.cli.doctor import doctor_command
from tiledsl.cli.fmt import fmt_command
from tiledsl.cli.manual import explain_command, guide_command
from tiledsl.cli.plan import plan_command
from tiledsl.cli.profile import profile_command
from tiledsl.cli.testing import bench_command, check_command, test_command

# Rich markup would swallow the brackets of a signature such as bf16[M,K].
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("compile")(compile_command)
app.command("check")(check_command)
app.command("test")(test_command)
app.command("plan")(plan_command)
app.command("bench")(bench_command)
app.command("profile")(profile_command)
app.command("fmt")(fmt_command)
app.command("explain")(explain_command)
app.command("guide")(guide_command)
app.command("doctor")(doctor_command)
app.command("cache")(cache_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tiledsl {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile, check and time tile kernels. Exit status: 0 fine, 1 the kernel has errors, 2 wrong usage."""
