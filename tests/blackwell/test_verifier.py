"""Mistakes with tensor memory are refused at their line."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.diagnostics import Code

TEXT = """tile 1
kernel k(a: f16[M, K], b: f16[K, 32], c: f32[M, 32]) {
  traversal(order=[0], resident=1)
  require(K > 0, message="K > 0")
  pipeline ab[2](a: f16[128, 16], b: f16[16, 32])
  pipeline sums[2](c: tensor f32[128, 32])
  role loader(warps=1) {
    grid m in tiles(M, 128) {
      for k in tiles(K, 16) {
        slot = acquire(ab)
        copy_async(a[m, k], slot.a)
        copy_async(b[k, span(0, size=32)], slot.b)
        commit(ab)
      }
    }
  }
  role issuer(warps=1) {
    grid m in tiles(M, 128) {
      acc = acquire(sums)
      for k in range(0, K, 16) {
        slot = wait(ab)
        dot_into(slot.a, slot.b, acc.c, k > 0)
        release(ab)
      }
      commit(sums)
    }
  }
  role epilogue(warps=4) {
    grid m in tiles(M, 128) {
      acc = wait(sums)
      total = read(acc.c)
      release(sums)
      store(c[m, span(0, size=32)], total)
    }
  }
}
"""


@pytest.mark.parametrize("backend", ["interpreter", "scheduled", "emulator"])
def test_the_text_is_right(backend):
    a, b, c = place(integers((700, 56), "f2")), place(integers((56, 32), "f2")), blank((700, 32), np.float32)
    tile.parse(TEXT, arch="sm_100", backend=backend)(a, b, c)
    assert_holds(c, a.astype(float) @ b.astype(float))


def swapped(first, second, indent=6):
    return f"{first}\n{' ' * indent}{second}", f"{second}\n{' ' * indent}{first}"


MISTAKES = {
    "capacity": ("sums[2]", "sums[17]", "pipeline sums", "needs 544 columns of tensor memory"),
    "shared capacity": ("resident=1", "resident=9", "pipeline sums", "9 resident blocks"),
    "too few lanes": ("epilogue(warps=4)", "epilogue(warps=2)", "read(acc.c)", "only 32 of tensor memory's 128 lanes"),
    "many issuers": ("issuer(warps=1)", "issuer(warps=4)", "dot_into", "a role of one warp"),
    "stale sums": ("k > 0", "true", "dot_into", "has not been written"),
    "no dot": ('  require(K > 0, message="K > 0")\n', "", "read(acc.c)", "has not been written"),
    "read too late": (*swapped("total = read(acc.c)", "release(sums)"), "read(acc.c)", "after `release`"),
    "dot too late": (
        *swapped("dot_into(slot.a, slot.b, acc.c, k > 0)", "release(ab)", 8),
        "dot_into",
        "after `release`",
    ),
    "sums in shared memory": ("tensor f32", "f32", "dot_into", "tensor memory"),
    "a pair of one": ("resident=1", "resident=1, pair=true", "grid", "needs `cluster=2`"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_at_its_line(name):
    old, new, place, words = MISTAKES[name]
    with pytest.raises(tile.Error) as caught:
        tile.parse(text := TEXT.replace(old, new), arch="sm_100").compile()
    first = caught.value.diagnostics[0]
    assert words in first.message and place in text.split("\n")[first.line - 1]


@pytest.mark.parametrize("arch", ["sm_90", "sm_120"])
def test_a_target_without_tensor_memory_refuses_it(arch):
    with pytest.raises(tile.Error, match="has no tensor memory") as caught:
        tile.parse(TEXT, arch=arch).compile()
    assert caught.value.diagnostics[0].code == Code.ARCHITECTURE
