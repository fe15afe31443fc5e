"""A pickled `QuantizedWeight` opens in a fresh process.

Release 0.1.0 wrote the sample, as `torch.save((weight, ops.dequantize(weight)), ...)`.
"""

import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).with_name("quantized_weight_0.1.0.pt")
LOADERS = {
    "before tiledsl is imported": "weight, expected = torch.load(sys.argv[1], weights_only=False)",
    "weights only": """
from tiledsl import ops
torch.serialization.add_safe_globals([ops.QuantizedWeight])
weight, expected = torch.load(sys.argv[1], weights_only=True)
""",
}
CHECK = """
from tiledsl import ops
assert type(weight) is type(pickle.loads(pickle.dumps(weight))) is ops.QuantizedWeight
assert torch.equal(ops.dequantize(weight), expected)
assert typing.get_type_hints(ops.QuantizedWeight)["columns"] is int
"""


@pytest.mark.parametrize("loader", LOADERS)
def test_a_weight_pickled_by_the_first_release(loader):
    pytest.importorskip("torch")
    program = f"import pickle, sys, torch, typing\n{LOADERS[loader]}\n{CHECK}"
    subprocess.run([sys.executable, "-c", program, SAMPLE], cwd=Path(__file__).parents[3], check=True)
