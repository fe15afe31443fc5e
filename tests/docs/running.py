"""Running a page's examples in order, in one namespace and one folder, which holds a copy of `examples/`.

| Block | What happens |
|---|---|
| `python` | It runs. If it opens with a comment such as `# add.py`, it is saved under that name for later commands |
| `sh` | Each `tiledsl` command runs. Others take minutes, so only their targets and flags are checked |
| `tile` | It is parsed, and the verifier must not refute it |
| `c` | It is compiled against the headers that the page has exported |
| `text` | It must be what the example before it printed. `...` stands for anything |

| Mark, after the language | Meaning |
|---|---|
| `gpu` | It runs only where there is a GPU, or the fake driver |
| `fails` | It must raise a `tile.Error`, or exit with status 1 |
| `from=PATH` | It is not run, but must stand in that file |
| `triton` | `test_triton.py` runs it |
"""

import contextlib
import doctest
import functools
import importlib.util
import io
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tiledsl as tile
from tests.docs.pages import ROOT
from tiledsl.cli.commands import app
from tiledsl.codegen_ptx.toolkits import find_tool

MARKS = {"gpu", "fails", "from", "triton"}


def matches(shown, printed):
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


@functools.cache
def _help(module):
    command = [sys.executable, "-m", module, "--help"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


def check_long_command(words):
    words = [word for word in words if not re.match(r"[A-Z_]+=", word)]
    if words[0] == "make":
        subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, capture_output=True, check=True)
        return
    assert words[:2] == ["python", "-m"] and importlib.util.find_spec(words[2]), f"cannot check {words}"
    for flag in re.findall(r"--[\w-]+", " ".join(words[3:])):
        assert re.search(rf"{flag}\b", _help(words[2])), f"{words[2]} has no {flag}"
    for path in (word for word in words if word.startswith("tests/")):
        assert (ROOT / path).exists(), f"there is no {path}"


class Session:
    def __init__(self, folder):
        self.folder, self.namespace = folder, {"__name__": "manual"}
        shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__", "build"))

    def run(self, example):
        """What the example prints."""
        assert example.marks.keys() <= MARKS, f"{example.place} has an unknown mark"
        if path := example.marks.get("from"):
            source = (ROOT / path).read_text(encoding="utf-8")
            indented = (textwrap.indent(example.text, " " * width) for width in range(0, 32, 4))
            assert any(text in source for text in indented), f"{example.place} is not in {path}"
            return ""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            patch.setattr(sys, "path", list(sys.path))
            patch.setenv("TILEDSL_CACHE_DIR", str(self.folder / "cache"))
            patch.setenv("COLUMNS", "120")
            printed = getattr(self, f"_{example.language}")(example)
        lines = printed.replace(f"{self.folder}/", "").rstrip().splitlines()
        return "".join(f"{line.rstrip()}\n" for line in lines)

    def _python(self, example):
        for library in re.findall(r"^(?:import|from) (torch|jax|transformers)\b", example.text, re.MULTILINE):
            pytest.importorskip(library, reason=f"{library} is not installed")
        named = re.match(r"# (\w+\.py)\n", example.text)
        path = self.folder / (named[1] if named else f"line_{example.lines.start}.py")
        path.write_text(example.text, encoding="utf-8")
        code = compile(example.text, path, "exec", dont_inherit=True)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if "fails" in example.marks:
                with pytest.raises(tile.Error) as caught:
                    exec(code, self.namespace)
                print(caught.value)
            else:
                exec(code, self.namespace)
        return printed.getvalue()

    def _sh(self, example):
        printed = ""
        for line in example.text.replace("\\\n", "").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["tiledsl"]:
                result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
                assert result.exit_code == ("fails" in example.marks), f"{example.place}: {line}\n{result.output}"
                printed += result.output
            elif words:
                check_long_command(words)
        return printed

    def _tile(self, example):
        Path("example.tile").write_text(example.text, encoding="utf-8")
        result = CliRunner().invoke(app, ["check", "example.tile"], catch_exceptions=False)
        assert result.exit_code == ("fails" in example.marks), f"{example.place}:\n{result.output}"
        return result.output

    def _c(self, example):
        include = find_tool("include/cuda.h", "nvidia-cuda-runtime").parent
        command = ["cc", "-std=c11", "-Wall", "-Werror", "-fsyntax-only", "-I.", "-isystem", include, "-x", "c", "-"]
        subprocess.run(command, input=example.text, text=True, check=True)
        return ""
