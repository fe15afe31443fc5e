"""Memory that a framework lends for one callback, in which all work is ordered on the framework's stream.

An array whose owner is a `Loan` brings the lender with it, so temporaries and workspaces beside it are lent too.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from tiledsl.diagnostics import Code, error
from tiledsl.ir.dtypes import DType
from tiledsl.runtime.arrays import ALLOCATION_ALIGNMENT, Array, row_major_strides

_current: ContextVar[Lender | None] = ContextVar("lender", default=None)


class Loan:
    """The owner of a lent array's memory."""

    def __init__(self, lender: Lender, address: int, size: int) -> None:
        self.lender, self.address, self.size = lender, address, size


class _Block(NamedTuple):
    loan: weakref.ref[Loan]
    address: int
    size: int


class Lender:
    """A context manager, whose exit frees all that is still allocated.

    `allocate(size)` and `free(address, size)` must be ordered on `stream`. They are called only within the context, and
    never by the garbage collector, which may run on any thread and at any time.
    """

    def __init__(
        self, device: int, stream: int, allocate: Callable[[int], int], free: Callable[[int, int], None]
    ) -> None:
        self.device, self.stream, self._allocate, self._free = device, stream, allocate, free
        self._blocks: list[_Block] = []
        self._is_open = False

    def __enter__(self) -> Lender:
        self._is_open, self._token = True, _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        _current.reset(self._token)
        self._release(self._blocks)

    def _release(self, blocks: list[_Block]) -> None:
        for block in list(blocks):
            self._blocks[:] = [other for other in self._blocks if other is not block]
            self._free(block.address, block.size)

    def borrow(self, size: int) -> Loan:
        """Memory that is aligned as the driver's is. Loans that nothing refers to any more are freed first."""
        if not self._is_open:
            raise error(Code.ARGUMENTS, "an array was used after the call for which its memory was lent")
        self._release([block for block in self._blocks if block.loan() is None])
        address = self._allocate(padded := size + ALLOCATION_ALIGNMENT)
        loan = Loan(self, address + -address % ALLOCATION_ALIGNMENT, size)
        self._blocks.append(_Block(weakref.ref(loan), address, padded))
        return loan

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        loan = self.borrow(math.prod(shape) * dtype.itemsize)
        return Array(loan.address, dtype, shape, row_major_strides(shape), self.device, True, loan, self.stream)

    def view(self, address: int, shape: tuple[int, ...], dtype: DType, writable: bool) -> Array:
        """A row-major array in memory that the framework has allocated itself."""
        loan = Loan(self, address, math.prod(shape) * dtype.itemsize)
        return Array(address, dtype, shape, row_major_strides(shape), self.device, writable, loan, self.stream)


def from_lender(size: int, ordinal: int, stream: int) -> tuple[int, Callable[[], object]] | None:
    """An `Allocator` of workspaces. A lender's memory is safe only on its own stream."""
    if not (lender := _current.get()) or (lender.device, lender.stream) != (ordinal, stream):
        return None
    held = [lender.borrow(size)]
    return held[0].address, held.clear
