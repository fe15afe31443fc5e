"""A role's own accesses to the global memory that one of its running copies reads or writes."""

import pytest

import tiledsl as tile
from tests.verifier.kernels import check
from tests.verifier.test_ownership import assert_replays
from tiledsl.diagnostics import Code

KERNEL = """tile 1
kernel k(x: f32[M, N], y: f32[M, N]) {{
  pipeline p[2](x: f32[4])
  role only(warps=1) {{
    buffer = shared(dtype=f32, shape=[4])
    grid m in M {{
      write(buffer, 1.0)
      n = span(0, size=4)
      {}
    }}
  }}
}}"""
STORE, READ_BACK = "t = copy_async(buffer, x[m, n])", "store(y[m, n], load(x[m, n]))"
FILL, DRAIN = "copy_async(x[m, n], acquire(p).x); commit(p)", "read(wait(p).x); release(p)"
ADVANCING = "u = for i in N carry s = ready() {{; yield copy_async(buffer, x[m, span(i * {}, size=4)]); }}; await(u)"
CASES = {
    "a store is read back early": (f"{STORE}; {READ_BACK}; await(t)", "refuted"),
    "a store is read back in time": (f"{STORE}; await(t); {READ_BACK}", "proved"),
    "other elements are read": (f"{STORE}; store(y[m, 0], load(x[m, 4])); await(t)", "proved"),
    "a later store is awaited": (f"{STORE}; await(copy_async(buffer, y[m, n])); {READ_BACK}", "proved"),
    "a load's source is overwritten": ("t = copy_async(x[m, n], buffer); store(x[m, 0], 0.0); await(t)", "refuted"),
    "a slot's source is overwritten": (f"{FILL}; store(x[m, 0], 0.0); {DRAIN}", "refuted"),
    "a slot is waited for": (f"{FILL}; {DRAIN}; store(x[m, 0], 0.0)", "proved"),
    "awaited on one path": (f"{STORE}; if N < 9 {{; await(t); }}; {READ_BACK}; await(t)", "refuted"),
    "awaited unless the row is huge": (f"{STORE}; if N < 100000 {{; await(t); }}; {READ_BACK}; await(t)", "unknown"),
    "awaited in the next iteration": (
        f"u = for i in 3 carry s = ready() {{; await(s); {READ_BACK}; {STORE}; yield t; }}; await(u)",
        "proved",
    ),
    "awaited late in the next iteration": (
        f"u = for i in 3 carry s = ready() {{; {READ_BACK}; await(s); {STORE}; yield t; }}; await(u)",
        "refuted",
    ),
    "two stores": (f"{STORE}; await(copy_async(buffer, x[m, span(3, size=4)]))", "refuted"),
    "two stores in turn": (f"{STORE}; await(t); await(copy_async(buffer, x[m, n]))", "proved"),
    "a store and an addition": (f"{STORE}; await(copy_async(buffer, x[m, n], add=true))", "refuted"),
    "an addition and a store": ("copy_async(buffer, x[m, n], add=true); await(copy_async(buffer, x[m, n]))", "refuted"),
    "one store in every iteration": (f"u = for i in 3 carry s = ready() {{; {STORE}; yield t; }}; await(u)", "refuted"),
    "stores that advance too little": (ADVANCING.format(3), "refuted"),
    "the token of a copy into a slot": (
        f"await(copy_async(x[m, n], acquire(p).x)); commit(p); store(x[m, 0], 0.0); {DRAIN}",
        "refuted",
    ),
}


def test_the_compiler_refuses_a_refuted_copy():
    with pytest.raises(tile.Error, match="while a copy still writes it"):
        tile.parse(KERNEL.format(f"{STORE}\n{READ_BACK}\nawait(t)")).compile()


def test_stores_that_advance_may_run_together():
    assert check(KERNEL.format(ADVANCING.format(4).replace("; ", "\n")))[1].verdict == "proved"


def test_stores_meet_through_identical_parameters():
    text = KERNEL.format(f"{STORE}\nawait(copy_async(buffer, y[m, n]))")
    assert check(text)[1].verdict == "proved"
    assert check(text.replace("y: f32[M, N]", "y: f32[M, N] facts(same_as=x)"))[1].verdict == "refuted"


def test_a_copy_can_break_ownership():
    kernel, report = check(KERNEL.format("write(buffer, load(y[m, n]))\nawait(copy_async(buffer, x[0, n]))"))
    assert_replays(kernel, report["ownership"], Code.OWNERSHIP)


@pytest.mark.parametrize("name", CASES)
def test_running_copies(name):
    body, verdict = CASES[name]
    kernel, report = check(KERNEL.format(body.replace("; ", "\n")))
    assert report["running copies"].verdict == report.verdict == verdict
    if verdict == "refuted":
        assert_replays(kernel, report["running copies"], Code.RACE)
