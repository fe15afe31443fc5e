"""Reconvergence: an order of the steps under which diverged threads meet again.

The scheduler runs the threads whose step has the lowest rank. Ranks put a block after everything that leads to it, and
keep each loop in one piece, so threads wait where their paths join. The order of the text would not do: LLVM moves
cold blocks behind the code that follows them.
"""

from collections import defaultdict

from .program import EXIT, Step


def rank_steps(steps: list[Step]) -> tuple[list[int], dict[int, int], frozenset[int]]:
    """Each step's rank; for each loop header, a rank just past its loop; and the steps that branches lead to."""
    branches = {index: step.target for index, step in enumerate(steps) if step.target is not None}
    joins = frozenset(target for target in branches.values() if target != EXIT)
    starts = sorted({0, *joins, *(index + 1 for index in branches)} - {len(steps)})
    ends = dict(zip(starts, [*starts[1:], len(steps)], strict=True))
    successors: dict[int, list[int]] = {}
    for start, end in ends.items():
        last = steps[end - 1]
        successors[start] = [] if last.target is None or last.target == EXIT else [last.target]
        if last.target is None or last.guard is not None:
            successors[start].append(end)

    order = _reverse_postorder(successors)
    loops = _loops(successors, order)
    nest: dict[int, list[int]] = defaultdict(list)
    for header in sorted(loops, key=order.__getitem__):
        for block in loops[header]:
            nest[block].append(order[header])

    ranks, rank = [0] * len(steps), 0
    for block in sorted(order, key=lambda block: [*nest[block], order[block]]):
        for index in range(block, ends[block]):
            rank += 2
            # Threads with nothing left to do leave at once, so that no barrier waits for them.
            ranks[index] = 0 if steps[index].target == EXIT and steps[index].guard is None else rank
    loop_ends = {header: max(ranks[ends[block] - 1] for block in body) + 1 for header, body in loops.items()}
    return ranks, loop_ends, joins


def _reverse_postorder(successors: dict[int, list[int]]) -> dict[int, int]:
    finished, seen, stack = [], {0}, [(0, iter(successors[0]))]
    while stack:
        following = next((block for block in stack[-1][1] if block not in seen), None)
        if following is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(successors[following])))
    return {block: number for number, block in enumerate(reversed(finished))}


def _loops(successors: dict[int, list[int]], order: dict[int, int]) -> dict[int, set[int]]:
    predecessors: dict[int, list[int]] = defaultdict(list)
    for block in order:
        for following in successors[block]:
            predecessors[following].append(block)
    loops = {}
    for header, number in order.items():
        work = [block for block in predecessors[header] if order[block] >= number]
        if work:
            body = loops[header] = {header}
            while work:
                block = work.pop()
                if block not in body and order[block] > number:
                    body.add(block)
                    work += predecessors[block]
    return loops
