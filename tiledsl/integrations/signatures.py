"""When two calls are alike: their constants are equal, and their torch tensors differ only in address.

`sign` gives a key that tells this for any call. `write_match` gives a function that is several times quicker, but
recognises only the calls that are like one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tiledsl.jit.arguments import constant_key
from tiledsl.jit.guards import LaunchGuards
from tiledsl.runtime.generated_python import tuple_of
from tiledsl.runtime.interop import address_of, is_tensor
from tiledsl.targets import VECTOR_BYTES

Match = Callable[[tuple[Any, ...]], tuple[Sequence[Any], Sequence[int]] | None]
"""From a call's arguments to its tensors and their addresses, if it is like the call that this was written for."""

_PLAIN = frozenset((int, bool, str, type(None)))
_tensor_types: set[type] = set()


class UnrepeatableError(Exception):
    pass


class Signed(NamedTuple):
    signature: Hashable
    tensors: list[Any]
    addresses: list[int]


def sign(args: tuple[Any, ...]) -> Signed:
    parts: list[Any] = []
    _sign(args, parts, tensors := list[Any](), addresses := list[int]())
    return Signed(tuple(parts), tensors, addresses)


def _sign(values: tuple[Any, ...], parts: list[Any], tensors: list[Any], addresses: list[int]) -> None:
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            parts += kind, value
        elif kind in _tensor_types:
            address = address_of(value)
            offset = address % VECTOR_BYTES if address else None
            parts += value.shape, value.stride(), value.dtype, value.device, offset, value.requires_grad, value.is_neg()
            tensors.append(value)
            addresses.append(address)
        elif isinstance(value, tuple):
            parts += kind, len(value)
            _sign(value, parts, tensors, addresses)
        elif not hasattr(value, "shape"):
            parts.append(constant_key(value, ""))
        elif is_tensor(value) and kind in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter):
            _tensor_types.add(kind)
            _sign((value,), parts, tensors, addresses)
        else:
            raise UnrepeatableError


def _read(script: LaunchGuards, variable: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Writes the tests of all but the tensors, and gives those with their variables."""
    if isinstance(value, tuple):
        script.refuse(f"type({variable}) is not {script.constant(type(value))}")
        for pair in zip(script.unpack(variable, len(value)), value, strict=True):
            yield from _read(script, *pair)
    elif type(value) in _tensor_types:
        yield variable, value
    else:
        script.expect_constant(variable, value, "")


def write_match(args: tuple[Any, ...]) -> Match:
    """For arguments that have a signature, and whose tensors all have an address. It keeps none of them."""
    script, first, order = LaunchGuards(), dict[int, tuple[str, Any]](), []
    for variable, tensor in _read(script, "args", args):
        order.append(first.setdefault(id(tensor), (variable, tensor))[0])
        if order[-1] != variable:
            script.refuse(f"{variable} is not {order[-1]}")
    tensors = dict(first.values())
    if not script.expect_layouts(tensors):
        return lambda _: None
    words = {variable: script.assign(f"{variable}.data_ptr()") for variable in tensors}
    script.expect_alignments({words[variable]: tensor.data_ptr() for variable, tensor in tensors.items()})
    script.lines.append(f"return {tuple_of(order)}, {tuple_of(map(words.__getitem__, order))}")
    return script.function("match(args)")
