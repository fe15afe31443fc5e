"""No wait, commit or fence around tensor memory can go without the emulator or the verifier saying so."""

import re
from collections import defaultdict

import pytest

import tiledsl as tile
from benchmarks.mutation.mutants import mutants_of
from examples.scheduled.blackwell import matmul
from tests.blackwell.programs import PROGRAMS
from tiledsl.diagnostics import Code
from tiledsl.ir.text import parse_kernel
from tiledsl.sim import ptx
from tiledsl.targets import TARGETS
from tiledsl.verifier import verify

SYNCHRONIZES = re.compile(r"tcgen05\.(?:wait::\w+|commit|fence::\w+)|mbarrier\.try_wait|barrier\.cluster\.wait")


def survivors(monkeypatch, program, key):
    """What the PTX runs without. Instructions go together if `key(kind, place in the source)` is the same."""
    run, texts, found = ptx.run, [], []
    monkeypatch.setattr(ptx, "run", lambda text, *args, **options: run(texts.append(text) or text, *args, **options))
    program()
    lines, groups, place = texts[-1].split("\n"), defaultdict(set), None
    for number, line in enumerate(lines):
        place = line if ".loc" in line else place
        if match := SYNCHRONIZES.search(line):
            groups[key(line.strip() if "cluster.wait" in line else match[0], place)].add(number)
    assert len(groups) >= 5
    for name, group in groups.items():
        text = "\n".join("" if n in group else line for n, line in enumerate(lines))
        monkeypatch.setattr(ptx, "run", lambda _, *args, text=text, **options: run(text, *args, **options))
        try:
            for seed in range(3):
                program(seed=seed)
            found.append(name)
        except tile.Error as fault:
            assert "declared" not in str(fault) and fault.diagnostics[0].code != Code.INTERNAL
    return found


@pytest.mark.parametrize("name", ["by hand", "by hand, pair"])
def test_each_is_needed(monkeypatch, name):
    assert survivors(monkeypatch, PROGRAMS[name], lambda *both: both) == []


@pytest.mark.parametrize("name", ["attention", "nvfp4"])
def test_each_kind_of_instruction_is_needed(monkeypatch, name):
    assert survivors(monkeypatch, PROGRAMS[name], lambda kind, _: kind) == []


@pytest.mark.parametrize("pair", [False, True])
def test_no_step_of_a_pipeline_can_be_dropped_doubled_or_skipped(pair):
    text = matmul.with_options(arch="sm_100").compile("bf16[M,K]", "bf16[K,N]", "bf16[M,N]", pair=pair).ir
    mutants = [
        each
        for each in mutants_of(parse_kernel(text))
        if each.kind in ("dropped", "doubled") and re.search(": (acquire|commit|wait|release) ", each.description)
    ]
    verdicts = {each.description: verify(each.build(), TARGETS["sm_100"]).verdict for each in mutants}
    assert len(verdicts) >= 12 and {name: said for name, said in verdicts.items() if said != "refuted"} == {}
