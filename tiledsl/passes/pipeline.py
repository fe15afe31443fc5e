"""Every pass, in order.

A pass is a function from IR to IR. It makes no search of its own: `scheduler/` takes the `Decisions`, and between the
lists below it looks at the IR to take the next ones. A serial kernel goes through

    PREPARE, SIMPLIFY, PAGE -> SPLIT -> LOWER (for each candidate structure) -> SPECIALIZE (for the plan that wins)

and one whose author wrote the schedule through PREPARE, SIMPLIFY and COMPLETE. Once verified, both end with FINISH.
`tiledsl compile --emit passes` prints the IR after each.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.ir.nodes import KernelIR, Op, Traversal
from tiledsl.ir.table import is_mma
from tiledsl.ir.verify import check
from tiledsl.passes.analysis.producers import possible_producers
from tiledsl.passes.analysis.references import Storage
from tiledsl.passes.asynchronous.accumulator_chain import chain_accumulators
from tiledsl.passes.asynchronous.async_copy import lower_async_copies
from tiledsl.passes.asynchronous.jam import jam
from tiledsl.passes.asynchronous.load_ahead import load_ahead
from tiledsl.passes.asynchronous.multicast import multicast_loads
from tiledsl.passes.asynchronous.prefetch import prefetch
from tiledsl.passes.asynchronous.skip_rescale import skip_rescales
from tiledsl.passes.asynchronous.swap_ab import swap_ab
from tiledsl.passes.asynchronous.tensor_memory import lower_to_tensor_memory
from tiledsl.passes.asynchronous.tma_epilogue import tma_epilogue
from tiledsl.passes.canonical.block_scales import has_block_scales, lower_block_scales, split_scaled_dots
from tiledsl.passes.canonical.canonicalize import canonicalize
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.canonical.eliminate_masks import eliminate_masks
from tiledsl.passes.canonical.fold_scales import fold_scales
from tiledsl.passes.canonical.merge_arrays import merge_identical_arrays
from tiledsl.passes.canonical.paged_loads import split_paged_loads
from tiledsl.passes.canonical.raise_contiguous import raise_contiguous
from tiledsl.passes.canonical.raise_im2col import raise_im2col
from tiledsl.passes.canonical.reuse_loads import reuse_loads
from tiledsl.passes.canonical.rewrites import (
    fast_math,
    halve_accumulators,
    restructure,
    simplify_algebra,
    trim_precision,
    unroll_loops,
)
from tiledsl.passes.canonical.sparsity import has_sparsity, lower_sparsity, split_sparse_dots
from tiledsl.passes.canonical.split_k import overlap_cluster_reductions, split_k
from tiledsl.passes.canonical.split_loops import split_masked_loops
from tiledsl.passes.layout.hoist_conversions import hoist_index_conversions
from tiledsl.passes.layout.registers import infer_register_layouts
from tiledsl.passes.layout.shared import infer_shared_layouts
from tiledsl.passes.plan import RolePlan, Structure
from tiledsl.passes.specialize.expand_pipeline import Step, expand_pipelines
from tiledsl.passes.specialize.ping_pong import ping_pong
from tiledsl.passes.specialize.replicate import replicate
from tiledsl.passes.specialize.roles import budget_registers, wrap_in_role
from tiledsl.passes.specialize.warp_specialize import warp_specialize
from tiledsl.passes.sync.insert_sync import insert_sync
from tiledsl.targets import WARPGROUP, Target


@dataclass(frozen=True)
class Decisions:
    """All that passes are told. The defaults stand for what is not decided yet."""

    target: Target
    structure: Structure = field(default_factory=lambda: Structure(WARPGROUP))
    depths: Mapping[str, int] = field(default_factory=dict)
    """The number of slots of each pipeline."""
    orders: Mapping[Op, Sequence[Step]] = field(default_factory=dict)
    """The steady state of each software-pipelined loop."""
    roles: Sequence[RolePlan] = ()
    producers: Mapping[str, str] = field(default_factory=dict)
    """For each pipeline that the consumers do not fill themselves, the role that does."""
    multicast: Mapping[Storage, int] = field(default_factory=dict)
    """The fields that blocks of a cluster load together, with the attribute `along` of each."""
    ping_pong: bool = False
    traversal: Traversal | None = None
    _: KW_ONLY
    restructures: bool = False
    """Whether a serial kernel's loads and carried values may change. An author's schedule names them."""
    fast_math: bool = False
    takes_scales: bool = False
    """Whether the dots will run on tensor cores that take block scales."""
    minimal: bool = False
    """Leave out late optimisations: the schedule is already complete, or was too hard to verify with them."""


class Pass(NamedTuple):
    name: str
    run: Callable[[KernelIR, Decisions], KernelIR]
    when: Callable[[KernelIR, Decisions], object] = lambda k, d: True


def _has_dots(k: KernelIR, _: Decisions) -> bool:
    return any(map(is_mma, k.body.walk()))


def _has_loader(k: KernelIR, d: Decisions) -> bool:
    return d.structure.issuer or (d.structure.loader and "loader" in possible_producers(k).values())


def _can_ping_pong(_: KernelIR, d: Decisions) -> bool:
    return d.ping_pong and d.structure.replicas == 1 and d.structure.warps % WARPGROUP == 0


_REGISTER_LAYOUTS = Pass("infer_register_layouts", lambda k, d: infer_register_layouts(k, d.target))
_SHARED_LAYOUTS = Pass("infer_shared_layouts", lambda k, d: infer_shared_layouts(k, d.target, d.structure.pair))
_WRAP_IN_ROLE = Pass("wrap_in_role", lambda k, d: wrap_in_role(k, d.structure.warps), lambda k, d: not k.roles)
_SPLIT_LOOPS = Pass("split_masked_loops", lambda k, d: split_masked_loops(k), lambda k, d: not d.minimal)
_TRAVERSAL = Pass("set_traversal", lambda k, d: replace(k, traversal=d.traversal))

PREPARE = (Pass("merge_identical_arrays", lambda k, d: merge_identical_arrays(k)),)


def _is_free(k: KernelIR, d: Decisions) -> bool:
    return d.restructures


# These do not depend on tile sizes, so `tile.auto` ranks what they leave.
RESTRUCTURE = (
    Pass("fast_math", lambda k, d: fast_math(k), lambda k, d: d.fast_math),
    Pass("reuse_loads", lambda k, d: reuse_loads(k), _is_free),
    Pass("restructure", lambda k, d: restructure(k), _is_free),
    Pass("fold_scales", lambda k, d: fold_scales(k), _is_free),
    Pass("trim_precision", lambda k, d: trim_precision(k), _is_free),
)


def _has_block_scales(k: KernelIR, _: Decisions) -> bool:
    return has_block_scales(k)


SIMPLIFY = (
    Pass("split_scaled_dots", lambda k, d: split_scaled_dots(k), _has_block_scales),
    Pass("split_sparse_dots", lambda k, d: split_sparse_dots(k), lambda k, d: has_sparsity(k)),
    Pass("canonicalize", lambda k, d: canonicalize(k)),
    Pass("dce", lambda k, d: dce(k)),
    # Masks become the stops of spans, so spans come first.
    Pass("raise_contiguous", lambda k, d: raise_contiguous(k)),
    Pass("eliminate_masks", lambda k, d: eliminate_masks(k)),
    Pass("raise_im2col", lambda k, d: raise_im2col(k), lambda k, d: d.restructures and d.target.copy.samples),
    *RESTRUCTURE,
    Pass("unroll_loops", lambda k, d: unroll_loops(k), _is_free),
    Pass("halve_accumulators", lambda k, d: halve_accumulators(k), _is_free),
    Pass("simplify_algebra", lambda k, d: simplify_algebra(k)),
    Pass("lower_block_scales", lambda k, d: lower_block_scales(k, d.takes_scales), _has_block_scales),
    Pass(
        "lower_sparsity",
        lambda k, d: lower_sparsity(k, d.restructures and d.target.mma.takes_sparse),
        lambda k, d: has_sparsity(k),
    ),
)

PAGE = (Pass("split_paged_loads", lambda k, d: split_paged_loads(k)),)

SPLIT = (
    Pass(
        "split_k",
        lambda k, d: split_k(k, d.structure.split, d.structure.slices),
        lambda k, d: d.structure.split * d.structure.slices > 1,
    ),
    Pass("overlap_cluster_reductions", lambda k, d: overlap_cluster_reductions(k), lambda k, d: d.structure.split > 1),
)

# The result is one role in serial order, with every operation that the modulo scheduler has to place.
LOWER = (
    Pass("swap_ab", lambda k, d: swap_ab(k, d.structure.flips), lambda k, d: d.structure.flips),
    Pass("jam", lambda k, d: jam(k), lambda k, d: d.structure.jam > 1),
    _WRAP_IN_ROLE,
    Pass("lower_async_copies", lambda k, d: lower_async_copies(k, d.structure, d.target)),
    Pass(
        "lower_to_tensor_memory",
        lambda k, d: lower_to_tensor_memory(k, d.structure.jam, d.target),
        lambda k, d: d.structure.issuer,
    ),
    Pass("prefetch", lambda k, d: prefetch(k, d.structure.warps, d.target), lambda k, d: not d.structure.prefetch),
    Pass("chain_accumulators", lambda k, d: chain_accumulators(k, d.target), _has_dots),
    # The next three passes look at layouts.
    _REGISTER_LAYOUTS,
    Pass("skip_rescales", lambda k, d: skip_rescales(k), _has_dots),
    Pass("load_ahead", lambda k, d: load_ahead(k, d.structure, d.target)),
    Pass(
        "tma_epilogue", lambda k, d: tma_epilogue(k, d.structure.store_bytes, d.target.copy, d.structure.jam), _has_dots
    ),
    _REGISTER_LAYOUTS._replace(when=_has_dots),
    _SHARED_LAYOUTS,
    # A loader's layouts are inferred afresh after warp specialization, which would undo this.
    Pass("hoist_index_conversions", lambda k, d: hoist_index_conversions(k), lambda k, d: not _has_loader(k, d)),
)

# Reordering comes before the split into roles, so that all roles follow one deadlock-free order.
SPECIALIZE = (
    Pass("expand_pipelines", lambda k, d: expand_pipelines(k, d.orders, d.depths), lambda k, d: d.orders or d.depths),
    Pass(
        "multicast_loads",
        lambda k, d: multicast_loads(k, d.multicast),
        lambda k, d: d.multicast and (d.structure.pair or not d.minimal),
    ),
    Pass("warp_specialize", lambda k, d: warp_specialize(k, d.roles, d.producers), lambda k, d: len(d.roles) > 1),
    _REGISTER_LAYOUTS._replace(when=lambda k, d: len(d.roles) > 1),
    Pass("replicate", lambda k, d: replicate(k), lambda k, d: d.structure.replicas > 1),
    Pass("ping_pong", lambda k, d: ping_pong(k), _can_ping_pong),
    _SPLIT_LOOPS,
    _TRAVERSAL,
)

COMPLETE = (
    _WRAP_IN_ROLE,
    _TRAVERSAL,
    Pass("lower_async_copies", lambda k, d: lower_async_copies(k, None, d.target)),
    _REGISTER_LAYOUTS,
    _SHARED_LAYOUTS,
    Pass("budget_registers", lambda k, d: budget_registers(k, d.target), lambda k, d: not d.minimal),
    _SPLIT_LOOPS,
)

FINISH = (Pass("insert_sync", lambda k, d: insert_sync(k, d.target)),)

Observer = Callable[[str, float | None, KernelIR], object]
"""Takes a pass's name, its seconds or None if it did not apply, and the IR after it."""
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Report each pass that this thread runs, and check the IR after it."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def run(passes: Iterable[Pass], kernel: KernelIR, decisions: Decisions) -> KernelIR:
    for each in passes:
        before, seconds = kernel, None
        if each.when(kernel, decisions):
            start = time.perf_counter()
            kernel, seconds = each.run(kernel, decisions), time.perf_counter() - start
        if observer := _observer.get():
            observer(each.name, seconds, kernel)
            if kernel is not before:
                _check_after(each, kernel)
    return kernel


def _check_after(last: Pass, kernel: KernelIR) -> None:
    try:
        check(kernel)
    except Error as fault:
        culprit = Diagnostic(Code.INTERNAL, f"the pass `{last.name}` left invalid IR", kernel.location)
        raise Error([culprit, *fault.diagnostics]) from None
