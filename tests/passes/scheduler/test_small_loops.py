"""Loops whose tiles are so small that the model counts no registers for them."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tests.fuzz.plans import random_plan


@tile.kernel
def weighted(q, k, v, out, read_again: tile.Const[bool]):
    for _ in tile.grid(1):
        queries, acc = q[0:8, 0:8], tile.zeros((8, 8), tile.float32)
        mass = tile.zeros((8, 1), tile.float32)
        for n in tile.tiles(k.shape[0], 8):
            weights = (queries @ k[n, 0:8].T).astype(tile.bfloat16)
            acc += weights @ v[n, 0:8]
            if read_again:
                mass += tile.sum(weights, axis=1, keepdims=True)
        out[0:8, 0:8] = acc + mass


@pytest.mark.parametrize("read_again", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_register_operand_is_left_alone_while_its_dot_runs(seed, read_again):
    """Whether a fault shows depends on the order of the steps, so they are shuffled into other legal orders."""
    q, k, v = (place(integers((rows, 8), bfloat16, seed=n)) for n, rows in enumerate((8, 40, 40)))
    arguments = q, k, v, (out := blank((8, 8), np.float32)), read_again
    plan = random_plan(weighted, arguments, seed, ["times"] if seed else [])
    weighted.with_options(backend="emulator", plan=plan)(*arguments)
    scores = q.astype(float) @ k.astype(float).T
    assert_holds(out, scores @ v.astype(float) + scores.sum(1, keepdims=True) * read_again)


def test_a_loop_with_a_dot_and_no_large_tile_is_pipelined(backend):
    @tile.kernel
    def thin(a, b, out):
        for _ in tile.grid(1):
            for m in tile.tiles(a.shape[0], 64):
                out[m, 0:8] = a[m, 0:16] @ b[0:16, 0:8]

    a, b = (place(integers(shape, np.float16)) for shape in [(200, 16), (16, 8)])
    backend.run(thin, a, b, out := blank((200, 8), np.float32))
    assert_holds(out, a.astype(float) @ b.astype(float))
    assert len(thin.compile(a, b, out).plan.loops) == 1


def test_no_plan_may_read_a_register_operand_while_its_dot_runs():
    arguments = "bf16[8,8]", "bf16[N,8]", "bf16[N,8]", "f32[8,8]", True
    plan = weighted.compile(*arguments).plan
    steps = plan.loops[0].steps
    issued = next(step.time for step in steps if "issue acc" in step.label)
    moved = tuple(replace(step, time=issued + 1) if "cast, add" in step.label else step for step in steps)
    with pytest.raises(tile.Error, match=r"`cast, add` must come after `(await|retire) acc"):
        weighted.with_options(plan=replace(plan, loops=(replace(plan.loops[0], steps=moved),))).compile(*arguments)
