"""wgmma against NumPy. Operands are placed by the manual's table of canonical layouts, in its own notation."""

import ml_dtypes
import numpy as np
import pytest

from tests.sim.ptx.harness import SEEDS, broken, element, launch, reports, wait

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
}
REGION, LEADING, STRIDE = 32768, 2048, 1024
FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
WAIT = "wgmma.wait_group.sync.aligned 0;"


def placed(matrix, swizzle, mn_major):
    """The bytes of shared memory for a rows x K matrix, and its descriptor's bits besides the address."""
    (rows, depth), size = matrix.shape, matrix.itemsize
    t, chunks = 16 // size, max(swizzle // 16, 1)
    leading, stride = (LEADING, STRIDE) if mn_major and swizzle else (128, STRIDE)
    lbo, sbo = leading // size, stride // size
    if mn_major:
        outer, inner = (lbo, sbo) if swizzle else (sbo, lbo)
        layout = [(t, 1), (chunks, t), (rows, outer)], [(8, chunks * t), (depth, inner)]
    else:
        layout = [(8, chunks * t), (rows, sbo)], [(t, 1), (2, t if swizzle else lbo)]
    image = np.full(REGION, 0x7F, np.uint8)
    for index in np.ndindex(matrix.shape):
        offset = 0
        for coordinate, mode in zip(index, layout, strict=True):
            for extent, step in mode:
                coordinate, digit = divmod(coordinate, extent)
                offset += digit * step * size
        image.view(matrix.dtype)[(offset ^ (offset // 128 % chunks) * 16) // size] = matrix[index]
    return image, {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62 | stride // 16 << 32 | leading // 16 << 16


def fragments(matrix):
    """The A operand as four registers for each thread."""
    per = 4 // matrix.itemsize
    held = np.zeros((128, 4, per), matrix.dtype)
    for thread, register, part in np.ndindex(held.shape):
        row = thread // 32 * 16 + thread % 32 // 4 + register % 2 * 8
        held[thread, register, part] = matrix[row, (register // 2 * 4 + thread % 4) * per + part]
    return held


def run_wgmma(a, b, types, swizzle=128, majors=(0, 0), in_registers=False, edit=("", ""), seed=0):
    """a @ b.T, added to itself by a second instruction."""
    n, result = len(b), types[:3]
    (a_image, a_bits), (b_image, b_bits) = placed(a, swizzle, majors[0]), placed(b, swizzle, majors[1])
    count = n // (4 if result == "f16" else 2)
    out = np.zeros((128, n // 2), {"f32": "f4", "f16": "f2", "s32": "i4"}[result])
    flags = ", 1, 1" * (result != "s32") + "".join(f", {m}" for m in majors[in_registers:]) * (a.itemsize == 2)
    accumulator = ", ".join(f"%r{10 + i}" for i in range(count))
    multiply = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{a.shape[1]}.{types} {{{accumulator}}},"
        f" {'{%r4, %r5, %r6, %r7}' if in_registers else '%d5'}, %d6"
    )
    barrier = f"%smem+{2 * REGION}"
    body = f"""@%first mbarrier.init.shared.b64 [{barrier}], 1; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {2 * REGION};
        @%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
            [%smem], [%a0], {2 * REGION}, [{barrier}];
        {wait(barrier, 0)} {element(1, 16)} ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%d1];
        shr.u32 %r0, %smem, 4; cvt.u64.u32 %d4, %r0;
        add.u64 %d5, %d4, {a_bits}; add.u64 %d6, %d4, {b_bits + REGION // 16};
        {element(2, 4 * count)} {FENCE} {multiply}, 0{flags}; {multiply}, 1{flags}; {COMMIT} {WAIT}
        {" ".join(f"st.global.b32 [%d2+{4 * i}], %r{10 + i};" for i in range(count))}"""
    image = np.concatenate([a_image, b_image])
    launch(broken(body, *edit), image, fragments(a), out, shared=2 * REGION + 8, seed=seed)
    matrix = np.zeros((64, n))
    for thread, i in np.ndindex(out.shape):
        matrix[thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2] = out[
            thread, i
        ]
    return matrix / 2


def operands(types="f32.f16.f16", n=80):
    rng, (a, b) = np.random.default_rng(0), (np.dtype(TYPES[name]) for name in types.split(".")[1:])
    return (rng.integers(-4, 5, (rows, 32 // a.itemsize)).astype(dtype) for rows, dtype in ((64, a), (n, b)))


def exact(a, b):
    return a.astype(float) @ b.astype(float).T


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("majors", [(0, 0), (0, 1), (1, 0)])
def test_layouts(swizzle, majors):
    a, b = operands()
    np.testing.assert_array_equal(run_wgmma(a, b, "f32.f16.f16", swizzle, majors), exact(a, b))


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize("types", ["f32.bf16.bf16", "f16.f16.f16", "f32.tf32.tf32", "f32.e4m3.e5m2", "s32.s8.u8"])
def test_types(types, in_registers):
    a, b = operands(types, 24)
    np.testing.assert_array_equal(run_wgmma(a, b, types, 64, in_registers=in_registers), exact(a, b))


def test_tf32_truncates():
    a, b = operands("f32.tf32.tf32", 8)
    np.testing.assert_array_equal(run_wgmma(a * np.float32(1 + 2**-11.5), b, "f32.tf32.tf32"), exact(a, b))


def test_a_wrong_swizzle_gives_a_wrong_result():
    a, b = operands()
    edit = FENCE, f"xor.b64 %d6, %d6, {3 << 62}; {FENCE}"
    assert not np.array_equal(run_wgmma(a, b, "f32.f16.f16", edit=edit), exact(a, b))


@pytest.mark.parametrize(
    "edit",
    [
        (WAIT, f"mov.b32 %r1, %r10; mov.b32 %r10, 0; {WAIT} mov.b32 %r10, %r1;"),
        (FENCE, f"mov.b32 %r1, %r4; {FENCE} mov.b32 %r4, %r1;"),
        (WAIT, f"{COMMIT} wgmma.wait_group.sync.aligned 1;"),
        (WAIT, f"{WAIT} bar.sync 0; @%first st.shared.b32 [%smem+{REGION}], 0;"),
    ],
)
def test_what_is_allowed_around_a_wgmma(edit):
    a, b = operands(n=8)
    np.testing.assert_array_equal(run_wgmma(a, b, "f32.f16.f16", in_registers=True, edit=edit), exact(a, b))


AGAIN = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r10, %r11, %r12, %r13}, %d5, %d6, 0, 1, 1, 0, 0;"


@pytest.mark.parametrize("seed", SEEDS[:3])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (FENCE, "", "wgmma.fence"),
        (FENCE, f"{FENCE} add.u32 %r4, %r4, 0;", "written after"),
        (WAIT, f"{WAIT} neg.f32 %r1, %r10; {AGAIN}", "read after"),
        (COMMIT, "", "reads the accumulator"),
        (WAIT, "wgmma.wait_group.sync.aligned 1;", "reads the accumulator"),
        (WAIT, f"mov.b32 %r1, %r10; neg.f32 %r1, %r1; {WAIT}", "reads the accumulator"),
        (WAIT, f"mov.b32 %r10, 0; {WAIT}", "overwrites the accumulator"),
        (WAIT, f"mov.b32 %r5, %r0; {WAIT}", "overwrites an A register"),
        (WAIT, f"bar.sync 0; @%first st.shared.b32 [%smem+{REGION}], 0; {WAIT}", "not ordered after the read"),
        (WAIT, f"{WAIT} @%first st.shared.b32 [%smem+{REGION}], 0;", "not ordered after the read"),
        (FENCE, f"@%first st.shared.b32 [%smem+{REGION}], 0; bar.sync 0; {FENCE}", "fence.proxy.async"),
        (
            FENCE,
            f"@%first st.shared.b32 [%smem+{REGION}], 0; fence.proxy.async; {FENCE}",
            "not ordered after the write",
        ),
    ],
)
def test_hazards(seed, old, new, message):
    with reports("race", match=message):
        run_wgmma(*operands(n=8), "f32.f16.f16", in_registers=True, edit=(old, new), seed=seed)


def test_shapes_that_the_hardware_lacks():
    with reports("invalid", match="m64n40k32"):
        run_wgmma(*operands("s32.s8.s8", 40), "s32.s8.s8")
