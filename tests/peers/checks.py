"""Compiling the peers in a process of their own, and running them in the emulator beside NumPy."""

import fcntl
import hashlib
import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.peers.cases import DTYPES
from tiledsl.sim import ptx

TRITON = Path(sys.prefix) / "triton"
"""Where `make triton` installs it."""
_HERE = Path(__file__).parent
_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def compile_all(folder):
    digest = hashlib.sha256(b"".join((_HERE / name).read_bytes() for name in ("cases.py", "kernels.py"))).hexdigest()
    with open(folder / "lock", "wb") as lock, tempfile.TemporaryDirectory(dir=folder) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (path := folder / f"{digest}.json").exists():
            environment = os.environ | {"PYTHONPATH": str(TRITON), "TRITON_HOME": scratch}
            command = sys.executable, "-m", "tests.peers.kernels", (made := Path(scratch) / "peers.json")
            subprocess.run(command, env=environment, cwd=_HERE.parents[1], check=True)
            made.rename(path)
    return json.loads(path.read_text(encoding="utf-8"))


def inputs(case, seed):
    """Small integers and powers of two, so that a GEMM is exact."""
    random = np.random.default_rng(seed)
    for number, each in enumerate(case.operands[:-1]):
        if case.kernel == "attention":
            values = random.normal(size=each.shape)
        elif number > 1:
            exponents = random.integers(-1, 3, each.shape)
            values = exponents + 127 if each.dtype == "u8" else 2.0**exponents
        else:
            values = random.integers(*(0, 256) if each.dtype == "u8" else (-4, 5), each.shape)
        yield values.astype(DTYPES[each.dtype])


def _dequantized(values, scales, group):
    if values.dtype == np.uint8:
        values = _E2M1[np.unpackbits(values, 1, bitorder="little").reshape(len(values), -1, 4) @ (1, 2, 4, 8)]
    scales = np.exp2(scales - 127.0) if scales.dtype == np.uint8 else scales.astype(float)
    by_row = np.einsum("tarqg->tqrag", scales.reshape(*scales.shape[:2], 32, 4, 4)).reshape(len(values), -1)
    return values.astype(float) * by_row.repeat(group, 1)


def expected(case, arrays):
    if case.kernel == "scaled_gemm":
        a, b = (_dequantized(*arrays[side::2], case.constants["GROUP"]) for side in (0, 1))
        return a @ b.T
    a, b, *values = (each.astype(float) for each in arrays)
    if case.kernel == "attention":
        weights = np.exp2(a @ b.T / 8)
        return weights @ values[0] / weights.sum(1, keepdims=True)
    return (a.T if case.constants.get("FLIP_A") else a) @ (b.T if case.constants.get("FLIP_B") else b)


def is_right(case, peer, seed=0, waivers=~ptx.Waiver.NONE):
    """Triton passes each operand as its map, shape and strides, and then two pointers that these kernels do not use."""
    given, memory, arguments = list(inputs(case, seed)), ptx.Memory(), []
    out = np.zeros(case.operands[-1].shape, DTYPES[case.operands[-1].dtype])
    for each, array, (box, swizzle) in zip(case.operands, [*given, out], peer["boxes"], strict=True):
        address, pitches = memory.map(array, array is out), array.strides[-2::-1]
        arguments.append(ptx.TensorMap(address, f"u{8 * each.itemsize}", each.shape[::-1], pitches, box[::-1], swizzle))
        arguments += [struct.pack("<i", x) for x in each.shape] + [struct.pack("<q", x) for x in each.strides]
    shape = peer["shape"] | {"blocks": case.programs * peer["shape"]["cluster"]}
    ptx.run(peer["ptx"], [*arguments, bytes(8), bytes(8)], memory, **shape, seed=seed, waivers=waivers)
    # Attention rounds its weights and its result to bfloat16.
    return np.abs(out.astype(float) - expected(case, given)).max() <= 0.01 * (case.kernel == "attention")
