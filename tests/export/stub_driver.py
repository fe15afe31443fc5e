"""A stub of libcuda for C launchers, generated from `cuda.h`. Each function calls the method of `Stub` with its name.

Device memory is host memory, so a launch can run in the emulator on the caller's own arrays.
"""

import ctypes
import functools
import re
import shutil
import subprocess
import threading
from ctypes import c_int, c_uint, c_uint64
from dataclasses import dataclass

import numpy as np

from tests.runtime.fake_driver import (
    CAPTURE_UNSUPPORTED,
    COOPERATIVE_LAUNCH_TOO_LARGE,
    INVALID_CONTEXT,
    INVALID_HANDLE,
    OUT_OF_MEMORY,
    RELAXED,
    need,
    put,
    read,
    status_of,
)
from tiledsl.codegen_ptx.toolkits import find_tool
from tiledsl.export import c
from tiledsl.ir.types import ArrayType
from tiledsl.runtime.interop import HOST_DEVICE
from tiledsl.sim import ptx

CC = shutil.which("gcc") or "cc"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-trigraphs"]
SANITISED = ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
_HOOK = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, ctypes.POINTER(c_uint64), c_int)


def cc(*arguments, text=None, compiler=CC):
    include = find_tool("include/cuda.h", "nvidia-cuda-runtime").parent
    command = [compiler, "-isystem", include, *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@functools.cache
def stub_source():
    header = cc("-E", "-P", "-x", "c", "-", text="#include <cuda.h>")
    # The header renames some functions to their current versions.
    methods = " ".join(name for name in vars(Stub) if name.startswith("cu"))
    symbols = cc("-E", "-P", "-x", "c", "-", text=f"#include <cuda.h>\n{methods}").splitlines()[-1].split()
    lines = ["#include <cuda.h>", "int (*hook)(const char *, const uint64_t *, int);"]
    for method, symbol in zip(methods.split(), symbols, strict=True):
        parameters = re.search(rf"CUresult\s+{symbol}\s*\(([^)]*)\);", header)[1]
        names = [f"(uint64_t){name}" for name in re.findall(r"(\w+)\s*(?:,|$)", parameters)]
        call = f'hook("{method}", (uint64_t[]){{{", ".join(names)}}}, {len(names)})'
        lines.append(f"CUresult {symbol}({parameters}) {{ return hook ? {call} : CUDA_ERROR_STUB_LIBRARY; }}")
    return "\n".join(lines) + "\n"


def load(folder, sources, stub, flags=SANITISED):
    """C files as a library whose driver is `stub`, even in a process that has loaded a real one."""
    (folder / "stub.c").write_text(stub_source())
    path = folder / f"library{len(list(folder.iterdir()))}.so"
    linking = ["-shared", "-fPIC", "-Wl,-Bsymbolic,--no-undefined"]
    cc(*STRICT, *flags, *linking, "-I", folder, *sources, folder / "stub.c", "-lm", "-o", path)
    library = ctypes.CDLL(path)
    library.callback = _HOOK(stub.dispatch)
    c_uint64.in_dll(library, "hook").value = ctypes.cast(library.callback, ctypes.c_void_p).value
    return library


@dataclass
class View:
    """An array that need not exist. Strides count elements."""

    address: int
    shape: tuple
    strides: tuple

    @staticmethod
    def of(array):
        return View(array.ctypes.data, array.shape, tuple(stride // array.itemsize for stride in array.strides))


def c_argument(value, declared):
    if not isinstance(declared, ArrayType):
        dtype = declared.dtype
        return (ctypes.c_float if dtype.is_float and dtype.bits < 64 else np.ctypeslib.as_ctypes_type(dtype.name))(
            value
        )
    view, numbers = value if isinstance(value, View) else View.of(value), ctypes.c_int64 * declared.rank
    fields = [("data", c_uint64), ("shape", numbers), ("strides", numbers)]
    return type("Array", (ctypes.Structure,), {"_fields_": fields})(view.address, view.shape, view.strides)


class CLauncher:
    """Calls the generated function, and gives its status and message."""

    def __init__(self, library, description):
        self.library, self.types = library, [argument.type for argument in description.interface.arguments]
        library.k_error.restype = ctypes.c_char_p

    @staticmethod
    def on_stub(folder, description, stub, cubin=b"\x7fELF"):
        (folder / "k.c").write_text(c.generate(description, cubin, "k").source)
        return CLauncher(load(folder, [folder / "k.c"], stub), description)

    def __call__(self, *values, stream=0):
        arguments = [c_argument(value, declared) for value, declared in zip(values, self.types, strict=True)]
        return self.library.k_launch(ctypes.c_void_p(stream), *arguments), self.library.k_error().decode()


@dataclass
class Launched:
    context: int
    stream: int
    blocks: int
    threads: int
    shared_bytes: int
    dependent: bool
    values: list


class Stub:
    """Stream N belongs to context N // 100, and the stream 0 to the thread's. Context N is on GPU N - 1."""

    def __init__(self, *kernels, emulate=False):
        """Each of `kernels` has a `cubin` and its `ptx`. Without any, a kernel's parameters are not read."""
        self.kernels, self.emulate = kernels, emulate
        self.thread, self.lock = threading.local(), threading.Lock()
        self.calls, self.launches, self.handles, self.allocations = [], [], [None], {}
        self.ids, self.failing, self.capturing = {1: 11, 2: 12}, {}, False
        self.arrays = []
        """Memory that the emulator may use besides the allocations."""

    def dispatch(self, name, values, count):
        name = name.decode()
        with self.lock:
            self.calls.append(name)
            if name in self.failing:
                return self.failing[name]
            return status_of(lambda *given: getattr(self, name)(*given), values[:count])

    @property
    def stack(self):
        return vars(self.thread).setdefault("stack", [])

    @property
    def context(self):
        need(self.stack, INVALID_CONTEXT)
        return self.stack[-1]

    def _new(self, pointer, thing):
        put(pointer, len(self.handles))
        self.handles.append((self.ids[self.context], thing))

    def _get(self, handle):
        owner, thing = self.handles[handle]
        need(owner == self.ids[self.context], INVALID_HANDLE)
        return thing

    def _unsafe_in_capture(self):
        need(not self.capturing or getattr(self.thread, "mode", 0) == RELAXED, CAPTURE_UNSUPPORTED)

    def _allocate(self, pointer, size):
        need(size)
        need(size < 1 << 28, OUT_OF_MEMORY)
        buffer = np.full(size + 256, 0xFF, np.uint8)
        memory = buffer[-buffer.ctypes.data % 256 :][:size]
        self.allocations[memory.ctypes.data] = memory
        put(pointer, memory.ctypes.data)

    def cuInit(self, flags):
        need(flags == 0)

    def cuGetErrorName(self, status, name):
        put(name, b"A_STATUS", ctypes.c_char_p)

    def cuDeviceGet(self, device, ordinal):
        put(device, ordinal, c_int)

    def cuDeviceGetAttribute(self, value, attribute, device):
        put(value, {16: HOST_DEVICE.sm_count * (device + 1)}[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, device + 1)

    def cuCtxGetDevice(self, device):
        put(device, self.context - 1, c_int)

    def cuCtxGetId(self, context, number):
        put(number, self.ids[context])

    def cuCtxGetCurrent(self, context):
        put(context, self.stack[-1] if self.stack else 0)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent(self, context):
        put(context, self.stack.pop())

    def cuStreamCreate(self, stream, flags):
        put(stream, 100 * self.context)

    def cuStreamGetCtx(self, stream, context):
        put(context, stream // 100 or self.context)

    def cuStreamSynchronize(self, stream):
        need(stream // 100 in (0, self.context))

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, (self.thread.mode,) = getattr(self.thread, "mode", 0), read(mode, 1, c_int)
        put(mode, previous, c_int)

    def cuMemAlloc(self, pointer, size):
        self._unsafe_in_capture()
        self._allocate(pointer, size)

    def cuMemFree(self, address):
        del self.allocations[address]

    def cuMemPoolCreate(self, pool, properties):
        self._unsafe_in_capture()
        need(read(properties, 4, c_int) == (1, 0, 1, self.context - 1))
        self._new(pool, "pool")

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        need(self._get(pool) == "pool" and attribute == 4 and read(value, 1)[0])

    def cuMemPoolDestroy(self, pool):
        self.handles[pool] = None

    def cuMemAllocFromPoolAsync(self, pointer, size, pool, stream):
        need(self._get(pool) == "pool")
        self._allocate(pointer, size)

    def cuMemFreeAsync(self, address, stream):
        del self.allocations[address]

    def cuMemsetD8Async(self, address, value, size, stream):
        need(size <= self.allocations[address].size)
        ctypes.memset(address, value, size)

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(target, source, size)

    def cuMemcpyDtoH(self, target, source, size):
        ctypes.memmove(target, source, size)

    def cuModuleLoadData(self, module, image):
        self._unsafe_in_capture()
        # The header of an ELF file holds where its tables are, and so tells apart files of different lengths.
        known = [k for k in self.kernels if ctypes.string_at(image, 64) == k.cubin[:64]]
        need(all(ctypes.string_at(image, len(k.cubin)) == k.cubin for k in known) and (known or not self.kernels))
        self._new(module, known[0].ptx if known else None)

    def cuModuleUnload(self, module):
        self.handles[module] = None

    def cuModuleGetFunction(self, function, module, symbol):
        text, sizes = self._get(module), []
        if text:
            header = re.search(rf"\.entry\s+{ctypes.string_at(symbol).decode()}\s*\(([^)]*)\)", text)[1]
            sizes = [0 if "[128]" in p else int(re.search(r"\.[bsuf](\d+)\b", p)[1]) // 8 for p in header.split(",")]
        self._new(function, {"name": ctypes.string_at(symbol).decode(), "text": text, "sizes": sizes, 8: 48 << 10})

    def cuFuncSetAttribute(self, function, attribute, value):
        self._get(function)[attribute] = value

    def cuTensorMapEncodeTiled(self, result, kind, rank, address, shape, strides, box, steps, *modes):
        self._encode(result, kind, rank, address, shape, strides, read(box, rank, c_uint), (), steps, modes)

    def cuTensorMapEncodeIm2col(
        self, result, kind, rank, address, shape, strides, lower, upper, channels, pixels, *rest
    ):
        corners = read(lower, rank - 2, c_int) + read(upper, rank - 2, c_int)
        self._encode(result, kind, rank, address, shape, strides, (channels, pixels), corners, rest[0], rest[1:])

    def _encode(self, result, kind, rank, address, shape, strides, box, corners, steps, modes):
        interleave, swizzle, promotion, fill = modes
        need(result % 64 == 0 and address and address % 16 == 0)
        need((interleave, promotion, fill) == (0, 3, 0))
        element = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16")[kind]
        layout = read(shape, rank), read(strides, rank - 1), box, (0, 32, 64, 128)[swizzle]
        self._new(result, ptx.TensorMap(address, element, *layout, read(steps, rank, c_uint), corners))
        put(result + 8, 2**64 - 1)

    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        function = self._get(handle)
        blocks, grid_y, grid_z, threads, block_y, block_z, shared = read(config, 7, c_uint)
        (stream, attributes), (count,) = read(config + 32, 2), read(config + 48, 1, c_uint)
        need(grid_y == grid_z == block_y == block_z == 1 and blocks and shared <= function[8] and not extra)
        kind = count and read(attributes, 1, c_int)[0]
        need(count == 0 or (count, *read(attributes, 3, c_int)[::2]) in ((1, 6, 1), (1, 2, 1)))
        need(kind != 2 or blocks <= 2, COOPERATIVE_LAUNCH_TOO_LARGE)
        values = [
            ctypes.string_at(pointer, size) if size else self._get(read(pointer, 1)[0])
            for size, pointer in zip(function["sizes"], read(parameters, len(function["sizes"])), strict=True)
        ]
        self.launches.append(Launched(self.context, stream, blocks, threads, shared, kind == 6, values))
        self.on_launch(parameters)
        if self.emulate:
            memory = ptx.Memory()
            for array in [*self.allocations.values(), *self.arrays]:
                memory.map(array, True)
            cluster = re.search(r"\.reqnctapercluster (\d+)", function["text"])
            sizes = {"blocks": blocks, "threads": threads, "shared_bytes": shared}
            sizes |= {"symbol": function["name"], "cooperative": kind == 2}
            ptx.run(function["text"], values, memory, **sizes, cluster=int(cluster[1]) if cluster else 1)

    def on_launch(self, parameters):
        """For a test to replace."""
