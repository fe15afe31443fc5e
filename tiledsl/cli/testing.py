"""`tiledsl test` and `tiledsl bench`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from tiledsl.cli import flags
from tiledsl.cli.reporting import KERNEL_ERROR, USAGE_ERROR, exits_with, print_json, working
from tiledsl.diagnostics import Code, Error

if TYPE_CHECKING:
    from tiledsl.testing import Benchmark, Comparison

Reference = Annotated[
    str | None,
    typer.Option(
        "--reference",
        metavar="TARGET",
        help="A function or kernel: NAME, file.py:NAME or file.tile. The default is KERNEL_reference or reference.",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="A number, or a function of (rng, sizes). Repeatable."),
]
Precision = Annotated[
    str | None, typer.Option(metavar="DTYPE", help="A type that the kernel is meant to round to on the way.")
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Chooses the sizes, values and interleavings.")]
_MISUSE = (Code.ARGUMENTS, Code.SIGNATURE, Code.OPTION, Code.NO_DRIVER)


def test_command(
    target: flags.Target,
    reference: Reference = None,
    arch: flags.Arch = None,
    signature: flags.Signature = None,
    const: flags.Constants = None,
    option: flags.Options = None,
    plan: flags.PlanFile = None,
    size: flags.Sizes = None,
    inputs: Inputs = None,
    precision: Precision = None,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="interpreter, scheduled, emulator, or gpu if there is one.")
    ] = None,
    random_cases: Annotated[int, typer.Option(min=0, metavar="N", help="How many of the cases are random.")] = 10,
    seed: Seed = 0,
    in_json: flags.Json = False,
) -> None:
    """Compare a kernel with a reference on many sizes, values, strides and interleavings."""
    from tiledsl.cli.arguments import prepare
    from tiledsl.cli.references import keywords_for
    from tiledsl.testing import compare

    with working(in_json, passed=False):
        loaded, bound = prepare(target, arch, signature, const, option, plan)
        keywords = keywords_for(loaded, bound, reference, inputs, size)
        with _misuse_is_usage():
            result = compare(
                loaded.kernel, precision=precision, backend=backend, random_cases=random_cases, seed=seed, **keywords
            )
    _answer(result, result, in_json)


def bench_command(
    target: flags.Target,
    reference: Reference = None,
    arch: flags.Arch = None,
    signature: flags.Signature = None,
    const: flags.Constants = None,
    option: flags.Options = None,
    plan: flags.PlanFile = None,
    size: flags.Sizes = None,
    inputs: Inputs = None,
    precision: Precision = None,
    seed: Seed = 0,
    in_json: flags.Json = False,
) -> None:
    """Check a kernel, then time it beside its reference. Without a GPU, predict its time."""
    from tiledsl.cli.arguments import prepare
    from tiledsl.cli.references import keywords_for
    from tiledsl.testing import bench

    with working(in_json, passed=False):
        loaded, bound = prepare(target, arch, signature, const, option, plan)
        keywords = keywords_for(loaded, bound, reference, inputs, size)
        with _misuse_is_usage():
            result = bench(loaded.kernel, precision=precision, seed=seed, **keywords)
    _answer(result, result.comparison, in_json)


@contextmanager
def _misuse_is_usage() -> Iterator[None]:
    try:
        yield
    except Error as fault:
        with exits_with(USAGE_ERROR if fault.diagnostics[0].code in _MISUSE else KERNEL_ERROR):
            raise


def _answer(result: Comparison | Benchmark, comparison: Comparison, in_json: bool) -> None:
    if in_json:
        print_json(comparison.failure.diagnostics if comparison.failure else (), **result.as_json())
    else:
        typer.echo(str(result))
    raise typer.Exit(0 if comparison.passed else KERNEL_ERROR)
