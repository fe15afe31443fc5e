"""`tiledsl profile`."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tiledsl.cli import flags
from tiledsl.cli.files import write
from tiledsl.cli.reporting import BAD_REQUEST, as_misuse, print_json, working
from tiledsl.cli.selection import Selection


@flags.selects_kernel
def profile_command(
    selection: Selection,
    size: flags.Sizes = None,
    inputs: flags.Inputs = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the values.")] = 0,
    blocks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Blocks to record. The default is 8.")] = None,
    records: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Room for each role of a block. The default is 32768.")
    ] = None,
    trace: Annotated[Path | None, flags.file("Also write a trace that Perfetto opens.")] = None,
    in_json: flags.Json = False,
) -> None:
    """Show where a kernel's cycles go on a GPU, for each role and each wait."""
    from tiledsl.cli.references import prepare_test
    from tiledsl.profiler.measurement import BLOCKS, RECORDS, check_room, profile
    from tiledsl.profiler.sample import sample_call

    with working(in_json):
        loaded, keywords = prepare_test(selection, None, None, inputs, size)
        room = blocks or BLOCKS, records or RECORDS
        del keywords["reference"]
        with as_misuse(BAD_REQUEST):
            check_room(*room)
            call, sizes, assumed = sample_call(loaded.kernel, seed=seed, **keywords)
            result = profile(loaded.kernel, call.args, call.kwargs, blocks=room[0], records=room[1])
        result = replace(result, sizes=sizes)
        if trace:
            write(trace, json.dumps(result.trace(), separators=(",", ":")), loaded.path)
    if in_json:
        print_json((), **result.as_json(), assumed=assumed)
    else:
        notes = [f"{', '.join(assumed)} assumed; set with --size"] * bool(assumed)
        typer.echo(str(replace(result, notes=(*result.notes, *notes))))
