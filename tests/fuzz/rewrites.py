"""Kernels in the spellings that the canonicalizer rewrites, and in near misses of them. Every value is exact."""

from tests.fuzz.case import Statement


def _rows(w, size):
    """A stop for the grid's span, and a length for an array that may be shorter or longer."""
    stop = w.choose(size, 2 * size - 3, 2 * size, size // 2 + 1)
    return w.scalar_argument(stop), lambda: max(stop + w.choose(0, 0, 0, -2, 5), 1)


def _lines(*texts):
    return tuple(map(Statement, texts))


def _accumulator(w):
    """Signs and scales of dots, invariant operands, and accumulators that are halved."""
    BM, BN = w.weighted({(64, 32): 3, (16, 24): 2, (128, 256): 1, (256, 128): 0.3})
    dtype, K, (M, length) = w.choose("float16", "bfloat16"), w.choose(0, 16, 40, 48), _rows(w, BM)
    a, b = w.array("a", dtype, (length(), 48)), w.array("b", dtype, (48, BN - w.choose(0, 8)))
    out, scales = w.array("c", "float32", (length(), BN)), w.array("s", "float32", (max(BM, BN),))
    dot = w.choose(f"{a}[m, k] @ {b}[k, :{BN}]", f"{a}[m, :16] @ {b}[k, :{BN}]", f"({a}[m, :16] * 2) @ {b}[k, :{BN}]")
    factor = w.choose(-1, 2, -3, 0.5, -0.25, 0, f"{scales}[k.number]", f"{scales}[:{BN}]", f"{scales}[:{BM}][:, None]")
    forms = [f"acc -= {dot}", f"acc += {factor} * ({dot})", f"acc = -({dot}) + acc", f"acc -= ({dot}) * {factor}"]
    forms += [f"acc = {dot} - acc", f"acc = tile.maximum(acc, {dot})", f"acc += {dot}"]
    w.emit(f"acc = tile.full(({BM}, {BN}), {w.choose(0.0, 0.0, 0.0, 3.0)})" + w.choose("", "", f" + {scales}[:{BN}]"))
    w.emit(
        f"for k in tile.tiles({w.scalar_argument(K)}, 16):", body=_lines(*w.random.choices(forms, k=w.choose(1, 1, 2)))
    )
    w.emit(f"{out}[m, :{BN}] = acc")
    return f"for m in tile.grid(tile.tiles({M}, {BM})):"


def _batch(w):
    size, dtype = w.choose(1, 2, 3), w.choose("float16", "bfloat16", "float32")
    count, length = _rows(w, size + 2)
    a, b, c = (w.array(stem, dtype, (length(), 16, 16)) for stem in "abc")
    product = f"{a}[i, :16, :16] @ {w.choose(f'{b}[i, :16, :16]', f'{b}[i, :16, :16].mT', f'{b}[0, :16, :16][None]')}"
    w.emit(f"{c}[i, :16, :16] = {product}{w.choose('', ' * 2', f' + {a}[i, :16, :16]', f' + {c}[i, :16, :16]')}")
    return f"for i in tile.grid(tile.tiles({count}, {size})):"


def _stencil(w):
    dtype, (M, length) = w.choose("float16", "float32", "int32"), _rows(w, 8)
    x, out = w.array("x", dtype, (length(), w.choose(24, 32, 64))), w.array("y", "float32", (length(), 16))
    stop = w.choose("", f", {M}", ", m.stop")
    load = w.choose("{}", "{}.astype(tile.float32)", "({} * 2)", "{}.T.T").format(
        f"{x}[tile.span(m.start - 1, 10{stop}), :48]"
    )
    w.emit(f"patch = {load}")
    places = [(w.choose(0, 1, 2), w.choose(0, 0, 16, 32, 8, 1)) for _ in range(w.choose(1, 2, 3))]
    terms = [f"patch[{i}:{i + 8}, {j}:{j + 16}]" for i, j in places] + ["patch.sum()"] * w.chance(0.15)
    w.emit(f"{out}[m, :16] = {' + '.join(terms)}")
    return f"for m in tile.grid(tile.tiles({M}, 8)):"


def _reduction(w):
    """Reductions that sink out of a loop, and loads that repeat in it."""
    dtype, (M, length) = w.choose("float32", "int32"), _rows(w, 4)
    x, y, out = (w.array(stem, dtype, (length(), 100)) for stem in "xyz")
    term = w.choose(f"{x}[m, n]", f"{x}[m, n] * {x}[m, n]", f"{x}[m, n] + {y}[m, :32]", f"{x}[m, n] - {out}[m, :32]")
    axis, (update, kind) = (
        w.choose("axis=1, keepdims=True", ""),
        w.choose(("add", "sum"), ("maximum", "max"), ("add", "max")),
    )
    body = [f"t = tile.{update}(t, ({term}).{kind}({axis}))"] + [f"{out}[m, n] = {out}[m, n] + 1"] * w.chance(0.3)
    body += [f"{out}[m, n] = t"] * w.chance(0.15)
    w.emit(f"t = tile.full({(4, 1) if axis else ()}, {w.choose(0, -7, 2)}, tile.{dtype})")
    w.emit(f"for n in tile.tiles({w.scalar_argument(w.choose(0, 32, 100))}, 32):", body=_lines(*body))
    w.emit(f"{out}[m, 99:100] = t")
    return f"for m in tile.grid(tile.tiles({M}, 4)):"


def _softmax(w):
    """Scores are whole numbers, so their weights in base 2 are exact."""
    M, length = _rows(w, 4)
    x, out = w.array("x", "float32", (length(), 40), bound=2), w.array("y", "float32", (length(), 2))
    scores = w.choose("{} * 2", "{} / 0.5", "2 * {}", "{} * 4 / 2", "{} * -2").format(f"{x}[m, n]")
    w.emit(f"high, total = tile.full((4, 1), {w.choose('-math.inf', -6.0, 3.0)}), tile.zeros((4, 1))")
    body = (
        f"s = tile.where(n.valid[None, :], {scores}, {w.choose('-math.inf', -4.0)})",
        "old, high = high, tile.maximum(high, s.max(axis=1, keepdims=True))",
        "total = total * tile.exp2(old - high) + tile.exp2(s - high).sum(axis=1, keepdims=True)",
    )
    w.emit(f"for n in tile.tiles({w.scalar_argument(w.choose(5, 16, 40))}, 16):", body=_lines(*body))
    w.emit(f"{out}[m, :2] = tile.concatenate([total, high], axis=1)")
    return f"for m in tile.grid(tile.tiles({M}, 4)):"


def _transpose(w):
    dtype, (BM, BN) = w.choose("int8", "float16", "float32", "float64"), (w.choose(16, 24, 32, 64) for _ in "MN")
    M, length = _rows(w, BM)
    x, y, out = (w.array("x", dtype, shape) for shape in [(length(), BN), (BN - 3, length()), (BN, length())])
    w.emit(f"{out}[:{BN}, m] = {x}[m, :{BN}].T" + w.choose("", f" + {y}[:{BN}, m]", f" + {x}[m, 0]"))
    return f"for m in tile.grid(tile.tiles({M}, {BM})):"


def _convolution(w):
    """Loop nests that are coalesced, and patches whose leading axes become the rows of an operand or a result."""
    (BH, BW), BN, C = (
        w.choose((4, 16), (8, 8), (3, 8), (1, 16), (5, 3), (16, 8)),
        w.choose(16, 32, 128),
        w.choose(16, 20),
    )
    dtype, (M, length) = w.choose("float16", "bfloat16", "float32"), _rows(w, BH)
    x, taps = w.array("x", dtype, (length(), BW + 1, C), bound=2), w.array("w", dtype, (3, 2, C, BN), bound=2)
    out = w.array("y", "float32", (length(), BW - w.choose(0, 1), BN))
    patch = f"{x}[tile.span(m.start + r - 1, {BH}{w.choose('', '', f', {M}')}), tile.span(s, {BW}), c].reshape(-1, 16)"
    mask = w.choose("{}", "{}", f"tile.where(tile.arange({BH * BW})[:, None] % 3 != r, {{}}, 0)")
    loop = Statement(
        f"for c in tile.tiles({w.scalar_argument(w.choose(0, C, C))}, 16):",
        _lines(f"acc += {mask.format(patch)} @ {taps}[r, s, c, :{BN}]"),
    )
    before, after = _lines("acc = acc + 1") * w.chance(0.1), _lines("acc = -acc") * w.chance(0.1)
    w.emit(f"acc = tile.zeros(({BH * BW}, {BN}))")
    middle = Statement(f"for s in range({w.choose(2, 2, 'r', w.scalar_argument(2))}):", (*before, loop, *after))
    w.emit(f"for r in range({w.choose(0, 0, 1)}, 3, {w.choose(1, 1, 2)}):", body=(middle,))
    w.emit(
        f"{out}[m, :{BW}, :{BN}] = acc.reshape({BH}, {BW}, {BN}){w.choose('', ' * 2', f' + {taps}[0, 0, 0, :{BN}]')}"
    )
    return f"for m in tile.grid(tile.tiles({M}, {BH})):"


def _pixels(w):
    """Pixels that are gathered by their digits, strided, or shifted under a mask that may be the border."""
    (H, W), step, pad = w.choose((5, 7), (1, 40), (8, 8), (3, 1)), w.choose(1, 1, 2, 3, 9), w.choose(0, 1, 2, 70, -1)
    x, taps = w.array("x", "float16", (3, H, W, 16), 2, "dense"), w.array("w", "float16", (2, 2, 16, 16), bound=2)
    out = w.array("y", "float32", (3, H + w.choose(0, 1), w.choose(W, 2, 80), 16), placement="dense")
    pad, form = w.choose(pad, w.scalar_argument(pad)), w.choose("gather", "gather", "mask", "patch")
    w.emit(f"_, P, Q, _ = {x if form == 'mask' else out}.shape")
    row = w.choose("m.index // Q % P", "m.index % (P * Q) // Q", "m.index // Q % (P + 1)")
    w.emit(f"n, p, q, acc = m.index // (P * Q), {row}, m.index % Q, tile.zeros((64, 16))")
    h, v = (f"({step if form == 'gather' else 1} * {digit} + {tap} - {pad})" for digit, tap in ("pr", "qs"))
    bounds = [f"({h} >= 0)", f"({h} < {x}.shape[1])", f"({v} > -1)", f"({v} <= {x}.shape[2] - {w.choose(1, 1, 1, 2)})"]
    mask = f"({' & '.join(bounds[w.choose(0, 0, 0, 1) :])})[:, None]"
    indices = f"(n[:, None], {h}[:, None], {v}[:, None], tile.arange(16)[None, :])"
    operand = {
        "gather": f"tile.gather({x}, {indices}{w.choose('', f', mask={mask}')})",
        "mask": f"tile.load({x}.reshape(-1, 16).at[m.index + (r - {pad}) * Q + s - {pad}, :16], mask={mask})",
        "patch": f"{x}[m.number % 4, 2 * tile.arange(4) + r, {step} * tile.arange(16) - {pad}, :16].reshape(64, 16)",
    }[form]
    inner = Statement("for s in range(2):", _lines(f"acc += {operand} @ {taps}[r, s, :16, :16]"))
    w.emit("for r in range(2):", body=(inner,))
    w.emit(f"{out}.reshape(-1, 16)[m, :16] = acc")
    return f"for m in tile.grid(tile.tiles(math.prod({x if form == 'mask' else out}.shape[:3]), 64)):"


def _branches(w):
    """Dots under a condition that is invariant, bounds the index, or does neither; and counted `while` loops."""
    dtype, (M, length), K = w.choose("float16", "bfloat16"), _rows(w, 64), w.scalar_argument(w.choose(0, 16, 40, 64))
    a, b = w.array("a", dtype, (length(), 64), bound=2), w.array("b", dtype, (64, 32), bound=2)
    out, limit = w.array("c", "float32", (length(), 32)), w.scalar_argument(w.choose(-5, 0, 1, 17, 32))
    dot = f"acc += {a}[m, tile.span(k, 16)] @ {b}[tile.span(k, 16), :32]"
    w.emit("acc = tile.zeros((64, 32))")
    if w.chance(0.3):
        w.emit(f"k = {w.choose(0, 16, limit)}")
        w.emit(f"while {w.choose(f'k < {K}', f'{K} > k', f'k <= {K}')}:", body=_lines(dot, f"k += {w.choose(16, 24)}"))
        w.emit("acc += k")
    else:
        conditions = [
            f"{limit} > 0",
            "m.number == 1",
            f"k < {limit}",
            f"k >= {limit}",
            f"2 * k + 3 <= {limit} + m.start",
        ]
        conditions += [f"not k > {limit}", f"k > 0 and k < {limit}", "k % 32 == 0", f"k < 8 or k > {limit}"]
        body = (Statement(f"if {w.choose(*conditions)}:", _lines(dot)), *_lines("acc += 1") * w.chance(0.2))
        w.emit(f"for k in range({w.choose(0, 8)}, {K}, 16):", body=body)
    w.emit(f"{out}[m, :32] = acc")
    return f"for m in tile.grid(tile.tiles({M}, 64)):"


def _views(w):
    """Operands that are views, or lie in the array that the kernel writes; and results that are added to rows."""
    dtype, (M, length) = w.choose("float16", "bfloat16"), _rows(w, 64)
    a, b = w.array("a", dtype, (length(), 64), bound=2), w.array("b", dtype, (32, 32), bound=2)
    left = w.choose(f"{a}[m, :32]", f"{a}.T[:32, m].T", f"{a}[m, 16:48]")
    w.emit(f"acc = {left} @ {w.choose(f'{b}[:32, :32]', f'{b}.T[:32, :32]')}")
    sums, ids = w.array("c", "float32", (12, w.choose(32, 28))), w.array("i", "int32", (length(),), bound=12)
    added = f"tile.atomic_add({sums}.at[{ids}[m], :32], acc{w.choose('', f', mask={ids}[m][:, None] != 3')})"
    w.emit(w.choose(f"{a}[m, 32:64] = acc", f"{a}[m, :32] = acc", added, added))
    return f"for m in tile.grid(tile.tiles({M}, 64)):"


def _picks(w):
    """A loop whose index picks from a tile is unrolled."""
    size, (M, length) = w.choose(4, 8), _rows(w, 3)
    x = w.array("x", w.choose("float32", "int32"), (length(), size, size), bound=2)
    w.emit(f"a = {x}[m, :{size}, :{size}]")
    pick = w.choose("a[:, j][None, :]", "a[j][:, None]", f"a[{size - 1} - j, j]", f"a[:, (j + 1) % {size}][:, None]")
    w.emit(f"for j in range({w.choose(0, 1)}, {size}, {w.choose(1, 3)}):", body=_lines(f"a = tile.maximum(a, -{pick})"))
    w.emit(f"{x}[m, :{size}, :{size}] = a")
    return f"for m in tile.grid({M}):"


def _gathers(w):
    """Rows that are loaded ahead, through ids that are too, and loads that move above a loop or a store."""
    dtype, width, (M, length) = w.choose("float16", "float32"), w.choose(8, 32, 128), _rows(w, 3)
    ids, table = w.array("i", "int32", (40,), bound=9), w.array("t", dtype, (8, width))
    out, count = w.array("y", "float32", (length(), 2, width)), w.scalar_argument(w.choose(0, 1, 2, 7))
    rows = [f"{table}[{ids}[j], :{width}]", f"{table}[{ids}[{ids}[j] + 9], :{width}]", f"{out}[m, {ids}[j], :{width}]"]
    rows += [f"{table}[{ids}[tile.span(4 * j, 4)], :{width}].sum(axis=0)", f"{table}[{ids}[m], :{width}]"]
    body = [f"t += {w.choose(*rows)}"] + [f"{out}[m, 1, :{width}] = t"] * w.chance(0.25)
    w.emit(f"t = tile.zeros(({width},))")
    w.emit(f"for j in {w.choose(f'range(m, m + {count})', f'range({count}, 0, -1)')}:", body=_lines(*body))
    w.emit(f"{out}[m, 0, :{width}] = t")
    later = w.choose(rows[-1], f"{out}[m, 0, :{width}]", f"{out}[m, 1, :{width}]")
    w.emit(f"{out}[m, 1, :{width}] = {later} * 2")
    return f"for m in tile.grid({M}):"


def _histogram(w):
    """Tables in shared memory, for bins that may or may not fit, and positions that a run-time number divides."""
    size, bins, (M, length) = w.choose(64, 256, 1000), w.choose(1, 7, 40, 600), _rows(w, 2)
    x = w.array("x", w.choose("int8", "int32", "int64"), (length(), 1500), bound=50)
    counts, divisor = (
        w.array("h", w.choose("int32", "float32"), (3, bins)),
        w.scalar_argument(w.choose(0, 1, 7, -3, 64)),
    )
    index = w.choose(f"{x}[m, n]", f"{x}[m, n]", f"n.index // {divisor}", f"(n.index - {w.choose(0, 9)}) % {divisor}")
    row, value = w.choose("m", "0", "n.number % 4", f"n.start // {divisor} % 3"), w.choose(1, f"{x}[m, n] % 3")
    mask = w.choose("", ", mask=n.valid", f", mask={x}[m, n] != 2")
    body = _lines(f"tile.atomic_add({counts}.at[{row}, {index}], {value}{mask})") * w.choose(1, 1, 2)
    w.emit(f"for n in tile.tiles({w.scalar_argument(w.choose(0, 100, 1500))}, {size}):", body=body)
    return f"for m in tile.grid({M}):"


def _im2col(w):
    """Gathers and scatters whose indices name neighbours a few at a time, and masks that treat those alike."""
    dtype, (M, length) = w.choose("float16", "float16", "float32", "int8"), _rows(w, 64)
    C, place = w.choose(8, 16, 16, 32, 12), w.choose("dense", "dense", "pitched", None)
    x, out = w.array("x", dtype, (9, 6, C), 2, place), w.array("y", "float32", (length(), 8, 32), 2, place)
    width = w.choose(C, C, 4, 16, f"{x}.shape[2]", w.scalar_argument(w.choose(0, 8)))
    shift = w.choose(0, 0, 0, 0, 16, -8, 4, 1, w.scalar_argument(8), "i * 8", "i")
    row = w.choose(f"j // {width}", f"j // {width} - i % 2", "j >> 4", "j >> 1", "j // 6", "tile.where(j < 24, 1, i)")
    column = w.choose(
        *[f"j % {width}"] * 4, "j & 15", "j & 13", f"j % {width} - 8", "j", "7 - j", "j.astype(tile.int8)"
    )
    mask = w.choose("", "", "", ", mask=j < 16", ", mask=j <= 16", ", mask=(j // 8 + i) % 3 > 0", ", mask=j >= 20")
    gathered = f"tile.gather({x}, (i % 10, {row}, {column}){mask})"
    uses = [f"acc += {gathered}", f"tile.scatter({out}, (i, 1 + k.number, k.index[None, :] % 32), {gathered}{mask})"]
    if dtype == "float16":
        uses += [f"acc += {gathered} @ {w.array('w', dtype, (64, 32), 2)}[k, :32]"] * 3
    w.emit("i, acc = m.index[:, None], tile.zeros((64, 32))")
    body = _lines(f"j = k.index[None, :] + {shift}", w.choose(*uses))
    w.emit(f"for k in tile.tiles({w.scalar_argument(w.choose(32, 64))}, 32):", body=body)
    w.emit(f"{out}[m, 0, :32] = acc")
    return f"for m in tile.grid(tile.tiles({M}, 64)):"


def rewritten_kernel(w):
    """Writes the grid's body, and gives its header."""
    weights = {_accumulator: 3, _batch: 1, _stencil: 1.5, _reduction: 1.5, _softmax: 1, _transpose: 1, _convolution: 2}
    weights |= {_branches: 2, _views: 1.5, _picks: 0.7, _gathers: 2, _histogram: 1.5, _im2col: 2, _pixels: 3}
    return w.weighted(weights)(w)
