"""Single instructions against Python's exact integers and fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.sim.ptx.harness import assert_same, element, evaluate, launch, samples

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = {f"{s}{bits}": np.dtype(f"{k}{bits // 8}") for s, k in ("si", "uu") for bits in (16, 32, 64)}
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = ["rn", "rz", "rm", "rp"]


def wrapped(numbers, dtype):
    dtype = np.dtype(dtype)
    return np.array([n % 256**dtype.itemsize for n in numbers], f"u{dtype.itemsize}").view(dtype)


def each(function, *arrays):
    return [function(*values) for values in zip(*(array.tolist() for array in arrays), strict=True)]


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_arithmetic(name):
    dtype = INTEGERS[name]
    a, b, bits = samples(dtype, 1), samples(dtype, 2), 8 * dtype.itemsize
    b[b == 0] = 3
    rules = {
        "mul.lo": lambda x, y: x * y,
        "mul.hi": lambda x, y: x * y >> bits,
        "div": lambda x, y: math.trunc(Fraction(x, y)),
        "rem": lambda x, y: x - y * math.trunc(Fraction(x, y)),
        "min": min,
        "sub": lambda x, y: x - y,
    }
    for opcode, rule in rules.items():
        assert_same(evaluate(f"{opcode}.{name}", dtype, a, b), wrapped(each(rule, a, b), dtype))
    counts = np.abs(samples("i4", 3)).view("u4")
    shifted = each(lambda x, n: x >> min(n, 99), a, counts)
    assert_same(evaluate(f"shr.{name}", dtype, a, counts), wrapped(shifted, dtype))
    shifted = each(lambda x, n: x << min(n, 99), a, counts)
    assert_same(evaluate(f"shl.b{bits}", dtype, a, counts), wrapped(shifted, dtype))
    if bits < 64:
        double = f"{dtype.kind}{bits // 4}"
        assert_same(evaluate(f"mul.wide.{name}", double, a, b), each(lambda x, y: x * y, a, b))


def _permuted(a, b, selector):
    source, nibbles = (a | b << 32).to_bytes(8, "little"), [selector >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(bytes(255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in nibbles), "little")


def _signed_field(a, start, length):
    start, length = start & 255, length & 255
    sign = a >> min(start + length - 1, 31) & 1 if length else 0
    return sum((a >> start + i & 1 if i < length and start + i < 32 else sign) << i for i in range(32))


@pytest.mark.parametrize(
    ("opcode", "rule"),
    [
        ("prmt.b32", _permuted),
        ("bfe.s32", _signed_field),
        ("bfe.u32", lambda a, start, length: a >> (start & 255) & (1 << (length & 255)) - 1),
        ("shf.l.wrap.b32", lambda a, b, n: (a | b << 32) << n % 32 >> 32),
        ("shf.r.clamp.b32", lambda a, b, n: (a | b << 32) >> min(n, 32)),
        ("bmsk.clamp.b32", lambda start, n: (1 << min(n, 32)) - 1 << min(start, 32)),
        ("szext.wrap.u32", lambda a, n: a % (1 << n % 32)),
        ("popc.b32", lambda a: a.bit_count()),
        ("clz.b32", lambda a: 32 - a.bit_length()),
        ("bfind.u32", lambda a: a.bit_length() - 1),
        ("brev.b32", lambda a: int(f"{a:032b}"[::-1], 2)),
        ("dp4a.u32.u32", lambda a, b, c: c + sum((a >> i & 255) * (b >> i & 255) for i in (0, 8, 16, 24))),
    ],
)
def test_bit_operations(opcode, rule):
    operands = [samples("u4", seed) for seed in range(rule.__code__.co_argcount)]
    assert_same(evaluate(opcode, "u4", *operands), wrapped(each(rule, *operands), "u4"))


def test_lookup_insertion_and_carries():
    a, b, out = samples("u8", 1, 128), samples("u8", 2, 128), np.zeros((128, 6), "u4")
    body = f"""{element(0, 8)} {element(1, 8)} {element(2, 24)}
        ld.global.v2.b32 {{%r0, %r1}}, [%d0]; ld.global.v2.b32 {{%r2, %r3}}, [%d1];
        add.cc.u32 %r4, %r0, %r2; addc.u32 %r5, %r1, %r3; st.global.v2.b32 [%d2], {{%r4, %r5}};
        sub.cc.u32 %r4, %r0, %r2; subc.u32 %r5, %r1, %r3; st.global.v2.b32 [%d2+8], {{%r4, %r5}};
        lop3.b32 %r4, %r0, %r1, %r2, 0xEA; bfi.b32 %r5, %r0, %r1, 28, 8; st.global.v2.b32 [%d2+16], {{%r4, %r5}};"""
    launch(body, a, b, out)
    (low, high), other = a.view("u4").reshape(-1, 2).T, b.astype("u4")
    np.testing.assert_array_equal(out.view("u8")[:, :2].T, [a + b, a - b])
    np.testing.assert_array_equal(out[:, 4:].T, [low & high | other, high & 0x0FFFFFFF | low << 28])


def round_exactly(value, dtype, mode):
    """A fraction in a floating-point type, from the definition of the rounding mode."""
    info = ml_dtypes.finfo(dtype)
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](value / step) * step
    sign = -1 if value < 0 else 1
    if abs(result) > float(info.max):
        return sign * (math.inf if mode in ("rn", "rp" if sign > 0 else "rm") else float(info.max))
    return math.copysign(result, sign)


def check_rounding(opcode, dtype, mode, exact, *operands):
    actual = evaluate(opcode, dtype, *operands).astype(float)
    columns = [x.tolist() if x.dtype.kind in "iu" else x.astype(float).tolist() for x in operands]
    for result, *values in zip(actual, *columns, strict=True):
        if all(map(math.isfinite, values)):
            assert result == round_exactly(exact(*map(Fraction, values)), dtype, mode), values


@pytest.mark.parametrize(("name", "mode"), [(n, m) for n in FLOATS for m in (MODES if "16" not in n else ["rn"])])
def test_arithmetic_is_correctly_rounded(name, mode):
    dtype = FLOATS[name]
    a, b, c = (samples(dtype, seed) for seed in range(3))
    c[::3] = -(a * b)[::3]
    check_rounding(f"fma.{mode}.{name}", dtype, mode, lambda x, y, z: x * y + z, a, b, c)
    check_rounding(f"sub.{mode}.{name}", dtype, mode, lambda x, y: x - y, a, b)
    check_rounding(f"mul.{mode}.{name}", dtype, mode, lambda x, y: x * y, a, b)
    if "16" not in name:
        check_rounding(f"div.{mode}.{name}", dtype, mode, lambda x, y: x / y, a[b != 0], b[b != 0])


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_fma_rounds_once_and_keeps_special_values(name):
    dtype = FLOATS[name]
    eps, big = float(np.finfo(dtype).eps), float(np.finfo(dtype).max)
    cases = [
        (1 + eps, (1 - eps) * eps / 2, 1 + eps, 1 + eps),  # just short of a tie
        (big, 2, -big, big),
        (big, big, -np.inf, -np.inf),
        (np.inf, 0, 1, np.nan),
        (-0.0, 1, -0.0, -0.0),
        (3, 1, -3, 0.0),
    ]
    a, b, c, expected = np.array(cases, dtype).T
    assert_same(evaluate(f"fma.rn.{name}", dtype, a, b, c), expected.copy())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "pair", ["f32.f64", "f16.f32", "bf16.f32", "f16.f64", "bf16.f64", "f32.s32", "f32.u64", "f64.s64", "bf16.s64"]
)
def test_conversions_are_correctly_rounded(pair, mode):
    to, source = pair.split(".")
    values = samples((FLOATS | INTEGERS)[source])
    if source in ("s64", "u64"):
        values[:2] = (1 << 62) + (1 << 38) + 1, (1 << 62) + (1 << 54) + 1  # ties, once rounded to float64
    check_rounding(f"cvt.{mode}.{pair}", FLOATS[to], mode, lambda x: x, values)


@pytest.mark.parametrize("to", INTEGERS)
@pytest.mark.parametrize(("mode", "rule"), [("rzi", math.trunc), ("rni", round), ("rmi", math.floor)])
def test_conversion_to_integers_saturates(to, mode, rule):
    values, limits = samples("f4"), np.iinfo(INTEGERS[to])
    values = values[values == values]
    expected = each(lambda x: rule(min(max(x, limits.min), limits.max)), values)
    assert_same(evaluate(f"cvt.{mode}.{to}.f32", INTEGERS[to], values), expected)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_fp8_saturates_and_packs_the_first_source_high(name, dtype):
    high, low, largest = samples("f4", 1), samples("f4", 2), float(ml_dtypes.finfo(dtype).max)
    packed = evaluate(f"cvt.rn.satfinite.{name}x2.f32", "u2", high, low)
    expected = np.stack([low, high], 1).clip(-largest, largest).astype(dtype).ravel()
    assert_same(packed.view(dtype), expected)
    assert_same(evaluate(f"cvt.rn.f16x2.{name}x2", "u4", packed).view("f2"), expected.astype("f2"))


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("min.f32", [[0.0, -0.0, np.nan, 1], [-0.0, 0.0, 2, np.nan]], [-0.0, -0.0, 2, 1]),
        ("max.f32", [[0.0, -0.0, np.nan, np.nan], [-0.0, 0.0, 2, np.nan]], [0.0, 0.0, 2, np.nan]),
        ("max.NaN.f32", [[1, np.nan, 3], [np.nan, 2, 2]], [np.nan, np.nan, 3]),
        ("copysign.f32", [[-1, 1], [5, -6]], [-5, 6]),
        ("cvt.sat.f32.f32", [[np.nan, -1, 0.25, 7]], [0, 0, 0.25, 1]),
        ("cvt.rna.tf32.f32", [[1 + 2**-11, -1 - 2**-11, 1 + 2**-12]], [1 + 2**-10, -1 - 2**-10, 1]),
        ("ex2.approx.ftz.f32", [[-130, 3, -np.inf]], [0, 8, 0]),
        ("ex2.approx.f32", [[-130]], [2**-130]),
        ("add.rm.f32", [[1, 0], [-1, 0]], [-0.0, 0.0]),
        ("mul.ftz.f32", [[-(2**-130), 2**-100], [2**20, 2**-30]], [-0.0, 0.0]),
        ("sqrt.rp.f32", [[4, 1 + 2**-23]], [2, 1 + 2**-23]),
    ],
)
def test_edges_of_float32(opcode, operands, expected):
    assert_same(evaluate(opcode, "f4", *np.array(operands, "f4")), expected)
