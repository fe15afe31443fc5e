"""Which arguments of an exported kernel may not alias.

The JIT compiles another specialization when one array is passed twice. An exported kernel has only the one, whose loads
and stores were reordered on the assumption that its arrays do not alias.
"""

from __future__ import annotations

import itertools

from tiledsl.ir.launch import Interface
from tiledsl.ir.types import ArrayType


def disjoint_pairs(interface: Interface) -> list[tuple[str, str]]:
    """Each written array paired with each other array. Of arrays declared `same_as`, the first stands for all."""
    first: dict[str, str] = {}
    for argument in interface.arguments:
        if isinstance(argument.type, ArrayType):
            first[argument.name] = first[argument.type.same_as] if argument.type.same_as else argument.name
    written = {first[argument.name] for argument in interface.arguments if argument.written}
    pairs = itertools.combinations(dict.fromkeys(first.values()), 2)
    return [(a, b) if a in written else (b, a) for a, b in pairs if a in written or b in written]
