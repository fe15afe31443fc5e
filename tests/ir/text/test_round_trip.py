"""What is printed parses back to the same kernel, and shorthand means what it is written out as."""

import dataclasses
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tiledsl.ir import dtypes
from tiledsl.ir.builder import Builder
from tiledsl.ir.layouts import Mode, SharedLayout
from tiledsl.ir.nodes import Block, KernelIR, Traversal, Value
from tiledsl.ir.table import OPERATIONS, Attribute
from tiledsl.ir.text import parse_kernel, print_kernel, reference
from tiledsl.ir.types import INDEX, ArrayType, Field, described_array
from tiledsl.ir.verify import verify

ROOT = Path(__file__).parents[3]
EVERY_OPERATION = Path(__file__).with_name("every_operation.tile").read_text(encoding="utf-8")
MATMUL = (ROOT / "examples/matmul.tile").read_text(encoding="utf-8")
PAGE = (ROOT / "docs/ir.md").read_text(encoding="utf-8")
# A sum over a cluster cannot share a kernel with multicast or replicas.
SPLIT = (ROOT / "tests/surface/samples/0.1.0/product_split.scheduled.tile").read_text(encoding="utf-8")
PHASES = Path(__file__).with_name("phases.tile").read_text(encoding="utf-8")
BLACKWELL = Path(__file__).with_name("blackwell.tile").read_text(encoding="utf-8")
RANKS = Path(__file__).with_name("ranks.tile").read_text(encoding="utf-8")
SPARSE = Path(__file__).with_name("sparse.tile").read_text(encoding="utf-8")
SAMPLES = EVERY_OPERATION, SPLIT, PHASES, BLACKWELL, RANKS, SPARSE
TEXTS = [*SAMPLES, MATMUL, *re.findall(r"```tile\n(.*?)```", PAGE, re.DOTALL)]


def structure(kernel):
    """A kernel as nested lists, without names and locations, and with constants and references at their uses."""
    numbers = {value: n for n, value in enumerate([*kernel.params, *map(kernel.sizes.get, sorted(kernel.sizes))])}

    def define(values):
        return [(numbers.setdefault(value, len(numbers)), value.type, value.layout) for value in values]

    def use(value):
        return call(value.op) if value.made_by("constant", "at", "field") else numbers[value]

    def call(op):
        attributes = {k: struct.pack("d", v) if isinstance(v, float) else v for k, v in op.attrs.items()}
        return [op.name, list(map(use, op.operands)), attributes]

    def block(region):
        arguments = define(region.args)
        kept = [op for op in region.ops if op.name not in ("constant", "at", "field")]
        ops = [[call(op), list(map(block, op.regions)), define(op.results)] for op in kept]
        return [arguments, ops, list(map(use, region.yields))]

    return [kernel.name, [(p.name, p.type) for p in kernel.params], kernel.traversal, block(kernel.body)]


def assert_round_trip(kernel):
    text = print_kernel(kernel)
    again = parse_kernel(text.encode().decode())
    assert structure(again) == structure(kernel)
    assert print_kernel(again) == text


def wrap(body):
    return parse_kernel(f"tile 1\nkernel k(x: f16[N], n: i64, h: f16) {{\n{body}\n}}".replace(";", "\n"))


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: re.search(r"kernel (.*?)\(", text)[1])
def test_valid_texts_verify_and_round_trip(text):
    kernel = parse_kernel(text)
    assert verify(kernel) == []
    assert all(op.location for op in kernel.body.walk())
    assert_round_trip(kernel)


def test_the_samples_have_every_operation():
    samples = map(parse_kernel, SAMPLES)
    assert {op.name for sample in samples for op in sample.body.walk()} == set(OPERATIONS)


def test_facts_layouts_and_attributes_are_read():
    kernel = parse_kernel(EVERY_OPERATION)
    ops = {op.name: op for op in reversed(list(kernel.body.walk()))}
    assert [param.type for param in kernel.params[:3]] == [
        ArrayType(dtypes.float32, ("M", "N"), unit_axis=0, aligned=True, whole=True),
        ArrayType(dtypes.float32, ("M", "N"), same_as="x"),
        described_array(dtypes.float16, ("size 0", 16)),
    ]
    assert kernel.traversal == Traversal((1, 0), 8, (1,), 2, 2)
    assert ops["require"].attrs["message"] == 'a "quoted" # message\n, é'
    assert ops["pipeline"].attrs["fields"][0] == Field("a", dtypes.float16, (64, 16), SharedLayout(1, 16, 32, 8, 16))
    assert ops["reduce"].result.layout.lanes == (Mode(4), Mode(8, 0, 1))
    assert [bool(region.args[0].layout) for region in ops["while"].regions] == [True, False]


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("for k in tiles(N, 8) {;}", "for i in range(0, N, 8) {; k = span(i, N, size=8);}"),
        ("for k in tiles(n, N, 8) {; -k.start;}", "for i in range(n, N, 8) {; span(i, N, size=8); neg(i);}"),
        ("for i in n {;}", "for i in range(0, n, 1) {;}"),
        ("for i in range(2, n) {;}", "for i in range(2, n, 1) {;}"),
        ("grid m in tiles(N, 8) {;}", "c = cdiv(N, 8); grid i in c {; span(mul(i, 8), N, size=8);}"),
        ("grid m in tiles(n, N, 8) {;}", "grid i in cdiv(N - n, 8) {; span(n + i * 8, N, size=8);}"),
        ("y = full(1) : f16[4]", "broadcast(constant(value=1.0, dtype=f16), shape=[4])"),
        ("y: f32 = cast(h)", "cast(h, dtype=f32)"),
        ("n - 1 - n * 2 < -n ** 2", "lt(sub(sub(n, 1), mul(n, 2)), neg(pow(n, 2)))"),
        ("n | n ^ n & n << 1 + n", "or(n, xor(n, and(n, shl(n, add(1, n)))))"),
        ("2 * h", "mul(2.0_f16, h)"),
        ("where(n > 0, 0, -inf)", "where(gt(n, 0_i64), 0.0_f32, -inf_f32)"),
        ("store(x[0], n)", "store(at(x, 0), cast(n, dtype=f16), true)"),
        ("load(x[0], fill=1)", "load(x[0], true, 1.0_f16)"),
        ("while v < 1 carry v = h {; yield 2;}", "while carry v = h {; yield lt(v, 1);} do w {; yield 2.0_f16;}"),
    ],
)
def test_shorthand(short, long):
    assert structure(wrap(short)) == structure(wrap(long))


def _any_constant(dtype):
    if dtype.is_float:
        patterns = st.binary(min_size=8, max_size=8).map(lambda bits: struct.unpack("d", bits)[0])
        return st.tuples(st.floats() | patterns, st.just(dtype))
    return st.tuples(st.integers(*dtype.limits), st.just(dtype))


@settings(max_examples=200, deadline=None)
@given(st.sampled_from(dtypes.DTYPES).flatmap(_any_constant))
@example((-0.0, dtypes.float16))
@example((-float("nan"), dtypes.float8_e4m3fn))
@example((5e-324, dtypes.float64))
@example((-(2**63), dtypes.int64))
def test_numbers_round_trip_exactly(constant):
    value, dtype = constant
    array = Value(described_array(dtype, (4,)), "x")
    kernel = KernelIR("k", [array], {}, Block())
    builder = Builder(kernel.body)
    number, true = builder.constant(value, dtype), builder.constant(True, dtypes.bool_)
    loaded = builder.emit("load", builder.emit("at", array, builder.constant(0)), true, number)
    builder.emit("where", true, number, loaded)
    builder.emit("where", true, number, number)
    builder.emit("cast", number, dtype=dtypes.float32)
    assert_round_trip(kernel)


AWKWARD = ["for", "inf", "nan_f16", "true", "v1", "a", "a_1", "tile", "facts", "full", "range", "1", "²", "`", "#", ")"]
NAMES = st.sampled_from(AWKWARD) | st.text(st.characters(), min_size=1, max_size=4)


@settings(max_examples=200, deadline=None)
@given(st.lists(NAMES, min_size=2, max_size=2, unique=True), st.lists(NAMES, min_size=10, max_size=10))
def test_any_names_round_trip(signature, names):
    (array, size), names = signature, iter(names)
    param = Value(described_array(dtypes.int64, (size,)), array)
    kernel = KernelIR(next(names), [param], {size: Value(INDEX, size)}, Block())
    builder, field = Builder(kernel.body), Field(next(names), dtypes.int8, (4,))
    queue = builder.emit("pipeline", name=next(names), depth=1, fields=(field,))
    with builder.inside(Block()) as role:
        with builder.inside(Block([Value(INDEX, next(names)), Value(INDEX, next(names))])) as body:
            reference = builder.emit("at", param, body.args[0])
            body.yields = [builder.emit("add", builder.emit("load", reference), body.args[1])]
            reference.name, body.yields[0].name = next(names), next(names)
        builder.op("for", [kernel.sizes[size]] * 4, regions=[body]).result.name = next(names)
        builder.emit("read", builder.emit("field", builder.emit("wait", queue), name=field.name))
        builder.op("assert", [builder.constant(True, dtypes.bool_)], {"message": next(names)})
    builder.op("role", attrs={"name": next(names), "warps": 1}, regions=[role])
    assert_round_trip(kernel)


def test_new_operations_and_attributes_need_no_syntax(monkeypatch):
    extra = Attribute("copies", "int", 1)
    for name, like in ("role", "role"), ("pipeline", "pipeline"), ("sweep", "scan"), ("halve", "neg"):
        changed = dataclasses.replace(OPERATIONS[like], name=name, attributes=(*OPERATIONS[like].attributes, extra))
        monkeypatch.setitem(OPERATIONS, name, changed)
    kernel = wrap(
        "pipeline q[1](a: f16[8], copies=2); role r(warps=1, copies=2) {;"
        "sweep(iota(size=4, dtype=i32), axis=0, copies=2) with a, b {; yield halve(b, copies=2);};}"
    )
    assert sum(op.attrs.get("copies") == 2 for op in kernel.body.walk()) == 4
    assert_round_trip(kernel)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("  ", "\t"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.replace("\n", '  # 行列 "{( \u2028 \f\n'),
        lambda text: text.rstrip(),
    ],
)
def test_files_saved_in_other_ways(change):
    text = change(MATMUL)
    kernel, lines = parse_kernel(text), re.split("\r\n|\r|\n", text)
    assert structure(kernel) == structure(parse_kernel(MATMUL))
    where = next(op.location for op in kernel.body.walk() if op.name == "await")
    assert lines[where.line - 1][where.column - 1 : where.end_column - 1] == "await(pending)"


def test_printing_and_signatures_do_not_load_lark():
    code = "import sys, tiledsl.ir.text as t; t.parse_signature('f32[N]'); assert 'lark' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_reference_page_is_current():
    assert reference.updated(PAGE) == PAGE, "run: python -m tests.docs"
