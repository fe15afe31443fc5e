"""From a log that is written out here to times, rows and a trace."""

import numpy as np
import pytest

from tiledsl.diagnostics import Location
from tiledsl.ir.text import parse_kernel
from tiledsl.passes.plan import LoopPlan, Plan
from tiledsl.profiler.log import read_tracks
from tiledsl.profiler.sites import Instrumented, Loop, Site
from tiledsl.profiler.summary import summarise
from tiledsl.profiler.trace import trace_events

KERNEL = parse_kernel("tile 1\nkernel k() {\nrole math(warps=4) {\n}\n}")
LOOP = Loop("for", Location("k.py", 7))
SITES = {
    2: Site("math", "work", "set-up", None, (), False),
    3: Site("math", "wait", "wait q", Location("k.py", 8), (LOOP,), True),
    4: Site("math", "work", "issue acc", Location("k.py", 9), (LOOP,), False),
    5: Site("math", "store", "store c", Location("k.py", 10), (), False),
}
PLAN = Plan(None, (), (), (LoopPlan(0, 7, 128, 128, "tensor cores", "optimal", 1, ()),), None)
STEPS = [(2, 100), (3, 300), (4, 100), (3, 100), (4, 100), (5, 300)]


def tracks_of(steps, first_cycle=0, room=16):
    now, records = first_cycle, []
    for site, cycles in steps:
        records.append(site << 32 | now % 2**32)
        now += cycles
    words = [first_cycle, 5000, 0, 3, now, 6000, len(records), 3, *(records + [0] * room)[:room]]
    log = np.array([words, [0] * len(words)], np.uint64)
    return list(read_tracks(log, Instrumented(KERNEL, SITES, (2, 1, len(words)))))


@pytest.mark.parametrize("first_cycle", [0, 2**32 - 1, 7 * 2**32 - 450, 2**63 + 2**32 - 999])
def test_rows_do_not_depend_on_where_the_counter_wraps(first_cycle):
    (role,) = summarise(tracks_of(STEPS, first_cycle), SITES, PLAN)
    assert [(row.label, row.depth, row.count, row.cycles, row.share, row.planned_cycles) for row in role.rows] == [
        ("set-up", 0, 1, 100, 0.1, None),
        ("iteration of `for`", 0, 2, 300, 0.6, 128),
        ("wait q", 1, 2, 200, 0.4, None),
        ("issue acc", 1, 2, 100, 0.2, None),
        ("store c", 0, 1, 300, 0.3, None),
    ]
    assert (role.cycles, role.waiting) == (1000, 0.4)


def test_a_role_may_outlast_the_counter():
    (track,) = tracks_of([(2, 3 * 2**30)] * 4)
    assert track.times.tolist() == [n * 3 * 2**30 for n in range(5)]


def test_an_iteration_whose_end_was_dropped_is_not_counted():
    (track,) = tracks_of(STEPS, room=5)
    assert track.dropped == 2
    assert [times.tolist() for times in track.iterations(LOOP, SITES)] == [[100], [500]]


def test_the_trace_nests_sites_in_iterations():
    process, thread, *spans = trace_events(tracks_of(STEPS, 2**32 - 450), SITES, hertz=2e9)
    assert (process["args"], thread["args"]) == ({"name": "block 3"}, {"name": "math"})
    assert {(span["pid"], span["tid"], span["ph"]) for span in spans} == {(process["pid"], thread["tid"], "X")}
    assert [(span["name"], span["ts"], span["dur"]) for span in spans] == [
        ("set-up", 0, 0.05),
        ("iteration of `for`", 0.05, 0.2),
        ("wait q", 0.05, 0.15),
        ("issue acc", 0.2, 0.05),
        ("iteration of `for`", 0.25, 0.1),
        ("wait q", 0.25, 0.05),
        ("issue acc", 0.3, 0.05),
        ("store c", 0.35, 0.15),
    ]
