"""Ownership of global memory, races between roles, multicast, and resources."""

import pytest

from tests.verifier.kernels import changed, check
from tiledsl.diagnostics import Code, Error
from tiledsl.verifier import verify_protocol
from tiledsl.verifier.counterexamples import replay

SERIAL = "tile 1\nkernel k(x: f32[M, N], y: f32[M, N], ids: i64[M], H: i64) {{\ngrid {} {{\n{}\n}}\n}}"
TILES = "m in tiles(M, 4), n in tiles(N, 4)"
OWNERSHIP = {
    "tiles": (TILES, "store(y[m, n], load(x[m, n]))", "proved"),
    "in place": (TILES, "store(y[m, n], load(y[m, n]) + 1.0)", "proved"),
    "a loop over a row": ("m in M", "for n in tiles(N, 4) {\nstore(y[m, n], 1.0)\n}", "proved"),
    "a loop within a tile": ("m in M", "for i in range(m * 8, m * 8 + 8, 2) {\nstore(y[i, 0], 1.0)\n}", "proved"),
    "one axis as two": ("i in M", "store(y[i // H, i % H], 1.0)", "proved"),
    "two axes as one": ("i in M, h in H", "store(y[i * H + h, 0], 1.0)", "proved"),
    "index tiles": ("m in M", "store(y[iota(size=4, dtype=i64) + m * 4, 0], 1.0)", "proved"),
    "the first column only": ("m in M, n in N", "if n == 0 {\nstore(y[m, 0], 1.0)\n}", "proved"),
    "atomics": (TILES, "atomic(y[m, 0], 1.0, kind=add)", "proved"),
    "an axis left out": (TILES, "store(y[m, 0], load(x[m, n.start]))", "refuted"),
    "overlapping spans": ("m in M", "store(y[span(m * 4, size=5), 0], load(x[m, 0]))", "refuted"),
    "a loop past its tile": (
        "m in M",
        "for i in range(m * 8, m * 8 + 9, 2) {\nstore(y[i, 0], load(x[m, 0]))\n}",
        "refuted",
    ),
    "reading a neighbour": ("m in M", "store(y[m, 0], load(y[m + 1, 0]))", "refuted"),
    "transposing in place": (TILES, "store(y[m, n], load(y[n, m]))", "refuted"),
    "reading what atomics add": ("m in M", "atomic(y[0, 0], load(y[0, 0]), kind=add)", "refuted"),
    "shifted windows": ("m in M", "store(window(y, 0 - m, M, axis=0)[m, 0], load(x[m, 0]))", "refuted"),
    "a view that repeats": ("m in M", "store(restride(y, M, 0, dtype=f32)[m], load(x[m, 0]))", "refuted"),
    "overlapping strides": (
        "m in 3, n in 3",
        "store(restride(y, 3, 3, 2, 1, dtype=i32)[m, n], cast(m, dtype=i32))",
        "refuted",
    ),
    "strides that are written out": (
        "m in M, n in N",
        "store(restride(y, N, M, 1, N, dtype=f32)[n, m], load(x[m, n]))",
        "proved",
    ),
    "one value": (TILES, "store(y[m, 0], 1.0)", "proved"),
    "indices from memory": ("m in M", "store(y[load(ids[m]), 0], 1.0)", "unknown"),
    "kept apart by a mask": ("m in M", "store(y[span(m, size=2), 0], 1.0, iota(size=2, dtype=i64) < 1)", "proved"),
}


def assert_replays(kernel, found, code):
    with pytest.raises(Error) as failure:
        replay(kernel, found.witness)
    assert failure.value.diagnostics[0].code == code


@pytest.mark.parametrize("name", OWNERSHIP)
def test_ownership(name):
    axes, body, verdict = OWNERSHIP[name]
    kernel, report = check(SERIAL.format(axes, body))
    assert report["ownership"].verdict == report.verdict == verdict
    assert [each.code for each in report.diagnostics] == {"refuted": [Code.OWNERSHIP], "unknown": [Code.UNPROVED]}.get(
        verdict, []
    )
    if verdict == "refuted":
        assert_replays(kernel, report["ownership"], Code.OWNERSHIP)


def test_identical_arguments_are_one_array():
    text = SERIAL.format("m in M", "store(y[m, 0], load(x[m + 1, 0]))")
    assert check(text)[1].verdict == "proved"
    assert check(text.replace("y: f32[M, N]", "y: f32[M, N] facts(same_as=x)"))[1].verdict == "refuted"


RACES = "global memory between roles"
ROLES = """tile 1
kernel k(x: f32[M, 2]) {{
  pipeline p[2](x: f32[2, 2])
  d = span(0, size=2)
  role loader(warps=1) {{
    grid m in tiles(M, 2) {{
      copy_async(x[m, d], acquire(p).x)
      commit(p)
      {}
    }}
  }}
  role math(warps=4, replicas={}) {{
    grid m in tiles(M, 2) {{
      values = read(wait(p).x)
      release(p)
      store({}, {})
    }}
  }}
}}"""


@pytest.mark.parametrize(
    ("parts", "verdict"),
    [
        (("", 1, "x[m, d]", "values"), "proved"),
        (("", 2, "x[m.start + replica(), d]", "1.0"), "proved"),
        (("", 2, "x[m, d]", "values"), "refuted"),
        (("store(x[m, d], 0.0)", 1, "x[m, d]", "values"), "refuted"),
    ],
)
def test_roles_race_through_global_memory(parts, verdict):
    kernel, report = check(ROLES.format(*parts))
    assert report[RACES].verdict == verdict
    if verdict == "refuted":
        assert_replays(kernel, report[RACES], Code.RACE)


def test_a_loader_runs_ahead_of_the_stores_of_an_earlier_iteration():
    lines = ROLES.format("}", 1, "x[m, d]", "values").replace("values)", "values)\n}").splitlines()
    text = "\n".join(line + "\nfor iteration in 2 {" * ("grid m" in line) for line in lines)
    kernel, report = check(text)
    assert_replays(kernel, report[RACES], Code.RACE)
    assert verify_protocol(kernel, by_hand=True).verdict == "refuted"
    from_data = text.replace("store(x[m, d]", "store(x[span(cast(load(x[m.start, 0]), dtype=i64), size=2), d]")
    assert check(from_data)[1].verdict == "unknown"


def test_only_what_a_cluster_has_in_common_is_multicast():
    cluster = ("  pipeline", "  traversal(order=[0], cluster=2)\n  pipeline")
    assert (
        check(changed("product", *cluster, "slot.b)\n        commit", "slot.b, multicast=true)\ncommit"))[1][
            "clusters"
        ].verdict
        == "proved"
    )
    kernel, report = check(changed("product", *cluster, "k], slot.a)", "k], slot.a, multicast=true)"))
    assert report["clusters"].verdict == "refuted"
    assert_replays(kernel, report["clusters"], Code.PROTOCOL)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (("b: f32[2, 2])", "b: f32[2, 2], spare: f32[256, 128])"), Code.SHARED_MEMORY),
        (("math(warps=4)", "math(warps=32)"), Code.WARPS),
        (("math(warps=4)", "math(warps=4, registers=250)"), Code.REGISTERS),
    ],
)
def test_resources(change, code):
    _, report = check(changed("product", *change))
    assert report["resources"].verdict == "refuted" and [each.code for each in report.diagnostics] == [code]
