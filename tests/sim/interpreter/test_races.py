"""Races in global memory are reported under every seed, and what the language allows still runs."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tiledsl.diagnostics import Code, Error
from tiledsl.ir.text import parse_kernel
from tiledsl.sim.interpreter import dry_run, run

SEEDS = range(6)
SERIAL = """tile 1
kernel k(x: i32[N], y: i32[N], G: i64) {{
  flags = scratch(N, dtype=i32, zero=true)
  grid i in G {{
    one = cast(i + 1, dtype=i32)
    {}
  }}
}}"""
LAST = "store(x[i], one); if atomic(flags[0], 1, kind=add, {}) == 3 {{; store(y[span(0, size=4)], load(x[span(0, size=4)])); }}"  # noqa: E501
LOCK = (
    "while atomic_cas(flags[0], 0, 1, order={}) != 0 {{; }}; store(x[0], load(x[0]) + one); "
    "atomic(flags[0], 0, kind=exchange, order={})"
)
BYTES = "restride(x, N * 4, 1, dtype=u8)"
ALLOWED = {
    "own elements": ("store(x[i], load(x[i]) + one)", [1, 2, 3, 4]),
    "one value": ("store(x[0], 7); store(x[0], 7)", [7, 0, 0, 0]),
    "atomics": ("atomic(x[0], one, kind=add); store(y[i], load(x[1]))", [10, 0, 0, 0]),
    "masked off": ("store(x[0], one, i == 2)", [3, 0, 0, 0]),
    "duplicates in one store": ("store(x[broadcast(i, shape=[2])], iota(size=2, dtype=i32) * 0 + one)", [1, 2, 3, 4]),
    "bytes of one element": (f"store({BYTES}[i], 1)", [0x01010101, 0, 0, 0]),
    "a byte of the same word": (
        f"if i == 0 {{; store({BYTES}[1], 2); }} else {{; store(x[0], 513); }}",
        [513, 0, 0, 0],
    ),
    "the last arrival": (LAST.format("order=acq_rel"), [1, 2, 3, 4]),
    "a relaxed link in a release sequence": (
        LAST.format("order=acq_rel") + "; atomic(flags[0], 0, kind=or)",
        [1, 2, 3, 4],
    ),
    "a lock": (LOCK.format("acquire", "release"), [10, 0, 0, 0]),
    "a wait for an earlier ticket": (
        "t = atomic(flags[0], 1, kind=add); while atomic(flags[1], 0, kind=add, order=acquire) != t {; }; "
        "store(x[0], load(x[0]) + one); atomic(flags[1], 1, kind=add, order=release)",
        [10, 0, 0, 0],
    ),
    "a retried swap": (
        "while carry seen = 0_i32 {; yield atomic_cas(x[0], seen, seen + one) != seen; } do {; yield seen + 1; }",
        [10, 0, 0, 0],
    ),
    "a loop that counts in memory": ("while atomic(x[i], 1, kind=add) < 8 {; }", [9, 9, 9, 9]),
}
COLLISIONS = {
    "two values": "store(x[0], one)",
    "a sum": "store(x[0], load(x[0]) + 1)",
    "a neighbour": "store(x[i], load(x[i + 1]))",
    "one value, but read": "store(x[0], 0); if i == 1 {; store(y[0], load(x[0])); }",
    "one value, after another": "if i == 1 {; store(x[0], 5); }; store(x[0], 7)",
    "a store beside atomics": "if i == 1 {; store(x[0], 0); }; atomic(x[0], 0, kind=add)",
    "a load beside atomics": "atomic(x[0], 1, kind=add); if i == 1 {; store(y[0], load(x[0])); }",
    "positions from an atomic": "store(x[atomic(flags[0], 1, kind=add) // 2], one)",
    "windows": "store(window(x, 0 - i, N, axis=0)[i], one)",
    "a narrower view": f"if i == 0 {{; store({BYTES}[7], 1); }} else {{; store(x[i], 0); }}",
    "scratch": "store(flags[0], one)",
    "a relaxed arrival": LAST.format("order=relaxed"),
    "an arrival that only releases": LAST.format("order=release"),
    "an arrival that only acquires": LAST.format("order=acquire"),
    "an arrival within the block": LAST.format("order=acq_rel, scope=block"),
    "a store after the release": LAST.format("order=acq_rel") + "; store(x[i], 0)",
    "a relaxed lock": LOCK.format("relaxed", "release"),
    "a relaxed unlock": LOCK.format("acquire", "relaxed"),
    "a swap that fails": "store(x[i], one); atomic_cas(flags[0], 9, 1, order=release); "
    "if atomic(flags[1], 1, kind=add) == 3 {; atomic(flags[0], 0, kind=or, order=acquire); store(y[0], load(x[0])); }",
    "ordered only if 0 comes first": "if i == 0 {; store(x[0], 1); }; atomic(flags[0], 1, kind=add, order=acq_rel); "
    "if i == 1 {; store(y[0], load(x[0])); }",
}
SET = "atomic(flags[i], 1, kind=exchange, order=release)"
SPINS = {
    "on a later iteration": f"{SET}; if i == 0 {{; while atomic(flags[1], 0, kind=or, order=acquire) == 0 {{; }}; }}",
    "on an earlier one": f"{SET}; if i > 0 {{; while atomic(flags[i - 1], 0, kind=or) == 0 {{; }}; }}",
    "on any other": f"if i == 2 {{; while atomic(flags[0], 0, kind=or) == 0 {{; }}; }}; {SET.replace('[i]', '[0]')}",
    "on all": "atomic(flags[0], 1, kind=add); while atomic(flags[0], 0, kind=add) < 4 {; }",
    "with plain loads": "if i == 1 {; store(x[0], 1); }; while load(x[0]) == 0 {; }",
    "counting its tries": "n = while atomic(flags[0], 0, kind=or) == 0 carry n = 0 {; atomic(flags[1], 1, kind=add); "
    f"yield n + 1; }}; {SET}",
    "round several flags": "while atomic(flags[n], 0, kind=or) == 0 carry n = 0 {; yield (n + 1) % 3; }",
    "taking and giving back": "while atomic(flags[0], -1, kind=add) < 1 {; atomic(flags[0], 1, kind=add); }",
    "around a lock": f"while load(y[0]) == 0 {{; {LOCK.format('acquire', 'release')}; }}",
}


def serial(body, scheduled=False):
    """A token is enough to make the interpreter share the grid among blocks."""
    return parse_kernel(SERIAL.format(("ready(); " * scheduled + body).replace("; ", "\n")))


def arguments(count=4):
    return {"x": np.zeros(4, np.int32), "y": np.zeros(4, np.int32), "G": count}


def failure_of(kernel, given, seed=0):
    with pytest.raises(Error) as failure:
        run(kernel, given, seed=seed)
    return failure.value.diagnostics[0]


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", ALLOWED)
def test_what_iterations_may_share(name, scheduled):
    body, expected = ALLOWED[name]
    for seed in SEEDS:
        run(serial(body, scheduled), given := arguments(), seed=seed)
        assert given["x"].tolist() == expected


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", COLLISIONS)
def test_collisions(name, scheduled):
    kernel = serial(COLLISIONS[name], scheduled)
    assert {failure_of(kernel, arguments(), seed).code for seed in SEEDS} == {Code.OWNERSHIP}
    run(kernel, arguments(1))


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", SPINS)
def test_spins(name, scheduled):
    kernel = serial(SPINS[name], scheduled)
    loops = {op.location for op in kernel.body.walk() if op.name == "while"}
    for seed in SEEDS:
        found = failure_of(kernel, given := arguments(), seed)
        assert found.code == Code.DEADLOCK and found.location in loops and not given["x"].any()


def test_an_identical_argument_is_the_same_array():
    kernel, given = serial("store(x[i], load(y[i + 1]))"), arguments()
    run(kernel, given)
    assert failure_of(kernel, given | {"y": given["x"]}).code == Code.OWNERSHIP


@pytest.mark.parametrize("place", ["  grid i", "\n}"])
def test_a_load_outside_the_grid(place):
    before, _, after = SERIAL.format("store(x[i], one)").rpartition(place)
    kernel = parse_kernel(f"{before}\nload(x[0])\n{place}{after}")
    assert all("code outside the grid reads" in failure_of(kernel, arguments(2), seed).message for seed in SEEDS)
    run(kernel, arguments(1))


SCATTER = """tile 1
kernel k(x: bf16[4, 3] facts(), sources: i64[G], targets: i64[G, 2], values: bf16[G]) {
  grid i in G {
    load(x[load(sources[i]), 2])
    store(x[load(targets[i, span(0, size=2)]), span(1, size=2)], load(values[i]))
  }
}"""


def test_positions_from_memory_collide_as_defined():
    kernel, rng, outcomes = parse_kernel(SCATTER), np.random.default_rng(0), set()
    for seed in range(150):
        sources, targets = rng.integers(-6, 4, 3), rng.integers(-3, 4, (3, 2))
        values = rng.integers(1, 3, 3).astype(ml_dtypes.bfloat16)
        rows = {
            row
            for i, j in itertools.permutations(range(3), 2)
            for row in targets[i].clip(-1).tolist()
            if row == sources[j] or (row in targets[j] and values[i] != values[j])
        } - {-1}
        x = np.zeros((6, 8), values.dtype)[::2, ::-2].T
        given = {"x": x, "sources": sources, "targets": targets, "values": values}
        outcomes.add(bool(rows))
        if rows:
            assert any(f"`x[{row}, " in failure_of(kernel, given, seed).message for row in rows)
        else:
            run(kernel, given, seed=seed)
    assert outcomes == {False, True}


def test_a_collision_names_both_lines_and_the_element():
    given = {"x": np.zeros((4, 3), ml_dtypes.bfloat16), "values": np.ones(2, ml_dtypes.bfloat16)}
    given |= {"sources": np.array([-1, 3]), "targets": np.array([[0, 3], [1, 1]])}
    for seed in SEEDS:
        found = failure_of(parse_kernel(SCATTER), given, seed)
        assert found.message == "iteration [0] of the grid writes `x[3, 2]`, which iteration [1] reads"
        assert (found.line, found.related[0].location.line) == (5, 4)


def test_elements_far_apart_cost_no_memory():
    x = np.lib.stride_tricks.as_strided(np.zeros(1, np.int32), (4,), (1 << 36,))
    given = arguments() | {"x": x}
    assert "`x[0]`" in failure_of(serial("store(x[0], one)"), given).message


def test_a_dry_run_leaves_no_trace(capsys):
    kernel = serial('store(x[i], one); atomic(y[0], one, kind=add); store(x[i], 9); print(i, format="{}")')
    dry_run(kernel, given := arguments(), 0, None)
    assert not given["x"].any() and not given["y"].any() and not capsys.readouterr().out


ROLES = """tile 1
kernel k(x: i32[N], y: i32[N], G: i64) {{
  pipeline p[1](x: i32[2])
  flags = scratch(N, dtype=i32, zero=true)
  role first(warps=1) {{
    a = shared(dtype=i32, shape=[2])
    grid i in G {{
      n = span(i * 2, size=2)
      write(a, 5)
      {}
    }}
  }}
  role second(warps=1, replicas={}) {{
    grid i in G {{
      n = span(i * 2, size=2)
      {}
    }}
  }}
}}"""
SEND, RECEIVE, PUT, GET = "acquire(p); commit(p)", "wait(p); release(p)", "store(x[n], 1)", "store(y[n], load(x[n]))"
FILL, OUT = "t = copy_async(x[n], acquire(p).x); commit(p)", "t = copy_async(a, x[n])"
FLAG = "atomic(flags[i], 1, kind=or, order={0}, scope=block)"
POLL = "while atomic(flags[i], 0, kind=or, order={0}, scope=block) == 0 {{; }}"
BETWEEN_ROLES = {
    "a transfer": (f"{PUT}; {SEND}", 1, f"{RECEIVE}; {GET}", None),
    "a store after the commit": (f"{SEND}; {PUT}", 1, f"{RECEIVE}; {GET}", Code.RACE),
    "a load before the wait": (f"{PUT}; {SEND}", 1, f"{GET}; {RECEIVE}", Code.RACE),
    "a freed slot": (f"{SEND}; {SEND}; {PUT}", 1, f"{GET}; {RECEIVE}; {RECEIVE}", None),
    "a slot freed too soon": (f"{SEND}; {SEND}; {PUT}", 1, f"{RECEIVE}; {GET}; {RECEIVE}", Code.RACE),
    "a copy into the slot": (FILL, 1, f"{RECEIVE}; {PUT}", None),
    "the next iteration's copy": (f"for j in 2 {{; {FILL}; }}", 1, f"for j in 2 {{; {RECEIVE}; {PUT}; }}", Code.RACE),
    "the token of a copy into a slot": (f"{FILL}; await(t); {PUT}", 1, RECEIVE, Code.RACE),
    "an awaited store": (f"{OUT}; await(t); {SEND}", 1, f"{RECEIVE}; {GET}", None),
    "a running store": (f"{OUT}; {SEND}; await(t)", 1, f"{RECEIVE}; {GET}", Code.RACE),
    "two running stores": (f"{OUT}; await(copy_async(a, x[n]))", 1, "", Code.RACE),
    "two stores in turn": (f"{OUT}; await(t); await(copy_async(a, x[n]))", 1, "", None),
    "a running store and an addition": (f"{OUT}; await(copy_async(a, x[n], add=true))", 1, "", Code.RACE),
    "two running additions": ("copy_async(a, x[n], add=true); await(copy_async(a, x[n], add=true))", 1, "", None),
    "a running load": (f"t = copy_async(x[n], a); {PUT}; await(t)", 1, "", Code.RACE),
    "replicas": ("", 2, PUT, Code.RACE),
    "replicas in turn": ("", 3, "take_turn(); store(x[n], load(x[n]) + 1); pass_turn()", None),
    "a flag": (f"{PUT}; {FLAG.format('release')}", 2, f"{POLL.format('acquire')}; load(x[n])", None),
    "a relaxed flag": (f"{PUT}; {FLAG.format('relaxed')}", 1, f"{POLL.format('acquire')}; {GET}", Code.RACE),
    "a flag that is set too late": (
        f"{SEND}; {SEND}; {FLAG.format('release')}",
        1,
        f"{POLL.format('acquire')}; {RECEIVE}; {RECEIVE}",
        Code.DEADLOCK,
    ),
    "both spin": (POLL.format("acquire"), 2, POLL.format("acquire"), Code.DEADLOCK),
    "a transfer orders no iterations": (
        f"{SEND}; {SEND}; if i == 1 {{; load(x[0]); }}",
        1,
        f"{PUT}; {RECEIVE}; {RECEIVE}",
        Code.OWNERSHIP,
    ),
}


@pytest.mark.parametrize("name", BETWEEN_ROLES)
def test_roles_and_running_copies(name):
    *parts, code = BETWEEN_ROLES[name]
    kernel = parse_kernel(ROLES.format(*parts).replace("; ", "\n"))
    for seed, blocks in itertools.product(SEEDS, (1, 2)):
        try:
            run(kernel, arguments(2), seed=seed, blocks=blocks)
            found = None
        except Error as failure:
            found = failure.diagnostics[0].code
        assert found == code


CLUSTER = """tile 1
kernel k(x: i32[N], y: i32[N], G: i64) {{
  traversal(order=[0, 1], cluster=2)
  grid i in G, part in 2 {{
    {}
  }}
}}"""


def test_the_blocks_of_a_cluster_are_ordered_where_they_meet():
    steps = ["load(x[i])", "cluster_reduce(iota(size=2, dtype=i32), kind=add)", "store(x[i], 3)"]
    for seed in SEEDS:
        run(parse_kernel(CLUSTER.format("\n".join(steps))), given := arguments(), seed=seed)
        assert given["x"].tolist() == [3] * 4
        late = parse_kernel(CLUSTER.format("\n".join([steps[1], steps[0], steps[2]])))
        assert failure_of(late, arguments(), seed).code == Code.RACE
