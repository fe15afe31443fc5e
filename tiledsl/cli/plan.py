"""`tiledsl plan`."""

from __future__ import annotations

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tiledsl.cli import flags
from tiledsl.cli.files import write
from tiledsl.cli.reporting import print_json, show, working
from tiledsl.cli.selection import Selection


@flags.selects_kernel
def plan_command(
    selection: Selection,
    size: flags.Sizes = None,
    in_json: flags.Json = False,
    svg: Annotated[Path | None, flags.file("Also draw the timeline.")] = None,
    save: Annotated[Path | None, flags.file("Also write the plan, for `--plan`.")] = None,
) -> None:
    """Show a kernel's schedule and its predicted time. No GPU is needed."""
    from tiledsl import plans
    from tiledsl.cli.arguments import prepare, read_sizes, traced
    from tiledsl.jit.sizes import spell_sizes, typical_sizes
    from tiledsl.plans import svg as picture
    from tiledsl.plans.terminal import describe, speed
    from tiledsl.plans.timeline import printable

    with working(in_json):
        loaded, bound = prepare(selection)
        kernel = traced(loaded, bound)
        given = read_sizes(kernel, size)
        sizes = typical_sizes(kernel) | given
        compiled = loaded.kernel.compile(*bound.args, **bound.kwargs)
        prediction, resources = compiled.predict(**sizes), compiled.resources
        title = printable(f"{compiled.name} for {compiled.arch}")
        if save:
            write(save, plans.dumps(compiled.plan), loaded.path)
        if svg:
            write(svg, picture.draw(compiled.plan, title), loaded.path)
    assumed = [name for name in sizes if name not in given]
    if in_json:
        record = asdict(compiled.plan)
        for entry, loop in zip(record["loops"], compiled.plan.loops, strict=True):
            entry["stages"] = loop.stages
        expected = {
            name: getattr(prediction, name)
            for name in ("seconds", "bottleneck", "flop", "bytes", "prologue", "epilogue")
        }
        print_json(
            compiled.advice,
            kernel=compiled.name,
            arch=compiled.arch,
            **record,
            resources=asdict(resources),
            prediction={**expected, "sizes": sizes, "assumed": assumed},
        )
        return
    show(compiled.advice)
    lines = [
        title,
        describe(compiled.plan, shutil.get_terminal_size((120, 24)).columns),
        "",
        f"a block: {resources.threads} threads, {resources.shared_bytes / 1024:.0f} KiB of shared memory, "
        f"{resources.spill_bytes} bytes spilled by each thread",
        f"predicted: {speed(prediction.seconds, prediction.flop, prediction.bytes)}",
        f"bottleneck: {prediction.bottleneck}",
    ]
    if prediction.prologue or prediction.epilogue:
        shares = f"prologue {prediction.prologue:.0%}, epilogue {prediction.epilogue:.0%} of an iteration"
        lines.append(
            shares + ", overlapped by the other replica" * any(role.replicas > 1 for role in compiled.plan.roles)
        )
    if sizes:
        advice = f" ({', '.join(assumed)} assumed; set with --size)" if assumed else ""
        lines.append(printable(f"sizes: {spell_sizes(sizes)}{advice}"))
    typer.echo("\n".join(lines))
