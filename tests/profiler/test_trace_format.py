"""Traces keep the format's rules, and the check of those rules finds what breaks them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.profiler.test_log import SITES, STEPS, tracks_of
from tests.profiler.trace_format import read_trace
from tiledsl.profiler.trace import trace_events


def read(events):
    return read_trace(json.dumps({"traceEvents": list(events), "displayTimeUnit": "ns"}))


@pytest.mark.parametrize("hertz", [1.98e9, 1.755e9, 0.345e9])
def test_rounding_never_makes_slices_overlap(hertz):
    sites = [2, *[3, 4] * 500, 5]
    steps = list(zip(sites, np.random.default_rng(0).integers(2, 5000, len(sites)).tolist(), strict=True))
    (slices,) = read(trace_events(tracks_of(steps, 2**32 - 450, len(steps)), SITES, hertz)).values()
    assert [depth for depth, *_ in slices] == [0, *[0, 1, 1] * 500, 0]


def test_blocks_that_recorded_unequal_numbers_of_roles():
    (track,) = tracks_of(STEPS)
    places = [(0, "a"), (0, "b"), (1, "a"), (2, "a")]
    tracks = [replace(track, name=name, start=track.start._replace(block=block)) for block, name in places]
    assert list(read(trace_events(tracks, SITES, 2e9))) == [(f"block {block}", name) for block, name in places]


@pytest.mark.parametrize(
    "damage", [{"dur": 0.201}, {"dur": -1}, {"ts": float("nan")}, {"pid": 0}, {"pid": 9}, {"ph": "B"}], ids=str
)
def test_the_check_refuses(damage):
    events = list(trace_events(tracks_of(STEPS), SITES, 2e9))
    events[4] |= damage
    with pytest.raises(AssertionError):
        read(events)
