"""`tiledsl explain` and `tiledsl guide`, whose examples are run."""

import re
import runpy
import shlex
import tomllib
import warnings
from pathlib import Path

import pytest

import tiledsl as tile
from tiledsl.cli import manual
from tiledsl.diagnostics import Code
from tiledsl.ir.table import OPERATIONS
from tiledsl.ir.text import parse_kernel
from tiledsl.targets.hopper import SM_90
from tiledsl.verifier import verify

EXAMPLES = {
    code: found.groups()
    for code, (_, text) in manual.explanations().items()
    if (found := re.search(r"```diff (\w+)\n(.*?)```", text, re.DOTALL))
}
NOT_SHOWN = {Code.DEVICE, Code.TARGET, Code.NO_DRIVER, Code.DRIVER, Code.EMULATOR, Code.INTERNAL, Code.SERIALISED}
NOT_SHOWN |= {Code.IDLE_SMS, Code.SECOND_PASS, Code.PADDED_TILES}
"""These depend on the machine, on files, on the version of ptxas, or on a call's sizes."""


def test_every_code_is_explained(tiledsl):
    assert set(manual.explanations()) == set(Code) and set(Code) - set(EXAMPLES) == NOT_SHOWN
    assert len(tiledsl("explain").stdout.splitlines()) == len(Code)
    assert tiledsl("explain E0402").stdout == tiledsl("explain e0402").stdout == tiledsl("explain 402").stdout
    assert "deadlock" in tiledsl("explain E0402").stdout and tiledsl("explain E9999").exit_code == 2


def codes_of(language, text, path, compiled):
    try:
        if language == "python":
            path.write_text(f"import numpy as np\nimport tiledsl as tile\n{text}")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                runpy.run_path(str(path))
            return {code for each in caught for code in re.findall(r"\Awarning\[(\w+)\]", str(each.message))}
        found = list(verify(parse_kernel(text), SM_90).diagnostics)
        found += tile.parse(text).compile().advice if compiled else []
    except tile.Error as fault:
        found = fault.diagnostics
    return {each.code for each in found}


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_gives_its_code_until_it_is_repaired(code, tmp_path):
    language, diff = EXAMPLES[code]
    wrong, repaired = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
    compiled = code.startswith(("A", "E06"))
    assert code in codes_of(language, wrong, tmp_path / "wrong.py", compiled)
    left = codes_of(language, repaired, tmp_path / "repaired.py", compiled)
    assert not {each for each in left if each == code or not each.startswith("A")}


def test_the_guide_has_every_operation_and_ships_with_its_sources(tiledsl):
    page = tiledsl("guide").stdout
    assert all(f"| `{name}(" in page for name in OPERATIONS) and "<!--" not in page and '"grid" axes' in page
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    shipped = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    for name in re.findall(r"<!-- (\w+\.md)", Path(manual.__file__).with_name("guide.md").read_text()):
        assert shipped[f"docs/{name}"] == f"tiledsl/cli/{name}"


@pytest.mark.parametrize("name", ["softmax", "linear"])
def test_the_guides_examples_go_through_its_loop(tiledsl, name):
    page = manual.guide()
    (text,) = re.findall(rf"```tile\n(tile 1\nkernel {name}\(.*?)```", page, re.DOTALL)
    Path(f"{name}.tile").write_text(text)
    Path("refs.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1])
    commands = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("softmax", name).splitlines()
    # `bench` tests first, and the larger kernel is slow to test.
    for command in commands if name == "softmax" else commands[:2]:
        quick = ["--size", "M=130,N=3"] * (name == "linear" and "tiledsl test" in command)
        result = tiledsl(shlex.join(shlex.split(command, comments=True)[1:] + quick))
        assert result.exit_code == 0 and not result.stderr, result.output
        assert "tiledsl check" not in command or result.stdout.endswith("verdict: proved\n")
    assert tiledsl(f"fmt --check {name}.tile").exit_code == 0


def test_the_guide_begins_with_a_python_kernel_that_runs(tiledsl):
    page = manual.guide()
    assert page.index("```python") < page.index("```tile") and "TMA" in page and "| `warps` |" in page
    Path("linear.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    assert runpy.run_path("linear.py")["out"].max() == 73
    for command in re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        result = tiledsl(shlex.join(shlex.split(command, comments=True)[1:]))
        assert result.exit_code == 0, result.output
