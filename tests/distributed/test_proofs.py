"""What the verifier proves of collective kernels, and what the emulator finds without it."""

import re

import numpy as np
import pytest

import tiledsl as tile
from tests.distributed.programs import check
from tests.faults.views import integers
from tests.ir.text.test_round_trip import RANKS
from tiledsl import distributed
from tiledsl.diagnostics import Code
from tiledsl.distributed import kernels
from tiledsl.ir.text import parse_kernel
from tiledsl.sim import ptx
from tiledsl.targets import TARGETS
from tiledsl.verifier import verify, verify_order

PULL = """
import tiledsl as tile

@tile.kernel
def rotate(rank: int, pads, buffers, x, out):
    staged = tile.peers(buffers)
    flags = tile.flags(rank, pads, (tile.cdiv(x.shape[0], 64) * 2,))
    for t in tile.grid(tile.tiles(x.shape[0], 64)):
        staged[rank, t] = x[t]
        tile.signal(flags[(rank + 1) % len(pads)], 2 * t.number)
    for t in tile.grid(tile.tiles(x.shape[0], 64)):
        tile.wait_for(flags, 2 * t.number)
        out[t] = staged[(rank - 1) % len(pads), t]
        tile.signal(flags[(rank - 1) % len(pads)], 2 * t.number + 1)
    for t in tile.grid(tile.tiles(x.shape[0], 64)):
        tile.wait_for(flags, 2 * t.number + 1)
        staged[rank, t] = 0.0
        tile.atomic_add(staged.at[0, x.shape[0] + 64], 1.0, scope="system")
"""


def rotate(source, backend):
    kernel, x = tile.from_source(source).with_options(backend=backend), np.arange(600, dtype="f4").reshape(3, 200)

    def work(group):
        pads, buffers, out = group.zeros(x, 64, "int64"), group.zeros(x, 512, "float32"), np.zeros(200, "f4")
        for _ in range(2):
            kernel(group.rank, pads, buffers, x[group.rank], out)
        return out, buffers[0][264]

    outs, counts = zip(*distributed.emulate(work, 3), strict=True)
    assert (np.stack(outs) == np.roll(x, 1, 0)).all() and counts == (24,) * 3


@pytest.mark.parametrize("backend", ["interpreter", "scheduled", "emulator"])
def test_a_kernel_may_pull_hand_back_and_count(backend):
    rotate(PULL, backend)


MISTAKES = {
    "no wait": ("        tile.wait_for(flags, 2 * t.number)\n", "", "out[t] =", "no flag orders"),
    "another tile's flag": ("wait_for(flags, 2 * t.number)", "wait_for(flags, 0)", "out[t] =", "no flag orders"),
    "overwritten early": ("        tile.wait_for(flags, 2 * t.number + 1)\n", "", "= 0.0", "no flag orders"),
    "one flag for two": ("len(pads)], 2 * t.number + 1)", "len(pads)], 2 * t.number)", "signal", "raised twice"),
    "the wrong rank": ("flags[(rank + 1) %", "flags[(rank + 2) %", "out[t] =", "no flag orders"),
    "a narrow scope": ('"system"', '"gpu"', "atomic_add", 'scope="system"'),
    "its own grid": ("= x[t]\n", "= x[t]\n        tile.wait_for(flags, 2 * t.number)\n", "wait_for", "no earlier grid"),
    "within a rank": ("staged[rank, t] = 0.0", "staged[rank, 400] = t.start", "= t.start", "iteration"),
    "by the side door": ("= x[t]\n", "= buffers[0][t]\n", "buffers[0]", "belongs to a peer array"),
    "a shape by rank": ("64) * 2,", "64) * 2 + rank,", "tile.flags", "one shape"),
    "another's flags": ("wait_for(flags, 2 * t.number)", "wait_for(flags[0], 0)", "wait_for", "its own flags"),
}


@pytest.mark.parametrize("backend", ["interpreter", "emulator"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_at_its_line(name, backend):
    old, new, place, words = MISTAKES[name]
    with pytest.raises(tile.Error) as caught:
        rotate(source := PULL.replace(old, new), backend)
    first = caught.value.diagnostics[0]
    assert words in f"{first.message} {first.help}" and place in source.split("\n")[first.line - 1]


@tile.kernel
def gather_along_k(rank: int, pads, inboxes, a, b, out):
    inbox, ranks = tile.peers(inboxes, scratch=True), len(pads)
    flags = tile.flags(rank, pads, ranks)
    for peer in tile.grid(ranks):
        inbox[peer, rank, :, :] = a[...]
        tile.signal(flags[peer], rank)
    for n in tile.grid(tile.tiles(out.shape[1], 64)):
        acc = tile.zeros((64, 64), tile.float32)
        for source in range(ranks):
            tile.wait_for(flags, source)
            acc += inbox[rank, source, :, :] @ b[source, :, n]
        out[:, n] = acc


def test_a_wait_in_a_loop_is_pipelined_with_its_load():
    a, b = integers((6, 64, 64), "f2"), integers((6, 64, 136), "f2")

    def work(group):
        memory, out = (group.zeros(a, 16, "int64"), group.zeros(a, a.shape, a.dtype)), np.zeros((64, 136), "f4")
        gather_along_k.with_options(backend="emulator")(group.rank, *memory, a[group.rank], b, out)
        assert (out == (np.float32(a) @ b).sum(0)).all()
        return gather_along_k.compile(group.rank, *memory, a[group.rank], b, out)

    compiled = distributed.emulate(work, 6)[0]
    loader, compute = compiled.scheduled_ir.split("phase(")[-1].split("role ")[1:]
    assert "after_flag" in loader and "after_flag" not in compute and compiled.plan.phases[-1].pipelines[0].depth > 1


@pytest.mark.parametrize("backend", ["interpreter", "emulator"])
def test_a_kernel_in_ir_text(backend):
    kernel = tile.parse(RANKS, backend=backend)

    def work(group):
        x, out = np.float32([7 + group.rank]), np.zeros(2, "f4")
        kernel(group.rank, *group.zeros(x, 8, "int64"), *group.zeros(x, 2, "float32"), x, out)
        return out.tolist()

    assert distributed.emulate(work, 2) == [[7, 8]] * 2


@tile.kernel
def read_next(rank: int, pads, sources, out, is_peers: tile.Const[bool] = True):
    tile.flags(rank, pads)
    source = tile.peers(sources).sub[(rank + 1) % len(pads)] if is_peers else sources[(rank + 1) % len(pads)]
    for _ in tile.grid(1):
        out[...] = source[...]


def call_read_next(change):
    def work(group):
        out = np.zeros(4, "f4")
        pads, sources = group.zeros(out, 8, "int64"), group.zeros(out, 4, "float32")
        for number in range(3):
            sources[group.rank][...] = 10 * number + group.rank
            read_next.with_options(backend="emulator")(*change(group.rank, pads, sources, out))
            assert (out == 10 * number + (group.rank + 1) % 3).all()

    distributed.emulate(work, 3)


def test_the_barriers_alone_let_other_code_refill_a_peer_array():
    call_read_next(lambda *given: given)


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("`sources` has an array for each rank, but is no peer array", lambda *given: (*given, False)),
        ("both give the rank 0", lambda rank, *rest: (0, *rest)),
        ("different peer arrays", lambda rank, pads, x, out: (rank, pads, x[rank:] + x[:rank], out)),
        ("`out` are one array", lambda rank, pads, x, out: (rank, pads, x, x[rank])),
    ],
)
def test_a_wrong_call_is_refused(words, change):
    with pytest.raises(tile.Error, match=words):
        call_read_next(change)


@pytest.mark.parametrize(
    "position", ["t.number + tile.cdiv(x.shape[0], 64)", "2 * tile.cdiv(x.shape[0], 64) - 1 - t.number"]
)
def test_a_position_may_depend_on_sizes(position):
    rotate(PULL.replace("2 * t.number + 1", position).replace("2 * t.number", "t.number"), "interpreter")


def test_peer_arrays_need_flags_and_separate_launches():
    source = "@tile.kernel\ndef f(xs):\n    x = tile.peers(xs)\n    for i in tile.grid(1):\n        x[0, i] = 1.0\n"
    with pytest.raises(tile.Error, match="must start with a grid that is a `barrier`"):
        tile.from_source(f"import tiledsl as tile\n{source}").compile(("f32[N]",) * 2)
    with pytest.raises(tile.Error, match="cannot be one launch"):
        tile.from_source(PULL).with_options(launches="one").compile(
            0, ("i64[P]",) * 2, ("f32[W]",) * 2, *["f32[N]"] * 2
        )


def compiled(name, ranks=3):
    tiles, pads = {"BM": 128, "BN": 128, "BK": 64, "timeout": 1.0}, ("i64[P]",) * ranks
    if name == "pull":
        return tile.from_source(PULL).compile(0, pads, ("f32[W]",) * ranks, "f32[N]", "f32[N]")
    if "all_reduce" in name:
        return getattr(kernels, name).compile(0, pads, ("f16[R,W]",) * ranks, "f16[S]", "f16[S]", timeout=1.0, B=2048)
    if name == "all_gather_gemm":
        arrays = ("f16[R,M,K]",) * ranks, "f16[M,K]", "f16[K,N]", "f16[R,M,N]", "f16[R,M,K]"
        return kernels.all_gather_gemm.compile(0, pads, *arrays, **tiles)
    return kernels.gemm_reduce_scatter.compile(
        0, pads, ("f16[R,M,N]",) * ranks, "f16[R,M,K]", "f16[K,N]", "f16[M,N]", **tiles
    )


def mutants(text):
    """Each breaks one signal, wait, barrier or scope."""
    lines = text.split("\n")
    for number, line in enumerate(lines):
        changed = [line.replace("scope=system", "scope=gpu")] * ("scope=system" in line)
        if match := re.fullmatch(r"( *)(\w+ = )?(signal_flag|wait_for_flag|after_flag|barrier)\((.*)\)", line):
            indent, result, name, (flags, *position) = *match.groups("")[:3], match[4].split(", ")
            changed.append(f"{indent}{result}{'rank - rank' * bool(result)}")
            calls = [[*position[:n], f"{at} + 1", *position[n + 1 :]] for n, at in enumerate(position)]
            calls = [f"{name}({', '.join([flags, *each])})" for each in calls] * (name != "barrier")
            changed += [f"{indent}{result}{call}" for call in calls]
            if name == "signal_flag":
                changed += [f"{line}\n{line}", f"{indent}if rank > 0 {{\n{line}\n}}"]
                store = max(n for n in range(number) if re.search(r"(store|load)\((inbox|staged)|, inbox\[", lines[n]))
                if lines[store].startswith(indent) and lines[store][len(indent)] != " ":
                    yield "\n".join(
                        [*lines[:store], *lines[store + 1 : number + 1], lines[store], *lines[number + 1 :]]
                    )
        yield from ("\n".join([*lines[:number], each, *lines[number + 1 :]]) for each in changed)


KERNELS = ["pull", "one_shot_all_reduce", "two_shot_all_reduce", "all_gather_gemm", "gemm_reduce_scatter"]


@pytest.mark.parametrize("form", ["ir", "scheduled_ir"])
@pytest.mark.parametrize("name", KERNELS)
def test_no_mutant_is_proved(name, form):
    def verdicts(text):
        try:
            return {each.verdict for each in verify_order(parse_kernel(text)).properties}
        except tile.Error as fault:  # A moved load may come after its use.
            assert fault.diagnostics[0].code != Code.SYNTAX
            return None

    text = getattr(compiled(name), form)
    assert verdicts(text) == {"proved"}
    found = {each: verdicts(each) for each in mutants(text)}
    assert sum(map(bool, found.values())) >= 8
    assert [set(each.split("\n")) ^ set(text.split("\n")) for each in found if found[each] == {"proved"}] == []


@pytest.mark.parametrize("name", KERNELS)
def test_check_reports_both_properties_for_many_ranks(name):
    report = verify(parse_kernel(compiled(name, 8).ir), TARGETS["sm_90"])
    assert [each.verdict for each in report.properties if "ranks" in each.name] == ["proved"] * 2


def test_a_wait_goes_to_the_loader():
    roles = re.findall(r"role (\w+)|(after_flag)", compiled("all_gather_gemm").scheduled_ir.split("phase(")[3])
    assert [role or wait for role, wait in roles] == ["loader", "after_flag", "compute"]


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("all_reduce", "st.release.sys", "st.release.gpu", "too narrow a scope"),
        ("all_reduce", "ld.acquire.sys", "ld.acquire.gpu", "too narrow a scope|is not ordered after"),
        ("all_reduce", "st.release.sys", "st.relaxed.sys", "is not ordered after"),
        ("all_reduce", "ld.acquire.sys", "ld.relaxed.sys", "is not ordered after"),
        (
            "all_reduce",
            r"(?s)(all_reduce_2\(.*?)ld.acquire.sys.global.u64 (\S+), \S+",
            r"\1mov.u64 \2, 99;",
            "not ordered",
        ),
        ("all_reduce", r"bar.sync [^;]*;", "", "is not ordered after"),
        ("all_gather_matmul", r"fence.proxy.async.global;", "", "is not ordered after"),
        ("matmul_reduce_scatter", r"cp.async.bulk.wait_group 0; fence", "fence", "is not ordered after"),
    ],
)
def test_the_emulator_reports_what_ptx_lacks(monkeypatch, name, old, new, words):
    run = ptx.run
    monkeypatch.setattr(ptx, "run", lambda text, *args, **options: run(re.sub(old, new, text), *args, **options))
    with pytest.raises(tile.Error, match=words):
        distributed.emulate(lambda group: check(name, group), 2)
