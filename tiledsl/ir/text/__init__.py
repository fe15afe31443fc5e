"""The text form of the IR, for reading and for writing. `docs/ir.md` describes it."""

from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.text.printer import print_kernel
from tiledsl.ir.text.signature import parse_signature

__all__ = ["parse_kernel", "parse_signature", "print_kernel"]


def parse_kernel(text: str, file: str = "<text>") -> KernelIR:
    """Read a kernel and check its types, or raise an `Error` that lists the mistakes. `verify` checks the rest."""
    # Imported late: every cached launch prints IR, and must not wait for lark to load.
    from tiledsl.ir.text.parser import parse

    return parse(text, file)
