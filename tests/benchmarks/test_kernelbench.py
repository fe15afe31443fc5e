import contextlib

import pytest

torch = pytest.importorskip("torch")

PROBLEM = """
import torch

class Model(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(width, width), torch.nn.Dropout(), torch.nn.Softmax(-1))

def get_init_inputs():
    return [32]

def get_inputs():
    return [torch.rand(8, 32)]
"""


def test_a_wrong_result_fails_and_a_right_one_is_summed_up(tmp_path):
    from benchmarks import kernelbench

    def measured(change):
        backends = {"inductor": lambda module, _: module, "tiledsl": lambda module, _: lambda *x: change(*module(*x))}
        return kernelbench.measure(path, "cpu", contextlib.nullcontext, backends) | {"level": "level9"}

    (path := tmp_path / "problem.py").write_text(PROBLEM)
    right, wrong = measured(lambda x: [x]), measured(lambda x: [x * 1.1])
    assert "failure" not in right and "wrong result" in wrong["failure"]
    (line,) = kernelbench.summary([right, wrong])
    assert line.startswith("level9: 1 problems") and line.endswith("1 left to Inductor")
