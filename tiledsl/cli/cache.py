"""`tiledsl cache`."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, Literal

import typer

from tiledsl.cli import flags
from tiledsl.cli.reporting import as_misuse, print_json, working
from tiledsl.diagnostics import Code, error

Action = Literal["show", "clear", "trim"]


def cache_command(
    action: Annotated[
        Action, typer.Argument(help="`clear` deletes every entry, and `trim` those used longest ago.")
    ] = "show",
    to: Annotated[
        str | None, flags.value("--to", "SIZE", "What `trim` leaves, such as 100M. Otherwise the limit.")
    ] = None,
    in_json: flags.Json = False,
) -> None:
    """Show, clear or trim the cache of compiled kernels. TILEDSL_CACHE_DIR and TILEDSL_CACHE_SIZE configure it."""
    from tiledsl.cache import store

    with working(in_json), as_misuse():
        limit, folder, before = store.limit(), store.folder(), len(store.entries())
        if to is not None and action != "trim":
            raise error(Code.ARGUMENTS, "`--to` goes with `tiledsl cache trim`")
        kept = 0 if action == "clear" else limit if to is None else store.parse_size(to, "`--to`")
        if action != "show" and not store.trim(kept):
            raise error(Code.TARGET, f"cannot delete entries from `{folder}`", help="check the folder's permissions")
    entries = store.entries()
    size, kinds = sum(entry.size for entry in entries), Counter(sorted(entry.kind for entry in entries))
    removed = max(before - len(entries), 0)
    if in_json:
        print_json([], folder=str(folder), bytes=size, limit=limit, entries=kinds, removed=removed)
        return
    rows = {
        "folder": folder,
        "size": store.spell_size(size) + (f" of {store.spell_size(limit)}" if limit else "; the cache is turned off"),
        "entries": ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none",
    }
    for title, text in (rows if action == "show" else rows | {"removed": removed}).items():
        typer.echo(f"{title:8} {text}")
