import numpy as np
import pytest

from tests.language.checking import bfloat16, check, e4m3, sample


def test_creation(backend):
    check(
        backend,
        [sample((3, 5), np.float16), np.array(4, np.int32)],
        lambda xp, x, n: xp.zeros((2, 3), xp.int8),
        lambda xp, x, n: xp.ones(5, dtype=bfloat16),
        lambda xp, x, n: xp.ones((), xp.bool_),
        lambda xp, x, n: xp.full((2, 2), 0.1, "float16"),
        lambda xp, x, n: xp.full(3, 7),
        lambda xp, x, n: xp.full(3, xp.finfo(x.dtype).max),
        lambda xp, x, n: xp.full_like(n, xp.iinfo(n.dtype).min),
        lambda xp, x, n: xp.full((2, 3), n),
        lambda xp, x, n: xp.full((2, 5), x[0]),
        lambda xp, x, n: xp.zeros_like(x) + xp.ones_like(x) + xp.full_like(x, -2.5),
        lambda xp, x, n: xp.zeros_like(x, dtype=xp.uint32),
        lambda xp, x, n: xp.arange(7),
        lambda xp, x, n: xp.arange(3, 20, 4, dtype=xp.int32),
        lambda xp, x, n: xp.arange(5, -5, -3, dtype=xp.int8),
        lambda xp, x, n: xp.arange(0, 2, 0.25, dtype=xp.float32),
        lambda xp, x, n: xp.arange(6, dtype=xp.float16),
        lambda xp, x, n: xp.eye(4, dtype=xp.float32),
        lambda xp, x, n: xp.eye(3, 5, 1, dtype=xp.int32),
        lambda xp, x, n: xp.asarray([[1, 2], [n, 4]], xp.int32),
        (lambda xp, x, n: xp.zeros(2) + xp.full(2, 0.5), lambda xp, x, n: np.full(2, 0.5, np.float32)),
        exact=True,
    )


@pytest.mark.parametrize("dtype", [np.bool_, e4m3, np.float16, np.int32, np.float64])
def test_rearranging(backend, dtype):
    check(
        backend,
        [sample((2, 3, 8), dtype), sample((6, 5), dtype, 1)],
        lambda xp, x, y: x.T,
        lambda xp, x, y: x.mT,
        lambda xp, x, y: xp.transpose(x, (1, -1, 0)),
        lambda xp, x, y: x.transpose(0, 2, 1).reshape(4, -1),
        lambda xp, x, y: xp.reshape(y, (len(y) // 2, 10)).T.ravel(),
        lambda xp, x, y: xp.moveaxis(x, 0, -1).swapaxes(0, 1),
        lambda xp, x, y: xp.broadcast_to(y[:, None, 0:1], (2, 6, 3, 4)),
        lambda xp, x, y: xp.squeeze(xp.expand_dims(y, (0, -1)), 0),
        lambda xp, x, y: xp.concatenate([x, x[:, :1]], axis=-2),
        lambda xp, x, y: xp.concatenate((y, y[::-1], y[2:3])),
        lambda xp, x, y: xp.stack([y, xp.flip(y)], axis=-1),
        lambda xp, x, y: xp.stack(xp.split(x, 4, axis=2)[::-1]),
        lambda xp, x, y: xp.split(y, [1, 4])[1],
        lambda xp, x, y: xp.flip(x, (0, 2)),
        lambda xp, x, y: xp.roll(y, 2, axis=1),
        lambda xp, x, y: xp.repeat(y, 2, axis=0),
        lambda xp, x, y: xp.tril(y),
        lambda xp, x, y: xp.triu(x, 2),
        exact=True,
    )


def test_indexing_tiles(backend):
    picks = np.random.default_rng(0).integers(-8, 8, (2, 3, 5)).astype(np.int32)
    check(
        backend,
        [sample((2, 3, 8), np.float32), picks, np.array(-2, np.int64)],
        lambda xp, x, p, n: x[1],
        lambda xp, x, p, n: x[-1, 2, -3],
        lambda xp, x, p, n: x[..., 1:7:2],
        lambda xp, x, p, n: x[:, None, ::-2, 5:99],
        lambda xp, x, p, n: x[None, ..., -2:, None],
        lambda xp, x, p, n: x[n],
        lambda xp, x, p, n: x[0, n, n + 5],
        lambda xp, x, p, n: x[:, :, p[0]],
        lambda xp, x, p, n: x[1, 1][[3, 0, 0]],
        lambda xp, x, p, n: xp.stack([row[0] for row in x]),
        lambda xp, x, p, n: xp.take_along_axis(x, p, 2),
        lambda xp, x, p, n: xp.take_along_axis(x, p[:1, :, :1] % 3, axis=-2),
        lambda xp, x, p, n: xp.take_along_axis(x, p[0, 0], None),
        lambda xp, x, p, n: xp.tril(x, -n),
        exact=True,
    )
