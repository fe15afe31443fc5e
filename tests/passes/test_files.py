"""File tests of each pass, in the manner of LLVM's FileCheck and Cranelift's filetests.

`files/PASS/case.tile` goes through the real compiler until PASS first runs. Comments in the file say what the IR must
then be. They must be false of the IR before the pass, so a case fails if its optimisation is switched off. The IR after
the pass must also give the file's own results in the interpreter.

    # CHECK: text            Occurs after the last CHECK's match. `{{...}}` in it is a regular expression.
    # CHECK-NOT: text        Does not occur between the matches of the CHECKs around it, or the ends of the IR.
    # CHECK-COUNT-n: text    Occurs exactly n times in the whole IR.
    # UNCHANGED              The pass runs, and must leave this kernel as it is.
    # OPTIONS: warps=4 ...   `arch`, and constraints. `ping_pong=True` is set in the plan that the compiler finds.
                             `after=OTHER` picks the first run of PASS that follows the pass OTHER.
    # ARGUMENTS: K=512 ...   Sizes and scalars to run with, in place of the defaults.

`files/ptx/` tests code generation. A file is compiled for its arguments' own strides and alignment, its directives are
checked on the PTX with single spaces and no comments, and the emulator must give the interpreter's results.

`tiledsl compile FILE --emit passes --option warps=4` shows the IR while you write a case.
"""

import ast
import itertools
import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from tiledsl.compiler import compile_kernel
from tiledsl.constraints import Constraints
from tiledsl.ir.text import parse_kernel, print_kernel
from tiledsl.ir.types import ArrayType
from tiledsl.passes import pipeline
from tiledsl.semantics import numpy_dtype
from tiledsl.targets import DEFAULT_ARCH, find_target

FOLDER = Path(__file__).parent / "files"
DIRECTIVE = re.compile(r"CHECK(-NOT|-COUNT-\d+)?: .+|(OPTIONS|ARGUMENTS): .+|UNCHANGED")
SIZES = (136, 200, 72)
"""For a kernel's named sizes, in order. They leave a ragged last tile, and keep rows aligned."""
SCALAR = 3


class Case:
    def __init__(self, text, file="<text>"):
        self.text, self.file, self.directives = text, file, []
        for line in re.findall(r"# *((?:CHECK|[A-Z]{7})\S*.*)", text):
            assert DIRECTIVE.fullmatch(line), f"{file}: `{line}` is not a directive"
            self.directives.append(line.partition(": ")[::2])
        self.is_unchanged = ("UNCHANGED", "") in self.directives

    def settings(self, directive):
        pairs = (pair.split("=") for kind, text in self.directives if kind == directive for pair in text.split())
        return {name: value if name in ("arch", "after") else ast.literal_eval(value) for name, value in pairs}

    def first_mismatch(self, output):
        """The first CHECK directive that is false of `output`, or None."""
        position, forbidden = 0, []
        for kind, text in [*self.directives, ("CHECK", r"{{\Z}}")]:
            if not kind.startswith("CHECK"):
                continue
            parts = re.split(r"\{\{(.*?)\}\}", text)
            pattern = re.compile("".join(f"(?:{part})" if n % 2 else re.escape(part) for n, part in enumerate(parts)))
            if kind == "CHECK-NOT":
                forbidden.append((text, pattern))
            elif kind != "CHECK":
                if (count := len(pattern.findall(output))) != int(kind.removeprefix("CHECK-COUNT-")):
                    return f"{kind}: {text} (found {count})"
            elif match := pattern.search(output, position):
                for unwanted, each in forbidden:
                    if each.search(output, position, match.start()):
                        return f"CHECK-NOT: {unwanted}"
                position, forbidden = match.end(), []
            else:
                return f"CHECK: {text}"
        return None

    def check(self, output):
        if mismatch := self.first_mismatch(output):
            pytest.fail(f"{self.file}: {mismatch}\n\n{output}", pytrace=False)

    def arguments(self):
        """The same on every call. Floats are small multiples of 1/4, whose sums are exact in any order."""
        kernel, rng, values = parse_kernel(self.text, self.file), np.random.default_rng(0), {}
        given = dict(zip(kernel.sizes, itertools.cycle(SIZES))) | self.settings("ARGUMENTS")
        for param in kernel.params:
            if not isinstance(param.type, ArrayType):
                values[param.name] = given.get(param.name, SCALAR)
            elif param.type.same_as:
                values[param.name] = values[param.type.same_as]
            else:
                shape = [given.get(size, size) for size in param.type.shape]
                numbers = rng.integers(-8, 9, shape) / 4 if param.dtype.is_float else rng.integers(-2, 80, shape)
                values[param.name] = numbers.astype(numpy_dtype(param.dtype))
        return list(values.values())

    def check_results(self, changed, arguments):
        """`changed` must do to the arguments what the file does, within the last bit of a float."""
        initial, expected = ([np.copy(each) for each in arguments] for _ in range(2))
        places = [next(n for n, first in enumerate(arguments) if first is each) for each in arguments]
        tile.parse(self.text, self.file)(*(expected[n] if expected[n].ndim else arguments[n] for n in places))
        assert any(old.tobytes() != new.tobytes() for old, new in zip(initial, expected, strict=True)), "no effect"
        changed(*arguments)
        for found, wanted in ((np.asarray(arguments[n]), expected[n]) for n in places):
            ulp = 0 if wanted.dtype.kind in "iub" else float(ml_dtypes.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol=ulp)


class Reached(Exception):
    """Ends a compilation, with the IR before and after the pass."""


def around_the_pass(case, name, monkeypatch):
    options, kernel = case.settings("OPTIONS"), parse_kernel(case.text, case.file)
    target, awaited = find_target(options.pop("arch", DEFAULT_ARCH)), options.pop("after", None)
    if options.pop("ping_pong", False):
        options = {"plan": replace(compile_kernel(kernel, target, Constraints(**options)).plan, ping_pong=True)}
    before, run = kernel, pipeline.run

    def run_list(passes, start, decisions):
        """A list may start from any candidate's IR, not only from the last that was observed."""
        nonlocal before
        before = start
        return run(passes, start, decisions)

    def observe(ran, seconds, after):
        nonlocal before, awaited
        if ran == name and seconds is not None and not awaited:
            raise Reached(before, after)
        before, awaited = after, None if ran == awaited else awaited

    monkeypatch.setattr(pipeline, "run", run_list)
    try:
        with pipeline.observed(observe):
            compile_kernel(kernel, target, Constraints(**options))
    except Reached as reached:
        return map(print_kernel, reached.args)
    pytest.fail(f"{case.file}: `{name}` never ran", pytrace=False)


def read(path):
    return Case(path.read_text(encoding="utf-8"), str(path))


PTX_FILES = sorted(FOLDER.glob("ptx/*.tile"))
PASS_FILES = sorted(set(FOLDER.glob("*/*.tile")) - set(PTX_FILES))


@pytest.mark.parametrize("path", PASS_FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_pass(path, monkeypatch):
    case = read(path)
    before, after = around_the_pass(case, path.parent.name, monkeypatch)
    case.check(after)
    if case.is_unchanged:
        assert after == before
    else:
        assert case.first_mismatch(before), f"the directives hold without the pass:\n{before}"
    case.check_results(tile.parse(after), case.arguments())


@pytest.mark.parametrize("path", PTX_FILES, ids=lambda path: path.stem)
def test_ptx(path, monkeypatch):
    """`monkeypatch` turns the disk cache off."""
    case = read(path)
    kernel, arguments = tile.parse(case.text, case.file, **case.settings("OPTIONS")), case.arguments()
    ptx = re.sub(r"//.*|\.(file|loc)\s.*", "", kernel.compile(*arguments).ptx)
    assert case.first_mismatch(""), "the directives ask for nothing"
    case.check("\n".join(" ".join(line.split()) for line in ptx.splitlines() if line.strip()))
    case.check_results(kernel.with_options(backend="emulator"), arguments)


def test_every_pass_has_a_case_that_it_changes_and_every_folder_names_a_pass():
    lists = [value for name, value in vars(pipeline).items() if name.isupper() and type(value) is tuple]
    names = {each.name for passes in lists for each in passes}
    assert {path.parent.name for path in PASS_FILES if not read(path).is_unchanged} == names
    assert {path.name for path in FOLDER.iterdir()} == {*names, "ptx"}
    assert set(FOLDER.glob("*/*")) == {*PASS_FILES, *PTX_FILES}


@pytest.mark.parametrize(
    ("directives", "holds"),
    [
        ("CHECK: a = ; CHECK: b = ", True),
        ("CHECK: b = ; CHECK: a = ", False),
        ("CHECK: exp; CHECK: exp", False),
        ("CHECK: add({{\\w}}, a)", True),
        ("CHECK: add(., a)", False),
        ("CHECK-NOT: add", False),
        ("CHECK-NOT: add; CHECK: exp", True),
        ("CHECK-NOT: exp; CHECK: add", False),
        ("CHECK: add; CHECK-NOT: exp", True),
        ("CHECK: add; CHECK-COUNT-2: = ", True),
        ("CHECK-COUNT-1: = ", False),
    ],
)
def test_the_directives(directives, holds):
    case = Case("".join(f"# {each}\n" for each in directives.split("; ")))
    assert (case.first_mismatch("a = exp(x)\nb = add(a, a)\n") is None) == holds


@pytest.mark.parametrize("line", ["CHECK-NEXT: a", "CHECK a", "CHECK:", "OPTIONS warps=4", "UNCHANGD"])
def test_a_misspelled_directive_is_refused(line):
    with pytest.raises(AssertionError, match="is not a directive"):
        Case(f"# {line}\n")
