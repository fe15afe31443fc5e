"""`tiledsl check`, `tiledsl test` and `tiledsl bench`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from tiledsl.cli import flags
from tiledsl.cli.reporting import BAD_REQUEST, KERNEL_ERROR, as_misuse, print_json, working
from tiledsl.cli.selection import Selection

if TYPE_CHECKING:
    from tiledsl.testing import Benchmark, Comparison

Reference = Annotated[
    str | None,
    flags.value(
        "--reference",
        "TARGET",
        "A function or kernel: NAME, file.py:NAME or file.tile. The default is KERNEL_reference or reference.",
    ),
]
Precision = Annotated[
    str | None, typer.Option(metavar="DTYPE", help="A type that the kernel is meant to round to on the way.")
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the sizes, values and interleavings.")]


@flags.selects_kernel
def check_command(
    selection: Selection,
    serial: Annotated[bool, typer.Option("--serial", help="Check a serial kernel only as written.")] = False,
    in_json: flags.Json = False,
) -> None:
    """Prove that a kernel is well typed, fits the hardware, and cannot hang or race. No GPU is needed."""
    from tiledsl.cli.verdicts import check

    check(selection, serial, in_json)


@flags.selects_kernel
def test_command(
    selection: Selection,
    reference: Reference = None,
    size: flags.Sizes = None,
    inputs: flags.Inputs = None,
    precision: Precision = None,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="interpreter, scheduled, emulator, or gpu if there is one.")
    ] = None,
    random_cases: Annotated[int, typer.Option(min=0, metavar="N", help="How many of the cases are random.")] = 10,
    seed: Seed = 0,
    in_json: flags.Json = False,
) -> None:
    """Compare a kernel with a reference on many sizes, values, strides and interleavings."""
    from tiledsl.cli.references import prepare_test
    from tiledsl.testing import compare

    with working(in_json, passed=False):
        loaded, keywords = prepare_test(selection, reference, inputs, size)
        with as_misuse(BAD_REQUEST):
            result = compare(
                loaded.kernel, precision=precision, backend=backend, random_cases=random_cases, seed=seed, **keywords
            )
    _answer(result, result, in_json)


@flags.selects_kernel
def bench_command(
    selection: Selection,
    reference: Reference = None,
    size: flags.Sizes = None,
    inputs: flags.Inputs = None,
    precision: Precision = None,
    seed: Seed = 0,
    in_json: flags.Json = False,
) -> None:
    """Check a kernel, then time it beside its reference. Without a GPU, predict its time."""
    from tiledsl.cli.references import prepare_test
    from tiledsl.testing import bench

    with working(in_json, passed=False):
        loaded, keywords = prepare_test(selection, reference, inputs, size)
        with as_misuse(BAD_REQUEST):
            result = bench(loaded.kernel, precision=precision, seed=seed, **keywords)
    _answer(result, result.comparison, in_json)


def _answer(result: Comparison | Benchmark, comparison: Comparison, in_json: bool) -> None:
    if in_json:
        print_json(comparison.failure.diagnostics if comparison.failure else (), **result.as_json())
    else:
        typer.echo(str(result))
    raise typer.Exit(0 if comparison.passed else KERNEL_ERROR)
