"""Whatever LLVM makes of ordinary scalar and vector code, and of libdevice, must compute what NumPy does."""

import math
import struct
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import nvidia
import pytest

from tests.sim.ptx.harness import assert_same, samples
from tiledsl.sim.ptx import Memory, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = {f"i{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)}
FLOATS = {"half": np.float16, "bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": np.float64}
NAMES = {np.dtype(dtype): name for name, dtype in (INTEGERS | FLOATS).items()}


@cache
def libdevice():
    return next(path for root in nvidia.__path__ for path in Path(root).rglob("libdevice*.bc")).read_bytes()


def compiled(text, link):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu="sm_90a", features="+ptx83")
    module = llvm.parse_assembly(f'target triple = "nvptx64-nvidia-cuda"\n{text}')
    module.data_layout = str(machine.target_data)
    if link:
        library = llvm.parse_bitcode(libdevice())
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
        for function in module.functions:
            if not function.is_declaration and function.name != "test":
                function.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


def results(cases, a, b, width=1, declarations=""):
    """Each case is a result type and IR that computes %r from %a and %b, with T for their type and R for its own."""

    def typed(name):
        return name if width == 1 else f"<{width} x {name}>"

    source = typed(NAMES[a.dtype])
    lines = ["%t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()"]
    for name in "ab":
        lines += [
            f"%at{name} = getelementptr {source}, ptr %in{name}, i32 %t",
            f"%{name} = load {source}, ptr %at{name}",
        ]
    for n, (dtype, code) in enumerate(cases):
        result = typed(NAMES[np.dtype(dtype)])
        code = code.replace("%r", f"%r{n}").replace("%x", f"%x{n}").replace("P", typed("i1"))
        lines += code.replace("T", source).replace("R", result).split(";")
        lines += [f"%to{n} = getelementptr {result}, ptr %out{n}, i32 %t", f"store {result} %r{n}, ptr %to{n}"]
    outputs = [np.zeros(len(a), dtype) for dtype, _ in cases]
    parameters = "".join(f", ptr %out{n}" for n in range(len(cases)))
    text = "\n".join(
        [declarations, f"define ptx_kernel void @test(ptr %ina, ptr %inb{parameters}) {{", *lines, "ret void }"]
    )
    memory = Memory()
    arguments = [struct.pack("<Q", memory.map(array)) for array in (a, b, *outputs)]
    run(compiled(text, bool(declarations)), arguments, memory, blocks=1, threads=len(a) // width, shared_bytes=0)
    return outputs


def check(cases, a, b, width):
    outputs = results([(expected.dtype, code) for code, expected in cases], a, b, width)
    for (code, expected), actual in zip(cases, outputs, strict=True):
        try:
            assert_same(actual, expected)
        except AssertionError as error:
            raise AssertionError(code) from error


def comparisons(instruction, table):
    return {
        f"%x = {instruction} {name} T %a, %b; %r = sext P %x to R": -true.astype("i2") for name, true in table.items()
    }


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("name", INTEGERS)
def test_integers(name, width):
    a, b = samples(INTEGERS[name], 1), samples(INTEGERS[name], 2)
    b[(b == 0) | (b == -1)] = 7
    u, v, bits = a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"), 8 * a.itemsize
    count, ten = b & bits - 1, "10" if width == 1 else "splat (" + name + " 10)"
    masked = f"%x = and T %b, {ten.replace('10', str(bits - 1))}"
    simple = {"add": a + b, "sub": a - b, "mul": a * b, "xor": a ^ b, "srem": np.fmod(a, b), "urem": u % v}
    simple |= {"sdiv": (a - np.fmod(a, b)) // b, "udiv": u // v}
    shifts = {"shl": a << count, "ashr": a >> count, "lshr": u >> count.view(u.dtype)}
    calls = {"smin": np.minimum(a, b), "umax": np.maximum(u, v)}
    table = {f"%r = {op} T %a, %b": x.view(a.dtype) for op, x in simple.items()}
    table |= {f"{masked}; %r = {op} T %a, %x": x.view(a.dtype) for op, x in shifts.items()}
    table |= {f"%r = call T @llvm.{op}(T %a, T %b)": x.view(a.dtype) for op, x in calls.items()}
    table[f"%r = sdiv T %a, {ten}"] = (a - np.fmod(a, 10)) // 10
    table[f"%r = urem T %a, {ten}"] = (u % 10).view(a.dtype)
    table["%r = call T @llvm.abs(T %a, i1 0)"] = np.abs(a)
    table["%r = call T @llvm.ctpop(T %a)"] = np.bitwise_count(u).astype(a.dtype)
    table["%x = icmp ult T %a, %b; %r = select P %x, T %b, T %a"] = np.where(u < v, b, a)
    table |= comparisons("icmp", {"eq": a == b, "slt": a < b, "uge": u >= v})
    casts = [("trunc", a, dtype) for dtype in INTEGERS.values() if dtype.itemsize < a.itemsize]
    for dtype in INTEGERS.values():
        casts += [("sext", a, dtype), ("zext", u, dtype)] * (dtype.itemsize > a.itemsize)
    for dtype in np.float16, np.float32, np.float64:
        casts += [("sitofp", a, dtype), ("uitofp", u, dtype)]
    check([*table.items(), *((f"%r = {op} T %a to R", x.astype(dtype)) for op, x, dtype in casts)], a, b, width)


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("name", FLOATS)
def test_floats(name, width):
    a, b = samples(FLOATS[name], 1), samples(FLOATS[name], 2)
    a[a != a], b[b != b] = np.nan, np.nan  # quiet ones
    b[(a == 0) & (b == 0)] = 1
    x, y = a.astype(float), b.astype(float)
    table = {f"%r = {op} T %a, %b": r for op, r in {"fadd": a + b, "fsub": a - b, "fmul": a * b, "fdiv": a / b}.items()}
    unary = {"fabs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint}
    binary = {"minnum": np.fmin, "maximum": np.maximum, "copysign": np.copysign}
    table |= {f"%r = call T @llvm.{op}(T %a)": function(x).astype(a.dtype) for op, function in unary.items()}
    table |= {f"%r = call T @llvm.{op}(T %a, T %b)": function(x, y).astype(a.dtype) for op, function in binary.items()}
    table["%r = fneg T %a"] = -a
    table |= comparisons("fcmp", {"olt": x < y, "une": x != y, "one": (x < y) | (x > y), "uge": ~(x < y)})
    table |= comparisons("fcmp", {"uno": np.isnan(x) | np.isnan(y), "oeq": x == y})
    table["%r = call R @llvm.fptosi.sat(T %a)"] = np.nan_to_num(x).clip(-(2**31), 2**31 - 1).astype("i4")
    casts = [("fpext", f"f{size}") for size in (4, 8) if size > a.itemsize]
    casts += [("fptrunc", f"f{size}") for size in (2, 4) if size < a.itemsize]
    check([*table.items(), *((f"%r = {op} T %a to R", x.astype(dtype)) for op, dtype in casts)], a, b, width)


def test_a_switch_becomes_a_jump_table():
    operations = ["add", "sub", "mul", "and", "or", "xor"]
    cases = " ".join(f"i32 {n}, label %do{op}" for n, op in enumerate(operations))
    blocks = "".join(f"do{op}:; %x{op} = {op} T %a, %b; br label %end;" for op in operations)
    merge = ", ".join(f"[%x{op}, %do{op}]" for op in operations)
    code = f"br label %top; top:; switch T %b, label %end [{cases}]; {blocks} end:; %r = phi T [-1, %top], {merge}"
    a, b = samples("i4"), np.arange(256, dtype="i4") % 7
    assert_same(results([("i4", code)], a, b)[0], np.choose(b, [a + b, a - b, a * b, a & b, a | b, a ^ b, -1]))


@pytest.mark.parametrize(("name", "suffix"), [("float", "f"), ("double", "")])
def test_libdevice(name, suffix):
    """The large arguments take the slow paths, with their local arrays, tables, carries and calls."""
    a, b = samples(FLOATS[name], 1), samples(FLOATS[name], 2)
    b[::2] /= 16
    unary = {f: getattr(np, f) for f in ["exp", "log", "sin", "cos", "tan", "tanh", "expm1", "log1p", "exp2", "log2"]}
    unary |= {"erf": np.vectorize(math.erf), "rsqrt": lambda x: 1 / np.sqrt(x), "atan": np.arctan, "cbrt": np.cbrt}
    binary = {"atan2": np.arctan2, "pow": np.power, "fmod": np.fmod}
    calls = [f"@__nv_{f}{suffix}(T %a)" for f in unary] + [f"@__nv_{f}{suffix}(T %a, T %b)" for f in binary]
    declarations = "\n".join(f"declare T {call}" for call in calls).replace("T", name)
    outputs = results([(a.dtype, f"%r = call T {call}") for call in calls], a, b, declarations=declarations)
    x, y, info = a.astype(float), b.astype(float), np.finfo(a.dtype)
    x[x != x], y[y != y] = np.nan, np.nan
    wanted = [function(x) for function in unary.values()] + [function(x, y) for function in binary.values()]
    for call, actual, expected in zip(calls, outputs, wanted, strict=True):
        tolerance = {"rtol": 4 * info.eps, "atol": 2 * info.smallest_subnormal}
        np.testing.assert_allclose(actual, expected.astype(a.dtype), **tolerance, err_msg=call)
