"""Chains of work that can have a compute role each, since no tile and no buffer that they write passes between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from tiledsl.ir.control_flow import joins
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import has_effect, is_consumer_step, is_control_flow, is_producer_step, written_buffer
from tiledsl.ir.types import SharedType, TokenType
from tiledsl.passes.analysis.def_use import Uses, reachable
from tiledsl.passes.analysis.producers import filled_pipeline, is_product, pipeline_of
from tiledsl.passes.analysis.references import View


def _storage(buffer: Value) -> Hashable:
    storage = View.of(buffer).storage
    return storage[0] if isinstance(storage, tuple) else storage


def chain_numbers(kernel: KernelIR, count: int) -> dict[Op, int]:
    """For each effect of a one-role kernel, which of `count` roles has it, unless a producer does.

    Unroll-and-jam repeats each chain, so those that start with the same statement go to different roles.
    """
    ops = [op for op in kernel.body.walk() if has_effect(op) and not op.regions and not is_consumer_step(op)]
    if count == 1:
        return dict.fromkeys(ops, 0)
    everything = list(kernel.body.walk())
    computed = Uses(kernel).dependents(op.result for op in everything if is_product(op))
    own = {_storage(target) for op in ops if op.name in ("write", "rescale") and (target := written_buffer(op))}
    links: dict[Hashable, list[Hashable]] = defaultdict(list)

    def link(hub: Hashable, values: list[Value]) -> None:
        for value in values:
            is_own = isinstance(value.type, SharedType) and _storage(value) in own
            if is_own or value in computed or isinstance(value.type, TokenType):
                links[hub].append(other := _storage(value) if is_own else value)
                links[other].append(hub)

    for op in everything:
        if is_control_flow(op):
            for sources, targets in joins(op):
                link((op, targets[0]), sources + targets)
        elif is_producer_step(op):
            links[op].append(pipeline_of(op))
            links[pipeline_of(op)].append(op)
        else:
            link(op, [*op.uses(), *op.results])
    found, seen = dict[Op, int](), Counter[Hashable]()
    for op in (op for op in ops if op not in found):
        chain = (each for each in reachable(list[Hashable]([op]), links.__getitem__) if isinstance(each, Op))
        found |= dict.fromkeys(chain, seen[op.name, op.location] % count)
        seen[op.name, op.location] += 1
    return {op: found[op] for op in ops}


def roles_of_effects(kernel: KernelIR, computing: Sequence[str], producers: Mapping[str, str]) -> dict[Op, str]:
    """The role that has each effect. Waits and releases are left out, since they go to whoever reads the slots."""
    return {
        op: "issuer" if op.name == "dot_into" else producers.get(filled_pipeline(op) or "", computing[number])
        for op, number in chain_numbers(kernel, len(computing)).items()
    }
