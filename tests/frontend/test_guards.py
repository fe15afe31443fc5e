import random

import numpy as np
import pytest

import tiledsl as tile
from tests.frontend.described import array, traced
from tiledsl.frontend import function_from_source

MODULE = """
import functools, types, numpy
SCALE, UNUSED, TABLE, WEIGHTS = 2, 0, {{"a": [1, 2]}}, numpy.ones(3, "float32")
settings = types.ModuleType("settings")
settings.offset = 1

class Config:
    shift = 1
    def __init__(self):
        self.gain = self.other = 1
    @property
    def scaled(self):
        return self.gain * SCALE
    def __mul__(self, factor):
        return SCALE * factor

class Slotted:
    __slots__ = ("gain",)

config, slotted = Config(), Slotted()
slotted.gain = 1

def plain():
    return SCALE

@tile.function
def marked(owner):
    return owner.gain + plain()

def counter():
    count = 1
    def read():
        return count
    def bump():
        nonlocal count
        count += 1
    return read, bump

read, bump = counter()
partial = functools.partial(marked, config)

def kernel(x, constant):
    for i in tile.grid(1):
        x[i] = {}
"""

CHANGES = [
    ("SCALE", "SCALE = 3"),
    ("SCALE", "del SCALE"),
    ("plain()", "SCALE = 3"),
    ("plain()", "def plain(): return 5"),
    ("plain()", "plain.__code__ = (lambda: 5).__code__"),
    ("marked(config)", "SCALE = 3"),
    ("marked(config)", "config.gain = 3"),
    ("partial()", "config.gain = 3"),
    ("constant()", "SCALE = 3"),
    ("config.scaled", "config.gain = 3"),
    ("config * 2", "SCALE = 3"),
    ("config.shift", "Config.shift = 3"),
    ("config.shift", "config.shift = 3"),
    ("getattr(config, 'gain')", "config.gain = 3"),
    ("slotted.gain", "slotted.gain = 3"),
    ("settings.offset", "settings.offset = 3"),
    ("TABLE['a'][1]", "TABLE['a'][1] = 3"),
    ("len(TABLE)", "TABLE['b'] = 3"),
    ("WEIGHTS[1]", "WEIGHTS[1] = 3"),
    ("read()", "bump()"),
    ("abs(-1)", "abs = float"),
]


@pytest.mark.parametrize(("expression", "change"), CHANGES)
def test_a_change_to_what_was_read_is_noticed(expression, change):
    kernel = function_from_source(MODULE.format(expression))
    namespace = kernel.__globals__
    guards = traced(kernel, x=array("N"), constant=namespace["plain"] if "constant" in expression else None).guards
    exec("UNUSED += 1; config.other += 1", namespace)
    assert guards.hold()
    exec(change, namespace)
    assert not guards.hold()


@pytest.mark.parametrize("state", [np.zeros(1 << 20), random.Random(0), iter([1]), np.random.default_rng(0)])
def test_what_cannot_be_guarded_is_refused(state):
    def kernel(x):
        assert state is not None

    with pytest.raises(tile.Error, match=r"(?s)`state` is a mutable.*tile\.Const"):
        traced(kernel, x=array("N"))
