"""The `tiledsl` command."""

from __future__ import annotations

import gc
import sys


def main() -> None:
    # Starting up makes many objects and no garbage.
    gc.set_threshold(50_000)
    command, *words = sys.argv[1:] or [""]
    targets = [word for word in words if word not in ("--json", "--serial")]
    if command == "check" and len(targets) == 1 and not targets[0].startswith("-"):
        # This runs after every edit, and loading typer would take a quarter of its time.
        from tiledsl.cli.verdicts import check

        check(targets[0], serial="--serial" in words, in_json="--json" in words)
    else:
        from tiledsl.cli.commands import app

        app(prog_name="tiledsl")
