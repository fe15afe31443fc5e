"""Compiling the peers in a process of their own, and running them beside NumPy."""

import ctypes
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
from tiledsl.runtime import driver, to_device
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


def _scalars(operand):
    return [struct.pack("<i", x) for x in operand.shape] + [struct.pack("<q", x) for x in operand.strides]


def emulate(case, peer, arrays, seed=0, waivers=~ptx.Waiver.NONE):
    """Triton passes each operand as its map, shape and strides, and then two pointers that these kernels do not use."""
    memory, arguments = ptx.Memory(), []
    for each, array, (box, swizzle) in zip(case.operands, arrays, peer["boxes"], strict=True):
        address, pitches = memory.map(array, array is arrays[-1]), array.strides[-2::-1]
        arguments.append(ptx.TensorMap(address, f"u{8 * each.itemsize}", each.shape[::-1], pitches, box[::-1], swizzle))
        arguments += _scalars(each)
    shape = peer["shape"] | {"blocks": case.programs * peer["shape"]["cluster"]}
    ptx.run(peer["ptx"], [*arguments, bytes(8), bytes(8)], memory, **shape, seed=seed, waivers=waivers)


def launch(case, peer, arrays):
    """The same PTX on the GPU."""
    copies, arguments, shape = [to_device(array.view(np.uint8)) for array in arrays], [], peer["shape"]
    with driver.gpu(0).current():
        for each, array, copy, (box, swizzle) in zip(case.operands, arrays, copies, peer["boxes"], strict=True):
            rank, room = array.ndim, (ctypes.c_char * 256)()
            found = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 128)
            sizes = struct.pack(f"{rank}Q", *array.shape[::-1]), struct.pack(f"{rank - 1}Q", *array.strides[-2::-1])
            sides = struct.pack(f"{rank}I", *box[::-1]), struct.pack(f"{rank}I", *[1] * rank)
            head = found, each.itemsize.bit_length() - 1, rank, ctypes.c_void_p(copy._array.address)
            assert not driver.entry("cuTensorMapEncodeTiled")(
                *head, *sizes, *sides, 0, (0, 32, 64, 128).index(swizzle), 0, 0
            )
            arguments += [found, *map(ctypes.create_string_buffer, _scalars(each))]
        arguments += [ctypes.create_string_buffer(8) for _ in range(2)]
        module = driver.call("cuModuleLoadData", peer["ptx"].encode() + b"\0")
        function = ctypes.c_void_p(driver.load_function(module, case.kernel, shape["shared_bytes"], False))
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        grid = case.programs * shape["cluster"], 1, 1, shape["threads"], 1, 1
        assert not driver.entry("cuLaunchKernel")(function, *grid, shape["shared_bytes"], None, pointers, None)
    arrays[-1].view(np.uint8)[...] = copies[-1].numpy()


def is_right(case, peer, seed=0, on_gpu=False, **options):
    given, out = list(inputs(case, seed)), np.zeros(case.operands[-1].shape, DTYPES[case.operands[-1].dtype])
    if on_gpu:
        launch(case, peer, [*given, out])
    else:
        emulate(case, peer, [*given, out], seed, **options)
    # Attention rounds its weights and its result to bfloat16.
    return np.abs(out.astype(float) - expected(case, given)).max() <= 0.01 * (case.kernel == "attention")
