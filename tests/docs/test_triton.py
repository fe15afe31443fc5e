"""Both sides of each pair in `docs/triton.md` give NumPy's result. Triton's side needs a GPU, or TRITON_INTERPRET=1."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from tests.docs.pages import ROOT, examples
from tests.docs.running import Session


def kernels(folder, in_triton, **imported):
    session = Session(folder)
    session.namespace |= imported
    for example in examples(ROOT / "docs/triton.md"):
        if ("triton" in example.marks) == in_triton:
            session.run(example)
    return SimpleNamespace(**session.namespace)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return kernels(tmp_path_factory.mktemp("ours"), False)


@pytest.fixture(scope="module")
def in_triton(tmp_path_factory):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    triton = pytest.importorskip("triton", reason="Triton is not installed")
    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    theirs = kernels(tmp_path_factory.mktemp("theirs"), True, triton=triton, tl=triton.language)

    def launch(name, grid, arrays, *scalars):
        tensors = [torch.from_numpy(array).to(device) for array in arrays]
        getattr(theirs, name)[grid](*tensors, *scalars)
        for array, tensor in zip(arrays, tensors, strict=True):
            array[...] = tensor.cpu().numpy()

    return launch


def halves(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float16)


def check_dropout(run):
    x, out = halves(3000), np.full(3000, np.nan, np.float16)
    run(x, out)
    kept = out != 0
    assert 0.72 < kept.mean() < 0.78
    np.testing.assert_allclose(out[kept], x[kept] / 0.75, rtol=2e-3)


def check_norm_backward(run):
    (dy, x), w = halves(2, 6, 200), halves(200)
    mean, rstd = x.astype(np.float32).mean(1), 1 / x.astype(np.float32).std(1)
    dx, (dw, db) = np.empty_like(x), np.zeros((2, 4, 200), np.float32)
    run(dy, x, w, mean, rstd, dx, dw, db)
    normal = (x - mean[:, None]) * rstd[:, None]
    jacobians = (np.eye(200) - (1 + normal[:, :, None] * normal[:, None, :]) / 200) * rstd[:, None, None]
    np.testing.assert_allclose(dx, np.einsum("rij,rj->ri", jacobians, dy.astype(float) * w), rtol=2e-3, atol=1e-4)
    np.testing.assert_allclose(dw.sum(0), (dy * normal).sum(0), atol=1e-4)
    np.testing.assert_allclose(db.sum(0), dy.astype(float).sum(0), atol=1e-4)


def check_split_k(run):
    a, b, c = halves(70, 328), halves(328, 40), np.zeros((70, 40), np.float32)
    run(a, b, c)
    np.testing.assert_allclose(c, a.astype(float) @ b, atol=1e-3)


def test_the_ports(ours, backend):
    check_dropout(lambda *arrays: backend.run(ours.dropout, *arrays, 0.25, np.uint64(2**63 + 5)))
    check_norm_backward(lambda *arrays: backend.run(ours.norm_backward, *arrays))
    check_split_k(lambda *arrays: backend.run(ours.split_k, *arrays))


def test_the_originals(in_triton):
    check_dropout(lambda *arrays: in_triton("dropout", (3,), arrays, 3000, 0.25, 123, 1024))
    check_norm_backward(lambda *arrays: in_triton("norm_backward", (6,), arrays, 200, 200, 4, 256))
    check_split_k(lambda *arrays: in_triton("split_k", (2, 1, 4), arrays, 70, 40, 328, 328, 40, 40, 64, 64, 64, 4))


def test_the_lock(ours, backend):
    x, locks, sums = halves(24, 200), np.zeros(2, np.int32), np.zeros((2, 200), np.float32)
    backend.run(ours.add_rows, x, locks, sums)
    np.testing.assert_allclose(sums, x.astype(float).reshape(12, 2, 200).sum(0), atol=1e-4)


def test_the_block_sparse_matmul(ours, backend):
    blocks, b, c = halves(3, 64, 32), halves(96, 72), np.full((192, 72), np.nan, np.float32)
    backend.run(ours.block_sparse, np.int32([0, 2, 2, 3]), np.int32([0, 2, 1]), blocks, b, c)
    a = np.zeros((192, 96))
    a[:64, :32], a[:64, 64:], a[128:, 32:64] = blocks
    np.testing.assert_allclose(c, a @ b, atol=1e-3)
