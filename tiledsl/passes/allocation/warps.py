"""Which warps of a block each role takes, and how the register file is shared among them."""

from __future__ import annotations

from collections.abc import Sequence

from tiledsl.diagnostics import Code, error
from tiledsl.integers import round_up
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import is_issuer
from tiledsl.targets import WARP, WARPGROUP, Target


def joins_warpgroup(before: Op, role: Op) -> bool:
    return before.attrs["warps"] * before.attrs["replicas"] < WARPGROUP and is_issuer(role) and not is_issuer(before)


def warp_ranges(kernel: KernelIR) -> dict[Op, range]:
    """Where there are several roles, each takes whole warpgroups, as wgmma and `setmaxnreg` need. Extra warps exit.

    An issuer takes the last warp of the role before it, if that one is extra and has its register budget.
    """
    ranges, first, roles = dict[Op, range](), 0, kernel.roles
    padded = len(roles) > 1 or any(role.attrs["registers"] for role in roles)
    for before, role in zip([None, *roles], roles, strict=False):
        if before and joins_warpgroup(before, role) and before.attrs["registers"] == role.attrs["registers"]:
            ranges[before], ranges[role] = ranges[before][:-1], ranges[before][-1:]
            continue
        warps = round_up(role.attrs["warps"] * role.attrs["replicas"], WARPGROUP if padded else 1)
        ranges[role] = range(first, first + warps)
        first += warps
    return ranges


def even_share(warps: int, resident: int, target: Target) -> int:
    """The most registers that each thread can be launched with. Each quarter of an SM has its own register file."""
    threads, file = round_up(warps * max(resident, 1), WARPGROUP) * WARP, target.registers
    return min(file.size // threads // file.step * file.step, file.per_thread)


def launch_registers(kernel: KernelIR, target: Target) -> int:
    warps = sum(map(len, warp_ranges(kernel).values()))
    return even_share(warps or 1, kernel.traversal.resident if kernel.traversal else 0, target)


def share_registers(warps: Sequence[int], fixed: Sequence[int], resident: int, target: Target) -> list[int]:
    """`setmaxnreg` budgets: each role's `fixed` one, and the rest for those with 0. All 0 if that gains nothing."""
    sizes = [round_up(count, WARPGROUP) for count in warps]
    launched = even_share(sum(sizes), resident, target)
    flexible = sum(size for size, need in zip(sizes, fixed, strict=True) if not need)
    spare = launched * sum(sizes) - sum(size * need for size, need in zip(sizes, fixed, strict=True))
    most = min(spare // max(flexible, 1), 256) // target.registers.step * target.registers.step
    if launched == target.registers.per_thread or most <= launched or not (flexible and target.features.setmaxnreg):
        return [0] * len(warps)
    return [need or most for need in fixed]


def check_warps(kernel: KernelIR, target: Target) -> None:
    ranges, least, step = warp_ranges(kernel), target.registers.least, target.registers.step
    warps, launched = sum(map(len, ranges.values())), launch_registers(kernel, target)
    if warps > target.max_warps:
        message = f"the roles take {warps} warps, in whole warpgroups, and a block has at most {target.max_warps}"
        raise error(Code.WARPS, message, kernel.roles[-1].location)
    teams = sum(role.attrs["replicas"] for role in ranges if role.attrs["warps"] > 1)
    if teams >= target.named_barriers:
        message = f"{teams} roles and replicas each need a barrier, and a block has {target.named_barriers - 1} to give"
        raise error(Code.WARPS, message, kernel.roles[-1].location)
    for role in ranges:
        registers = role.attrs["registers"]
        if registers and (registers % step or not least <= registers <= 256):
            message = f"a role's registers must be a multiple of {step} from {least} to 256"
            raise error(Code.REGISTERS, f"{message}, found {registers}", role.location)
    asked = sum((role.attrs["registers"] or launched) * len(own) for role, own in ranges.items()) * WARP
    if asked > launched * warps * WARP and target.features.setmaxnreg:
        message = f"the roles ask for {asked} registers, and the block is launched with {launched * warps * WARP}"
        raise error(Code.REGISTERS, message, kernel.roles[-1].location, "lower one role's `registers`")
