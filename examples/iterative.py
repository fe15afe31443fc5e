"""Two iterative methods, each as one kernel of several grids: conjugate gradients, and a recurrent network.

python -m examples.iterative
"""

import numpy as np

import tiledsl as tile


@tile.kernel
def conjugate_gradients(a, b, x, steps: int, BN: tile.Const[int] = 8):
    """Solves `a @ x = b` for a symmetric positive definite `a`. The vectors must fit in one block."""
    size = len(b)
    assert a.shape == (size, size) and x.shape == (size,)
    residual, direction, product = (tile.scratch(size, b.dtype) for _ in range(3))
    for _ in tile.grid(1):
        x[:], residual[:], direction[:] = 0, b[:], b[:]
    for _ in range(steps):
        p = direction[:]
        for n in tile.grid(tile.tiles(size, BN)):
            product[n] = (a[n, :] * p).sum(axis=1)
        for _ in tile.grid(1):
            so_far, r, p, q = x[:], residual[:], direction[:], product[:]
            before, curvature = (r * r).sum(), (p * q).sum()
            if before > 0:
                r -= before / curvature * q
                x[:], residual[:] = so_far + before / curvature * p, r
                direction[:] = r + (r * r).sum() / before * p


@tile.kernel
def recurrent(w, inputs, states, BN: tile.Const[int] = 8):
    """`states[t + 1] = tanh(w @ states[t] + inputs[t])`, from the state in `states[0]`."""
    steps, size = inputs.shape
    assert w.shape == (size, size) and states.shape == (steps + 1, size)
    for t in range(steps):
        state = states[t, :].astype(tile.float32)
        for n in tile.grid(tile.tiles(size, BN)):
            states[t + 1, n] = tile.tanh(inputs[t, n] + (w[n, :] * state).sum(axis=1))


def main():
    random = np.random.default_rng(0)
    root, b = random.normal(size=(64, 64)).astype(np.float32) / 8, random.normal(size=64).astype(np.float32)
    a, x = root @ root.T + np.eye(64, dtype=np.float32), np.empty_like(b)
    conjugate_gradients(a, b, x, 20)
    print(f"After 20 steps, the residual is {np.linalg.norm(a @ x - b) / np.linalg.norm(b):.0e} of b")
    print(recurrent.compile("bf16[1024,1024]", "bf16[1000,1024]", "bf16[1001,1024]").plan)


if __name__ == "__main__":
    main()
