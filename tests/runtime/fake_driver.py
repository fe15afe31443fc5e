"""A stand-in for libcuda, beneath the real `cuda.bindings`, whose kernels run in the emulator.

It is a pytest plugin, so any GPU test can rehearse its way through the driver on a machine without one:

    python -m pytest -p tests.runtime.fake_driver -m gpu tests/runtime

`cuda.bindings` finds every function through `cuGetProcAddress_v2`, so there is little C. The rest is Python,
and refuses what the driver's manual says the driver refuses. GPUs 0 and 1 are Hopper GPUs; the rest are not.
`--fake-cuda 12.4` makes it the driver of an earlier CUDA.
"""

import ctypes
import dataclasses
import re
import subprocess
import tempfile
import threading
import traceback
from ctypes import c_char_p, c_int, c_uint, c_uint64
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiledsl.sim import ptx

LIBRARY = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = version <= VERSION ? resolve(name) : 0;
    if (status) *status = !*function;
    return version > VERSION;
}
int cuDriverGetVersion(int *version) {
    *version = VERSION;
    return 0;
}
"""
INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE, INVALID_CONTEXT, INVALID_HANDLE, NOT_FOUND = 1, 2, 200, 201, 400, 500
ILLEGAL_ADDRESS, LAUNCH_FAILED, CAPTURE_UNSUPPORTED, UNKNOWN = 700, 719, 900, 999
NO_BINARY, UNSUPPORTED_PTX_VERSION, INVALID_CLUSTER_SIZE = 209, 222, 912
COOPERATIVE_LAUNCH_TOO_LARGE = 720
CUDA_OF_PTX = {"7.8": 11080, "8.3": 12030, "8.4": 12040, "8.5": 12050, "8.6": 12070, "8.7": 12080, "8.8": 12090}
CAPABILITIES = [(9, 0), (9, 0), (8, 6), (7, 5), (8, 7), (10, 3)]
SM_COUNT = 3
MEMORY_BYTES = 1 << 31
FIRST_CONTEXT = 0x1000
RELAXED, NON_BLOCKING, OWN_STREAM = 2, 1, 0x5000
_TYPES = {"p": c_uint64, "i": c_int, "u": c_uint, "s": c_char_p}
_FUNCTIONS = {}
_REFUSAL = b"refused by the fake driver"


class Refused(Exception):
    pass


def status_of(function, arguments):
    """What the driver would return. An exception cannot cross into C."""
    try:
        function(*arguments)
    except Refused as refusal:
        return refusal.args[0]
    except Exception:
        traceback.print_exc()
        return UNKNOWN
    return 0


def need(condition, status=INVALID_VALUE):
    if not condition:
        raise Refused(status)


def exported(arguments):
    """`arguments` has a letter for each: p for a pointer, handle or size, i, u, or s for a string."""

    def register(method):
        _FUNCTIONS[method.__name__] = ctypes.CFUNCTYPE(c_int, *(_TYPES[letter] for letter in arguments))
        return method

    return register


def put(pointer, value, kind=c_uint64):
    kind.from_address(pointer).value = value


def read(pointer, count, kind=c_uint64):
    need(pointer)
    return tuple((kind * count).from_address(pointer))


@dataclass
class Function:
    text: str
    symbol: str
    ordinal: int
    shared_limit: int = 48 << 10


@dataclass
class Launched:
    ordinal: int
    stream: int
    blocks: int
    threads: int
    shared_bytes: int
    values: list
    cluster: int
    context: int
    """Of its stream."""


class Thread(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode = [], 0


class FakeDriver:
    def __init__(self):
        self.thread, self.lock = Thread(), threading.RLock()
        self.images, self.allocations, self.handles = {}, {}, [None]
        self.calls, self.launches, self.dependent_launches = [], [], 0
        self.is_cooperative, self.most_cooperative_blocks = False, 7
        self.stream_ids = {}
        """For handles that stand for another stream than they did at first."""
        self.green_sms, self.green_streams = {}, {}
        """The SMs of each green context, all of which are on GPU 0, and the context of each green stream."""
        self.capturing = None
        """The stream that is being captured."""
        self.fault = 0
        """How a kernel has failed. The next wait reports it once, where a real context would be lost for good."""
        self._callbacks = {name.encode(): kind(self._entry(name)) for name, kind in _FUNCTIONS.items()}

    def _entry(self, name):
        def entry(*arguments):
            with self.lock:
                self.calls.append((name, *arguments))
                return status_of(getattr(self, name), arguments)

        return entry

    def install(self, version=13000):
        self.version = version
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "libcuda.so.1"))
            command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", path]
            subprocess.run([*command, f"-DVERSION={version}"], input=LIBRARY, text=True, check=True)
            library = ctypes.CDLL(path)
        functions = self._callbacks | {b"cuGetProcAddress": library.cuGetProcAddress_v2}
        functions[b"cuDriverGetVersion"] = library.cuDriverGetVersion
        addresses = {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions.items()}
        self._resolve = ctypes.CFUNCTYPE(c_uint64, c_char_p)(lambda name: addresses.get(name, 0))
        c_uint64.in_dll(library, "resolve").value = ctypes.cast(self._resolve, ctypes.c_void_p).value

    def register(self, cubin, text):
        """Say which PTX stands for a cubin. Loading passes no length, so a cubin is known by its address."""
        self.images[ctypes.cast(c_char_p(cubin), ctypes.c_void_p).value] = (cubin, text)

    def named(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    @property
    def ordinal(self):
        need(self.thread.contexts, INVALID_CONTEXT)
        return 0 if self.thread.contexts[-1] in self.green_sms else self.thread.contexts[-1] - FIRST_CONTEXT

    def _context_of(self, stream):
        if stream <= 2:
            need(self.thread.contexts, INVALID_CONTEXT)
            return self.thread.contexts[-1]
        return self.green_streams.get(stream) or FIRST_CONTEXT + (self.ordinal if self.thread.contexts else 0)

    def _handle(self, pointer, thing):
        put(pointer, len(self.handles))
        self.handles.append(thing)

    def _unsafe_in_capture(self):
        need(self.capturing is None or self.thread.capture_mode == RELAXED, CAPTURE_UNSUPPORTED)

    def _allocate(self, pointer, size):
        need(size)
        need(size < MEMORY_BYTES, OUT_OF_MEMORY)
        buffer = np.full(size + 256, 0xCD, np.uint8)
        memory = buffer[-buffer.ctypes.data % 256 :][:size]
        self.allocations[memory.ctypes.data] = (memory, self.ordinal)
        put(pointer, memory.ctypes.data)

    def _owner(self, address, size=1):
        found = [at for start, (memory, at) in self.allocations.items() if 0 <= address - start <= memory.size - size]
        need(found)
        return found[0]

    @exported("u")
    def cuInit(self, flags):
        need(flags == 0)

    @exported("ip")
    def cuGetErrorString(self, status, text):
        put(text, _REFUSAL, c_char_p)

    @exported("p")
    def cuDeviceGetCount(self, count):
        put(count, len(CAPABILITIES), c_int)

    @exported("pi")
    def cuDeviceGet(self, device, ordinal):
        put(device, ordinal, c_int)

    @exported("pii")
    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = CAPABILITIES[device]
        put(value, {16: SM_COUNT, 75: major, 76: minor, 97: (227 if major >= 9 else 99) << 10}[attribute], c_int)

    @exported("pii")
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Fake GPU\0\xff", 10)

    @exported("pi")
    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, FIRST_CONTEXT + device)

    @exported("p")
    def cuCtxGetCurrent(self, context):
        put(context, self.thread.contexts[-1] if self.thread.contexts else 0)

    @exported("p")
    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)

    @exported("p")
    def cuCtxPopCurrent(self, context):
        put(context, self.thread.contexts.pop())

    @exported("p")
    def cuCtxGetDevice(self, device):
        put(device, self.ordinal, c_int)

    @exported("pp")
    def cuStreamGetCtx(self, stream, context):
        put(context, self._context_of(stream))

    @exported("pp")
    def cuStreamGetGreenCtx(self, stream, green):
        put(green, context + 1 if (context := self._context_of(stream)) in self.green_sms else 0)

    @exported("ppi")
    def cuCtxGetDevResource(self, context, resource, kind):
        from cuda.bindings import driver as cu

        need(kind == cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        cu.CUdevResource(_ptr=resource).sm.smCount = self.green_sms.get(context, SM_COUNT)

    @exported("")
    def cuCtxSynchronize(self):
        need(self.ordinal >= 0 and self.capturing is None, CAPTURE_UNSUPPORTED)
        fault, self.fault = self.fault, 0
        need(not fault, fault)

    @exported("p")
    def cuStreamSynchronize(self, stream):
        if stream == OWN_STREAM:
            self._unsafe_in_capture()
        else:
            self.cuCtxSynchronize()

    @exported("pu")
    def cuStreamCreate(self, stream, flags):
        need(flags == NON_BLOCKING)
        put(stream, OWN_STREAM)

    @exported("p")
    def cuStreamDestroy(self, stream):
        need(stream == OWN_STREAM)

    @exported("pp")
    def cuStreamIsCapturing(self, stream, status):
        put(status, stream == self.capturing, c_int)

    @exported("pp")
    def cuStreamGetId(self, stream, identity):
        need(stream != self.capturing, CAPTURE_UNSUPPORTED)
        put(identity, self.stream_ids.get(stream, stream))

    @exported("p")
    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, (self.thread.capture_mode,) = self.thread.capture_mode, read(mode, 1, c_int)
        put(mode, previous, c_int)

    @exported("pu")
    def cuEventCreate(self, event, flags):
        self._handle(event, self.ordinal)

    @exported("pp")
    def cuEventRecord(self, event, stream):
        need(self.handles[event] == self.ordinal, INVALID_HANDLE)

    @exported("ppu")
    def cuStreamWaitEvent(self, stream, event, flags):
        need(self.handles[event] is not None, INVALID_HANDLE)

    @exported("p")
    def cuEventDestroy(self, event):
        self.handles[event] = None

    @exported("pp")
    def cuMemAlloc(self, pointer, size):
        self._unsafe_in_capture()
        self._allocate(pointer, size)

    @exported("p")
    def cuMemFree(self, address):
        self._unsafe_in_capture()
        self.cuMemFreeAsync(address, 0)

    @exported("pp")
    def cuMemPoolCreate(self, pool, properties):
        self._unsafe_in_capture()
        kind, handle_types, location, ordinal = read(properties, 4, c_int)
        need((kind, handle_types, location) == (1, 0, 1))
        self._handle(pool, ordinal)

    @exported("pip")
    def cuMemPoolSetAttribute(self, pool, attribute, value):
        need(attribute == 4 and read(value, 1)[0])

    @exported("pppp")
    def cuMemAllocFromPoolAsync(self, pointer, size, pool, stream):
        need(self.handles[pool] == self.ordinal)
        self._allocate(pointer, size)

    @exported("pp")
    def cuMemFreeAsync(self, address, stream):
        need(address in self.allocations and self._owner(address) == self.ordinal)
        del self.allocations[address]

    @exported("pupp")
    def cuMemsetD8Async(self, address, value, size, stream):
        need(self._owner(address, size) == self.ordinal)
        ctypes.memset(address, value & 0xFF, size)

    @exported("ppp")
    def cuMemcpyHtoD(self, target, source, size):
        need(self._owner(target, size) == self.ordinal)
        ctypes.memmove(target, source, size)

    @exported("ppp")
    def cuMemcpyDtoH(self, target, source, size):
        need(self._owner(source, size) == self.ordinal)
        ctypes.memmove(target, source, size)

    @exported("pppp")
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        need(self._owner(target, size) == self._owner(source, size) == self.ordinal)
        ctypes.memmove(target, source, size)

    @exported("pip")
    def cuPointerGetAttribute(self, value, attribute, address):
        need(attribute == 9)
        put(value, self._owner(address), c_int)

    @exported("pp")
    def cuModuleLoadData(self, module, image):
        self._unsafe_in_capture()
        text = self.images[image][1] if image in self.images else ctypes.string_at(image).decode(errors="replace")
        need(target := re.search(r"\.target sm_(\d+)(\d)", text), INVALID_IMAGE)
        wanted, capability = tuple(map(int, target.groups())), CAPABILITIES[self.ordinal]
        need(
            wanted <= capability
            and (image not in self.images or (wanted[0] == capability[0] and capability != (8, 7))),
            NO_BINARY,
        )
        if image in self.images:
            assembled_by = re.search(rb"Cuda compilation tools, release (\d+)", self.images[image][0])
            need(not assembled_by or int(assembled_by[1]) <= self.version // 1000, INVALID_IMAGE)
        else:
            need(CUDA_OF_PTX[re.search(r"\.version (\S+)", text)[1]] <= self.version, UNSUPPORTED_PTX_VERSION)
        self._handle(module, text)

    @exported("pps")
    def cuModuleGetFunction(self, function, module, symbol):
        need(re.search(rf"\.entry\s+{re.escape(symbol.decode())}\s*\(", self.handles[module]), NOT_FOUND)
        self._handle(function, Function(self.handles[module], symbol.decode(), self.ordinal))

    @exported("pii")
    def cuFuncSetAttribute(self, function, attribute, value):
        need((attribute == 8 and 0 <= value <= 232448) or (attribute, value) == (14, 1))
        if attribute == 8:
            self.handles[function].shared_limit = value

    @exported("ppp")
    def cuOccupancyMaxActiveClusters(self, count, handle, config):
        from cuda.bindings import driver as cu

        found, attribute = cu.CUlaunchConfig(_ptr=config), cu.CUlaunchAttribute(_ptr=read(config + 40, 1)[0])
        need(attribute.id == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        need(found.sharedMemBytes <= self.handles[handle].shared_limit)
        on_an_sm = (228 << 10) // (found.sharedMemBytes + 1024)
        sms = self.green_sms.get(self._context_of(0), SM_COUNT)
        put(count, sms * on_an_sm // attribute.value.clusterDim.x, c_int)

    @exported("piupppppiiii")
    def cuTensorMapEncodeTiled(self, result, kind, rank, address, shape, strides, box, steps, *modes):
        self._encode(result, kind, rank, address, shape, strides, read(box, rank, c_uint), (), steps, modes)

    @exported("piupppppuupiiii")
    def cuTensorMapEncodeIm2col(
        self, result, kind, rank, address, shape, strides, lower, upper, channels, pixels, *rest
    ):
        corners = read(lower, rank - 2, c_int) + read(upper, rank - 2, c_int)
        self._encode(result, kind, rank, address, shape, strides, (channels, pixels), corners, rest[0], rest[1:])

    def _encode(self, result, kind, rank, address, shape, strides, box, corners, steps, modes):
        element = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16")[kind]
        size, (interleave, swizzle, promotion, fill) = int(element.lstrip("usbf")) // 8, modes
        shape, strides, steps = read(shape, rank), read(strides, rank - 1), read(steps, rank, c_uint)
        swizzle = (0, 32, 64, 128)[swizzle]
        need(1 <= rank <= 5 and result % 64 == 0 and address and address % 16 == 0 and self.ordinal >= 0)
        need(all(0 < extent <= 1 << 31 for extent in shape) and all(s % 16 == 0 and s < 1 << 40 for s in strides))
        need(all(0 < side <= 256 for side in box) and box[0] * size % 16 == 0 and box[0] * size <= (swizzle or 2048))
        need((interleave, promotion, fill) == (0, 3, 0))
        self._handle(result, ptx.TensorMap(address, element, shape, strides, box, swizzle, steps, corners))
        put(result + 8, 2**64 - 1)

    @exported("pp")
    def cuTensorMapReplaceAddress(self, result, address):
        need(address and address % 16 == 0 and self.ordinal >= 0)
        self._handle(result, dataclasses.replace(self.handles[read(result, 1)[0]], address=address))
        put(result + 8, 2**64 - 1)

    @exported("pppp")
    def cuLaunchKernelEx(self, config, handle, values, extra):
        """The structures are read through NVIDIA's own declarations of them."""
        from cuda.bindings import driver as cu

        found, count = cu.CUlaunchConfig(_ptr=config), read(config + 48, 1, c_uint)[0]
        assert count == found.numAttrs <= 1
        attribute = cu.CUlaunchAttribute(_ptr=read(config + 40, 1)[0]) if count else None
        self.is_cooperative = bool(count) and attribute.id == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        if self.is_cooperative:
            need(attribute.value.cooperative == 1)
            need(found.gridDimX <= self.most_cooperative_blocks, COOPERATIVE_LAUNCH_TOO_LARGE)
        elif count:
            need(attribute.id == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            self.dependent_launches += attribute.value.programmaticStreamSerializationAllowed
        sizes = (getattr(found, f"{of}Dim{axis}") for of in ("grid", "block") for axis in "XYZ")
        self.cuLaunchKernel(handle, *sizes, found.sharedMemBytes, int(found.hStream), values, extra)

    @exported("puuuuuuuppp")
    def cuLaunchKernel(self, handle, blocks, grid_y, grid_z, threads, block_y, block_z, shared, stream, values, extra):
        function = self.handles[handle]
        need(function.ordinal == self.ordinal, INVALID_HANDLE)
        need(0 < blocks < 1 << 31 and 0 < threads <= 1024 and shared <= function.shared_limit)
        need(grid_y == grid_z == block_y == block_z == 1 and not extra)
        header = re.search(rf"\.entry\s+{re.escape(function.symbol)}\s*\(([^)]*)\)", function.text)[1]
        declared = [item for item in header.split(",") if item.strip()]
        arguments = [
            self.handles[read(pointer, 1)[0]]
            if "[128]" in item
            else ctypes.string_at(pointer, int(re.search(r"\.[bsuf](\d+)\b", item)[1]) // 8)
            for item, pointer in zip(declared, read(values, len(declared)) if declared else (), strict=True)
        ]
        cluster = int(found[1]) if (found := re.search(r"\.reqnctapercluster\s+(\d+)", function.text)) else 1
        need(blocks % cluster == 0)
        context = self._context_of(stream)
        need(cluster <= self.green_sms.get(context, cluster), INVALID_CLUSTER_SIZE)
        self.launches.append(Launched(self.ordinal, stream, blocks, threads, shared, arguments, cluster, context))
        memory = ptx.Memory()
        for allocation, ordinal in list(self.allocations.values()):
            if ordinal == self.ordinal:
                memory.map(allocation, True)
        try:
            shape = {"blocks": blocks, "threads": threads, "shared_bytes": shared, "cluster": cluster}
            ptx.run(function.text, arguments, memory, **shape, symbol=function.symbol, cooperative=self.is_cooperative)
        except ptx.EmulationError as fault:
            print(fault)
            self.fault = LAUNCH_FAILED if fault.kind == "trap" else ILLEGAL_ADDRESS


def pytest_addoption(parser):
    parser.addoption("--fake-cuda", default="13.0", help="The version of CUDA that the fake driver supports.")


def pytest_configure(config):
    from tiledsl.jit.specialization import Specialization

    fake = config.fake_driver = FakeDriver()
    major, minor = map(int, config.getoption("--fake-cuda").split("."))
    fake.install(1000 * major + 10 * minor)
    compiled = Specialization.compiled

    def registering(*arguments):
        compilation = compiled(*arguments)
        fake.register(compilation.cubin, compilation.ptx)
        return compilation

    Specialization.compiled = registering
