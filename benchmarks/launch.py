"""Host time for a warm launch, beside Triton's, with a breakdown: `python -m benchmarks.launch`.

Each figure is the median over batches of calls. Batches of all candidates are shuffled, and each starts on an idle GPU
and is too short to fill the driver's queue, so no call waits for the GPU.
"""

import argparse
import ctypes
import functools
import itertools
import json
import random
import statistics
import sys
import time
from pathlib import Path

import tiledsl as tile
from examples.matmul import matmul
from tiledsl import ops
from tiledsl.integrations import checks, replay
from tiledsl.runtime import driver, interop, torch_state
from tiledsl.runtime.argument_buffers import KNOWN_MAPS

try:
    import torch
except ImportError:
    sys.exit("This benchmark needs a GPU and a CUDA build of torch.")
try:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:
    triton = None

BATCH = 200
ADD_SIZE, MATMUL_SIZE = 4096, 256
SETS = KNOWN_MAPS + 8
"""Of arrays that take turns: so many that every call must encode its tensor maps."""


@tile.kernel
def add(x, y, out, B: tile.Const[int] = 1024):
    assert x.shape == y.shape == out.shape
    for n in tile.grid(tile.tiles(x.shape[0], B)):
        out[n] = x[n] + y[n]


if triton:

    @triton.jit
    def triton_add(x, y, out, size, B: tl.constexpr):
        n = tl.program_id(0) * B + tl.arange(0, B)
        tl.store(out + n, tl.load(x + n, mask=n < size) + tl.load(y + n, mask=n < size), mask=n < size)

    @triton.jit
    def triton_matmul(a, b, c, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
        m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            acc = tl.dot(a.load([m, k]), b.load([k, n]), acc)
        c.store([m, n], acc.to(tl.bfloat16))


def add_with_triton(x, y, out):
    triton_add[(ADD_SIZE // 1024,)](x, y, out, ADD_SIZE, B=1024)


def matmul_with_triton(a, b, c):
    describe, grid = TensorDescriptor.from_tensor, (MATMUL_SIZE // 128, MATMUL_SIZE // 128)
    descriptors = describe(a, [128, 64]), describe(b, [64, 128]), describe(c, [128, 128])
    triton_matmul[grid](*descriptors, MATMUL_SIZE, BM=128, BN=128, BK=64)


def operands(*shape, dtype=torch.float32):
    return tuple(torch.randn(shape, device="cuda", dtype=dtype) for _ in range(3))


def checked(call, sets, reference):
    """`call`, and its arguments in turn, once it has been right for each of them three times over."""
    for a, b, out in sets * 3:
        out.fill_(float("nan"))
        call(a, b, out)
        torch.testing.assert_close(out.float(), reference(a.float(), b.float()), rtol=0.02, atol=0.2)
    return call, itertools.cycle(sets)


def whole_calls():
    """By name, something that makes a function and an endless supply of its arguments."""
    vectors, matrices = [operands(ADD_SIZE)], [operands(MATMUL_SIZE, MATMUL_SIZE, dtype=torch.bfloat16)]
    moving = [operands(MATMUL_SIZE, MATMUL_SIZE, dtype=torch.bfloat16) for _ in range(SETS)]
    shapes = [operands(ADD_SIZE + 16 * number) for number in range(4)]
    large = operands(1 << 18)
    # Fresh views are made outside the timed loop.
    unseen = (tuple(each[:size] for each in large) for size in itertools.cycle(range(1 << 17, 1 << 18, 4)))
    return {
        "add": lambda: checked(add.with_options(), vectors, torch.add),
        "Triton add": lambda: checked(add_with_triton, vectors, torch.add),
        "torch.add": lambda: checked(lambda x, y, out: torch.add(x, y, out=out), vectors, torch.add),
        "add, four shapes in turn": lambda: checked(add.with_options(), shapes, torch.add),
        "add, a new shape each time": lambda: (checked(add.with_options(), [large], torch.add)[0], unseen),
        "add, as a torch operation": lambda: checked(add.torch_op("benchmarks::add"), vectors, torch.add),
        "matmul": lambda: checked(matmul.with_options(), matrices, torch.matmul),
        "matmul, new pointers": lambda: checked(matmul.with_options(), moving, torch.matmul),
        "matmul, a new shape each time": lambda: new_rows(matmul.with_options()),
        "ops linear, a new shape each time": lambda: new_rows(lambda x, weight, _: ops.linear(x, weight)),
        "Triton matmul, new pointers": lambda: checked(matmul_with_triton, moving, torch.matmul),
    }


def new_rows(call):
    """Calls of a layer with numbers of rows that it has not seen, once others have compiled its variants."""
    x, out = (torch.randn(4096, MATMUL_SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    weight, counts = x[:MATMUL_SIZE].clone(), range(2049, 4097)
    for rows in [*counts[::16], *counts[1::16]]:
        call(x[:rows], weight, out[:rows])
    unseen = [rows for number, rows in enumerate(counts) if number % 16 > 1]
    return call, ((x[:rows], weight, out[:rows]) for rows in itertools.cycle(random.sample(unseen, len(unseen))))


def repeated(function, *arguments):
    for _ in range(3):
        function(*arguments)
    return function, itertools.repeat(arguments)


def with_backward(function, *arguments):
    given = [each.detach().requires_grad_() for each in arguments]
    upstream = torch.ones_like(function(*given))
    return repeated(lambda: torch.autograd.grad(function(*given), given, upstream))


def operations():
    """Some of `tiledsl.ops` beside torch's, and the steps that they add to a launch."""
    x, weight, _ = operands(MATMUL_SIZE, MATMUL_SIZE, dtype=torch.bfloat16)
    heads, cases = operands(1, 2, 128, 64, dtype=torch.bfloat16), {}
    for name, home in (("ops", ops), ("torch", torch.nn.functional)):
        for label, function, arguments in (
            ("linear", home.linear, (x, weight)),
            ("rms_norm", lambda x, weight, home=home: home.rms_norm(x, (MATMUL_SIZE,), weight, 1e-5), (x, weight[0])),
            ("attention", functools.partial(home.scaled_dot_product_attention, is_causal=True), heads),
        ):
            cases[f"{name} {label}"] = functools.partial(repeated, function, *arguments)
            cases[f"{name} {label}, with its backward"] = functools.partial(with_backward, function, *arguments)
    return cases | {
        "  one check_array": lambda: repeated(checks.check_array, "x", x, checks.FLOATS, ("M", "N"), weight),
        "  the signature of two tensors": lambda: repeated(lambda: replay.signature_of((x, weight))),
        "  one allocation": lambda: repeated(lambda: torch.empty_strided((8,), (1,), dtype=x.dtype, device=x.device)),
    }


def warmed(kernel, arrays):
    """What a kernel has prepared for some arrays, and the argument buffer that it launches from."""
    kernel = kernel.with_options()
    for _ in range(3):
        kernel(*arrays)
    (prepared,) = kernel._prepared.values()
    return prepared, prepared.launch._idle[0]


def parts():
    """The steps of a warm launch, and the other routes to the driver. Each has the cost of the timing loop in it."""
    vectors, matrices = operands(ADD_SIZE), operands(MATMUL_SIZE, MATMUL_SIZE, dtype=torch.bfloat16)
    (prepared, buffer), (_, matmul_buffer) = warmed(add, vectors), warmed(matmul, matrices)
    launcher, cu, (_, call, _) = prepared.launch, driver.api(), buffer.calls[0]
    addresses = dict(zip(("x", "y", "out"), (each.data_ptr() for each in vectors), strict=True))
    base, (function,), (launch,) = ctypes.addressof(buffer.words), launcher._functions, launcher.wiring.launches
    config = base + 8 * launcher.wiring.configs[0]
    table = config + 56
    shape = (ADD_SIZE // 1024, 1, 1, launch.threads, 1, 1, launch.shared_bytes)

    def fixed(function, *arguments):
        function(*arguments)
        # The supply keeps alive the arrays and argument buffers that the arguments point into.
        return function, (arguments for _ in itertools.repeat((vectors, matrices, buffer, matmul_buffer)))

    def on_a_map(make):
        tensor_map = matmul_buffer.maps[0]
        return make(tensor_map, tensor_map.address)

    pointer = ctypes.c_void_p.from_param
    return {
        "  the timing loop": lambda: fixed(int),
        "  layout guard": lambda: fixed(interop.layout_guard(vectors), *vectors),
        "  one data_ptr": lambda: fixed(vectors[0].data_ptr),
        "  guards on globals": lambda: fixed(prepared.is_current),
        "  version bump": lambda: fixed(torch_state.version_bumper(), vectors[2:]),
        "  current stream": lambda: fixed(launcher.own_stream, 0),
        "  launcher.start": lambda: fixed(launcher.start, 0, [addresses[name] for name in launcher.wiring.names]),
        "    cuCtxGetCurrent, ctypes": lambda: fixed(driver.entry("cuCtxGetCurrent"), buffer.context_out),
        "    cuLaunchKernelEx, ctypes": lambda: fixed(driver.entry("cuLaunchKernelEx"), *call),
        "  one tensor map, remembered": lambda: on_a_map(lambda each, address: fixed(each.encode, address)),
        "  cuTensorMapReplaceAddress, ctypes": lambda: on_a_map(
            lambda each, at: fixed(driver.entry("cuTensorMapReplaceAddress"), pointer(each.pointer), pointer(at))
        ),
        "not used: cuLaunchKernel, ctypes": lambda: fixed(
            driver.entry("cuLaunchKernel"), pointer(function), *shape, None, pointer(table), None
        ),
        "not used: cuLaunchKernelEx, cuda.bindings": lambda: fixed(
            cu.cuLaunchKernelEx, cu.CUlaunchConfig(_ptr=config), cu.CUfunction(function), table, 0
        ),
        "not used: cuCtxGetCurrent, cuda.bindings": lambda: fixed(cu.cuCtxGetCurrent),
    }


def microseconds(call, arguments):
    batch = list(itertools.islice(arguments, BATCH))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for each in batch:
        call(*each)
    return (time.perf_counter() - start) / BATCH * 1e6


def measure(rounds, only):
    """The time of each, and why any could not be timed."""
    ready, failures = {}, {}
    for name, make in (whole_calls() | parts() | operations()).items():
        try:
            if only in name and (triton or not name.startswith("Triton")):
                ready[name] = make()
        except Exception as fault:
            failures[name] = f"{type(fault).__name__}: {fault}"
    samples = {name: [] for name in ready}
    for _ in range(rounds):
        for name in random.sample(list(ready), len(ready)):
            samples[name].append(microseconds(*ready[name]))
    torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}, failures


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch", description=__doc__)
    parser.add_argument("--rounds", type=int, default=51, metavar="N", help="take the median of N batches (51)")
    parser.add_argument("--only", default="", metavar="TEXT", help="the calls whose name holds this")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the times to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU and a CUDA build of torch.")
    times, failures = measure(max(arguments.rounds, 1), arguments.only)
    print(driver.gpu(0).device.name)
    for name, took in times.items():
        baseline = f"Triton {name}"
        ratio = f"  {took / times[baseline]:.2f} of Triton's" if baseline in times else ""
        print(f"{name:46}{took:8.2f} µs{ratio}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"microseconds": times, "failures": failures}, indent=2) + "\n")
    if failures:
        sys.exit("\n".join(f"FAILED {name.strip()}: {text}" for name, text in failures.items()))


if __name__ == "__main__":
    main()
