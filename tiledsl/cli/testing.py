"""`tiledsl check`, `tiledsl test` and `tiledsl bench`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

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
    with working(in_json, passed=False):
        compare = _tester("compare", selection, reference, inputs, size, precision)
        with as_misuse(BAD_REQUEST):
            result = compare(backend=backend, random_cases=random_cases, seed=seed)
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
    with working(in_json, passed=False):
        bench = _tester("bench", selection, reference, inputs, size, precision)
        with as_misuse(BAD_REQUEST):
            result = bench(seed=seed)
    _answer(result, result.comparison, in_json)


def _tester(
    job: str,
    selection: Selection,
    reference: str | None,
    inputs: list[str] | None,
    sizes: list[str] | None,
    precision: str | None,
) -> Callable[..., Any]:
    from tiledsl import testing
    from tiledsl.cli.references import prepare_test
    from tiledsl.cli.target import LoadedFormula, load

    if isinstance(target := load(selection.target), LoadedFormula):
        from tiledsl.cli.formulas import subject_of
        from tiledsl.fusion import testing as of_formulas

        return functools.partial(
            getattr(of_formulas, job), subject_of(selection, target, reference, inputs, sizes, precision)
        )
    loaded, keywords = prepare_test(selection, target, reference, inputs, sizes)
    return functools.partial(getattr(testing, job), loaded.kernel, precision=precision, **keywords)


def _answer(result: Comparison | Benchmark, comparison: Comparison, in_json: bool) -> None:
    if in_json:
        print_json(comparison.failure.diagnostics if comparison.failure else (), **result.as_json())
    else:
        typer.echo(str(result))
    raise typer.Exit(0 if comparison.passed else KERNEL_ERROR)
