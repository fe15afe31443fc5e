"""GEMMs and attention with the tiles of real kernels, which reach pairs, two tiles a block and block scales."""

from tests.fuzz.case import Statement


def _length(w, size, most=3):
    return max(size * w.random.randint(1, most) - w.choose(0, 0, 8, 24, size // 2), 8)


def _matrix(w, stem, dtype, shape, index, bound=2):
    """A load from a dense array, which may be stored transposed."""
    if w.chance(0.4):
        return f"{w.array(stem, dtype, shape[::-1], bound, 'pitched')}[{index[1]}, {index[0]}].T"
    return f"{w.array(stem, dtype, shape, bound, 'pitched')}[{index[0]}, {index[1]}]"


def _gemm(w):
    BM, BN, BK = w.choose(64, 128, 128, 128, 256), w.choose(16, 32, 96, 128, 256), w.choose(16, 32, 64)
    BN = min(BN, 128 * 256 // BM)
    dtype = w.choose("float16", "bfloat16", "bfloat16", "float8_e4m3fn", "float32")
    M, N, K = _length(w, BM, 4), _length(w, BN, 2), _length(w, BK, 5) * (not w.chance(0.05))

    def dot():
        a, b = _matrix(w, "a", dtype, (M, K + 8), "mk"), _matrix(w, "b", dtype, (K + 8, N), "kn")
        a = f"({a} - 1)" if "float8" not in dtype and w.chance(0.2) else a
        return f"tile.dot({a}, {b}, precision='tf32')"

    rows = f"{w.array('s', 'float32', (M,), 1)}[m][:, None]"
    w.emit(f"acc = tile.zeros(({BM}, {BN}), tile.float32){w.choose('', '', f' + {rows}')}")
    updates = [w.choose(*[f"acc += {dot()}"] * 4, f"acc = acc * {rows} + {dot()}") for _ in range(w.choose(1, 1, 2))]
    w.emit(f"for k in tile.tiles({w.scalar_argument(K)}, {BK}):", body=tuple(map(Statement, updates)))
    w.emit(f"{w.array('c', 'float32', (M, N), placement='pitched')}[m, n] = {w.choose('acc', f'acc * {rows}')}")
    return f"for m, n in tile.grid(tile.tiles({w.scalar_argument(M)}, {BM}), tile.tiles({w.scalar_argument(N)}, {BN})):"


def _attention(w):
    """As `products.attention_loop`, or without its max, which leaves two chained GEMMs."""
    BM, BN, D = w.choose(64, 128, 128, 128), w.choose(32, 64, 128), w.choose(32, 64, 80, 128)
    dtype, M, is_causal = w.choose("float16", "bfloat16"), _length(w, BM, 4), w.chance(0.4)
    N, whole = M if is_causal else _length(w, BN), f":{D}"
    w.emit(f"q = {_matrix(w, 'q', dtype, (M, D), ('m', whole))}{w.choose('', '', ' * 2')}")
    w.emit(f"peak = tile.full(({BM}, 1), -1e5, tile.float32)")
    w.emit(f"acc = tile.zeros(({BM}, {D}), tile.float32)")
    keep = "n.valid[None, :]" + " & (n.index[None, :] <= m.index[:, None])" * is_causal
    lines = [f"scores = tile.where({keep}, q @ {_matrix(w, 'k', dtype, (D, N), (whole, 'n'))}, -1e4)"]
    if w.chance(0.7):
        lines += ["old, peak = peak, tile.maximum(peak, scores.max(axis=1, keepdims=True))"]
        lines += ["scores, acc = scores - peak + 8, acc * tile.where(peak > old, -1.0, 1.0)"]
    lines += [f"acc += tile.clip(scores, 0, 8).astype(q.dtype) @ {_matrix(w, 'v', dtype, (N, D), ('n', whole))}"]
    w.emit(
        f"for n in tile.tiles({'m.stop' if is_causal else w.scalar_argument(N)}, {BN}):",
        body=tuple(map(Statement, lines)),
    )
    w.emit(f"{w.array('out', 'float32', (M, D), placement='pitched')}[m, {whole}] = acc")
    return f"for m in tile.grid(tile.tiles({w.scalar_argument(M)}, {BM})):"


def _block_scaled(w):
    """Scales are 1, 2 or 4, and come as matrices or in the blocked layout."""
    dtype, scale, group = w.choose(("float8_e4m3fn", "e8m0", 32), ("uint8", "e8m0", 32), ("uint8", "e4m3", 16))
    each = 1 + (dtype == "uint8")
    BM, BN, BK = w.choose(16, 128, 128, 128), w.choose(128, 128, 256), w.choose(32, 128, 128, 256)
    M, N, K = _length(w, BM, 2), _length(w, BN, 2), BK * w.choose(1, 2, 5)
    columns, groups = f"tile.span(k.number * {BK // each}, {BK // each})", BK // group

    def operand(name, length, size):
        values = f"{w.array('x', dtype, (length, K // each), 255 if each == 2 else 4, 'pitched')}[{name}, {columns}]"
        shape, index = (length, K // group), f"{name}, tile.span(k.number * {groups}, {groups})"
        if size % 128 == groups % 4 == 0 and w.chance(0.7):
            shape = -(-length // 128), K // group // 2, 256
            spans = (name, size // 128), ("k", groups // 2)
            index = "".join(f"tile.span({span}.number * {count}, {count}), " for span, count in spans) + ":256"
        if scale == "e4m3":
            return values, f"{w.array('s', 'float8_e4m3fn', shape, 2, 'pitched')}[{index}]"
        return values, f"({w.array('s', 'uint8', shape, 2, 'pitched')}[{index}] + 127).view('e8m0')"

    (a, a_scales), (b, b_scales) = operand("m", M, BM), operand("n", N, BN)
    if w.chance(0.25):
        a, a_scales = f"{w.array('a', w.choose('float16', 'bfloat16'), (M, K))}[m, k]", None
    w.emit(f"acc = tile.zeros(({BM}, {BN}), tile.float32)")
    update = f"acc = tile.dot({a}, {b}.T, acc, a_scales={a_scales}, b_scales={b_scales})"
    w.emit(f"for k in tile.tiles({w.scalar_argument(K)}, {BK}):", body=(Statement(update),))
    w.emit(f"{w.array('c', 'float32', (M, N))}[m, n] = acc")
    return f"for m, n in tile.grid(tile.tiles({w.scalar_argument(M)}, {BM}), tile.tiles({w.scalar_argument(N)}, {BN})):"


def kernel_of_large_tiles(w):
    return w.weighted({_gemm: 4, _attention: 4, _block_scaled: 2})(w)
