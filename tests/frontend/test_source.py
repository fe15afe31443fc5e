import importlib
import subprocess
import sys
import types

import pytest

import tiledsl as tile
from tests.frontend.described import array, ops, traced
from tiledsl.diagnostics import Code
from tiledsl.frontend import function_from_source

STORE = "def kernel(x):\n    for i in tile.grid(1):\n        x[i] = {}\n"


def stored(function):
    return ops(traced(function, x=array("N")).kernel, "store")[0].operands[1].constant


def test_the_decorated_function_is_chosen_from_indented_text():
    text = """
        @tile.kernel(debug=True)
        def first(x):
            for i in tile.grid(1):
                x[i] = helper()

        def helper():
            return math.pi // 1
    """
    assert stored(function_from_source(text)) == 3


@pytest.mark.parametrize(
    ("text", "code", "line"),
    [
        ("def f(x):\n    x +", Code.SYNTAX, 2),
        ("y = 1", Code.SYNTAX, 1),
        ("def f(): pass\n1/0", Code.PYTHON_EXCEPTION, 2),
    ],
)
def test_bad_text(text, code, line):
    with pytest.raises(tile.Error) as caught:
        function_from_source(text)
    assert (caught.value.diagnostics[0].code, caught.value.diagnostics[0].line) == (code, line)


def test_a_function_without_source():
    namespace = {"tile": tile}
    exec(STORE.format(1), namespace)
    with pytest.raises(tile.Error, match=r"tile\.from_source"):
        stored(namespace["kernel"])


def test_a_function_typed_at_the_prompt(monkeypatch):
    history = ["import tiledsl", *STORE.format(1).splitlines(), "kernel", *STORE.format(2).splitlines()]
    readline = types.SimpleNamespace(
        get_current_history_length=lambda: len(history), get_history_item=lambda n: history[n - 1]
    )
    monkeypatch.setitem(sys.modules, "readline", readline)
    for value in 1, 2:
        namespace = {"tile": tile}
        exec(compile(STORE.format(value), "<stdin>", "single"), namespace)
        assert stored(namespace["kernel"]) == value


def test_a_kernel_on_the_command_line():
    script = f"import numpy, tiledsl as tile\n@tile.kernel\n{STORE.format(5)}x = numpy.zeros(1)\nkernel(x)\nprint(x)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[5.]\n"


def test_a_module_that_is_edited_and_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    file, header = tmp_path / "edited_kernels.py", "import tiledsl as tile\n@tile.function\n"
    file.write_text(header + STORE.format(1))
    module = importlib.import_module("edited_kernels")
    old = module.kernel
    file.write_text(header + STORE.format(22))
    assert (stored(importlib.reload(module).kernel), stored(old)) == (22, 1)
    del sys.modules["edited_kernels"]


def test_lambdas_that_share_a_line():
    helpers = tile.function(lambda v: 1 if v is None else 3), tile.function(lambda v: 2 if v is None else 4)

    def kernel(x):
        for i in tile.grid(1):
            x[i] = helpers[0](None) * 10 + helpers[1](None)

    assert stored(kernel) == 12
