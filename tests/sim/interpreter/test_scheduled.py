"""Scheduled IR in the interpreter: right schedules give NumPy's result, and broken ones an error at their line."""

import numpy as np
import pytest

from tiledsl.diagnostics import Code, Error
from tiledsl.ir.text import parse_kernel
from tiledsl.sim.interpreter import run

SEEDS = range(6)

MATMUL = """tile 1
kernel matmul(a: f16[M, K], b: f16[K, 8], c: f32[M, 8]) {
  pipeline ab[3](a: f16[4, 2], b: f16[2, 8])
  tiles = cdiv(M, 4)
  n = span(0, size=8)
  role loader(warps=1) {
    grid i in tiles {
      row = mul(i, 4)
      m = span(row, size=4)
      for start in range(0, K, 2) {
        k = span(start, size=2)
        empty = acquire(ab)
        copy_async(a[m, k], empty.a)
        copy_async(b[k, n], empty.b)
        commit(ab)
      }
    }
  }
  role math(warps=4) {
    staging = shared(dtype=f32, shape=[4, 8])
    idle = ready()
    last = grid i in tiles carry stored = idle {
      zero = broadcast(0.0_f32, shape=[4, 8])
      first = ready(zero)
      sum = for column in range(0, K, 2) carry acc = first {
        slot = wait(ab)
        pending = dot_async(slot.a, slot.b, acc)
        later = gt(column, 0)
        if later {
          retire(acc)
          release(ab) # the last iteration's
        }
        yield pending
      }
      product = await(sum)
      any = gt(K, 0)
      if any {
        release(ab) # the final one
      }
      await(stored)
      write(staging, product)
      row = mul(i, 4)
      m = span(row, size=4)
      token = copy_async(staging, c[m, n])
      yield token
    }
    await(last)
  }
}
"""

# Two writers each fill half of a slot, and two readers each take all of it.
HALVES = """tile 1
kernel halves(x: i64[M, 4], y: i64[2, M, 4]) {
  pipeline rows[2](row: i64[4])
  role left(warps=1) {
    grid i in M {
      slot = acquire(rows)
      low = view(slot.row, starts=[0], shape=[2])
      s = span(0, size=2)
      copy_async(x[i, s], low)
      commit(rows)
    }
  }
  role right(warps=1) {
    grid i in M {
      slot = acquire(rows)
      high = view(slot.row, starts=[2], shape=[2])
      s = span(2, size=2)
      t = load(x[i, s])
      write(high, t)
      commit(rows)
    }
  }
  all = span(0, size=4)
  role first(warps=1) {
    grid i in M {
      slot = wait(rows)
      mine = read(slot.row)
      release(rows)
      store(y[0, i, all], mine)
    }
  }
  role second(warps=1) {
    grid j in M {
      slot = wait(rows)
      sent = copy_async(slot.row, y[1, j, all])
      await(sent)
      release(rows)
    }
  }
}
"""

ONE_ROLE = """tile 1
kernel relay(x: i64[M, 4], y: i64[2, M, 4]) {
  all = span(0, size=4)
  grid i in M {
    buffer = shared(dtype=i64, shape=[4])
    loaded = copy_async(x[i, all], buffer)
    await(loaded)
    one = copy_async(buffer, y[0, i, all])
    two = copy_async(buffer, y[1, i, all])
    await(two)
  }
}
"""


def multiply(text, M=38, K=10, **options):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(np.float16) for shape in [(M, K), (K, 8)])
    c = np.full((M, 8), np.nan, np.float32)
    run(parse_kernel(text), {"a": a, "b": b, "c": c}, **options)
    return c, a @ b


def duplicate(text, **options):
    x, y = np.arange(44).reshape(11, 4), np.full((2, 11, 4), -1)
    run(parse_kernel(text), {"x": x, "y": y}, **options)
    return y, np.stack([x, x])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("M", "K"), [(38, 10), (38, 0), (0, 4), (1, 1)])
@pytest.mark.parametrize("blocks", [None, 1, 100])
def test_pipelined_matmul(M, K, blocks, seed):
    np.testing.assert_array_equal(*multiply(MATMUL, M, K, seed=seed, blocks=blocks))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("text", [HALVES, ONE_ROLE], ids=["several writers and readers", "one role"])
def test_copies(text, seed):
    np.testing.assert_array_equal(*duplicate(text, seed=seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_copy_that_adds(seed):
    y, (x, _) = duplicate(ONE_ROLE.replace("y[1, i, all]", "y[1, 0, all], add=true"), seed=seed)
    np.testing.assert_array_equal(y[1, 0], x.sum(0) - 1)


def test_a_line_outside_the_grid_is_printed_once(capsys):
    multiply(MATMUL.replace("tiles = cdiv(M, 4)", 'tiles = cdiv(M, 4)\nprint(tiles, format="{} tiles")'))
    assert capsys.readouterr().out == "10 tiles\n"


# The kernel, what to replace in it and with what, and then the error's code, its line and its related line.
MISTAKES = {
    "too shallow": (MATMUL, "ab[3]", "ab[1]", Code.DEADLOCK, "acquire(ab)", "wait(ab)"),
    "no release": (MATMUL, "release(ab) # the last", "# the last", Code.DEADLOCK, "acquire(ab)", "wait(ab)"),
    "no commit": (MATMUL, "commit(ab)", "", Code.DEADLOCK, "acquire(ab)", "wait(ab)"),
    "no retire": (MATMUL, "retire(acc)", "", Code.RACE, "the last iteration's", "dot_async"),
    "extra release": (MATMUL, "gt(column, 0)", "ge(column, 0)", Code.RACE, "the last iteration's", "dot_async"),
    "release of nothing": (MATMUL, "await(stored)", "release(ab) # again", Code.PROTOCOL, "# again", None),
    "early commit": (MATMUL, "copy_async(b[", "commit(ab) # early\ncopy_async(b[", Code.PROTOCOL, "empty.b", "# early"),
    "early release": (
        MATMUL,
        "pending = dot",
        "release(ab) # early\npending = dot",
        Code.PROTOCOL,
        "dot_async",
        "# early",
    ),
    "a field left out": (MATMUL, "copy_async(b[k, n], empty.b)", "", Code.UNWRITTEN, "dot_async", "pipeline ab"),
    "staging overwritten": (MATMUL, "await(stored)", "", Code.RACE, "write(staging", "token ="),
    "exit during a store": (MATMUL, "await(last)", "", Code.PROTOCOL, "token =", None),
    "a reader writes": (
        HALVES,
        "mine = read",
        "write(slot.row, 0)\nmine = read",
        Code.PROTOCOL,
        "row, 0)",
        "wait(rows)",
    ),
    "release during a store": (
        HALVES,
        "await(sent)\n      release(rows)",
        "release(rows) #!",
        Code.RACE,
        "#!",
        "sent =",
    ),
    "load not awaited": (ONE_ROLE, "await(loaded)", "", Code.RACE, "one =", "loaded ="),
    "only the first store awaited": (ONE_ROLE, "await(two)", "await(one)", Code.RACE, "loaded =", "two ="),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_reported_under_every_seed(mistake):
    text, old, new, code, at, related = MISTAKES[mistake]
    assert text.count(old) == 1
    broken = text.replace(old, new)
    lines = broken.splitlines()
    for seed in SEEDS:
        with pytest.raises(Error) as raised:
            (multiply if text is MATMUL else duplicate)(broken, seed=seed, blocks=1)
        (diagnostic,) = raised.value.diagnostics
        if diagnostic.code == Code.UNWRITTEN and mistake == "early commit":
            continue  # The reader got there before the writer's late copy.
        assert diagnostic.code == code
        assert at in lines[diagnostic.line - 1]
        assert [related in lines[note.location.line - 1] for note in diagnostic.related] == [True] * bool(related)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("starts=[2]", "starts=[1]", "two roles write|a copy still writes"), ("j in M", "j in 3", "must be the same")],
)
def test_roles_that_disagree(old, new, message):
    with pytest.raises(Error, match=message):
        duplicate(HALVES.replace(old, new))
