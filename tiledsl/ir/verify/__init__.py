"""The IR verifier, of types and structure. It runs on any IR, whoever wrote it, and collects every error."""

from tiledsl.diagnostics import Diagnostic, Error
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.phases import is_phased
from tiledsl.ir.verify.counts import check_counts
from tiledsl.ir.verify.layouts import check_layouts
from tiledsl.ir.verify.phases import check_phases, views
from tiledsl.ir.verify.structure import check_launch, check_structure
from tiledsl.ir.verify.types import check_size, check_types

__all__ = ["check", "verify"]


def verify(kernel: KernelIR) -> list[Diagnostic]:
    """Everything that is wrong with a kernel's types and structure."""
    if too_large := check_size(kernel):
        return [too_large]
    found, malformed = check_types(kernel)
    if not is_phased(kernel):
        return _verify_grid(kernel, found, malformed)
    found = found or list(check_phases(kernel))
    return found or list(dict.fromkeys(each for view in views(kernel) for each in _verify_grid(view, [], set())))


def _verify_grid(kernel: KernelIR, found: list[Diagnostic], malformed: set[Op]) -> list[Diagnostic]:
    # Launch expressions follow values back to their definitions, which only a well-typed kernel is sure to have.
    launch = [] if found else check_launch(kernel)
    found += check_counts(kernel, malformed)
    return [*found, *check_structure(kernel, malformed), *launch, *check_layouts(kernel, malformed)]


def check(kernel: KernelIR) -> None:
    """Raise an `Error` if `verify` finds errors."""
    if found := verify(kernel):
        raise Error(found)
