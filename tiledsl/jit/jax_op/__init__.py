"""Kernels inside `jax.jit`, as custom calls of XLA's FFI. Importing this package imports JAX."""

from tiledsl.diagnostics import Code, error

try:
    import jax
except ImportError:
    raise error(Code.ARGUMENTS, "`jax_op` needs JAX", help="install `jax`") from None
if jax.__version_info__ < (0, 10):
    raise error(Code.ARGUMENTS, f"running inside JAX needs its version 0.10 or later, found {jax.__version__}")

from tiledsl.jit.jax_op.operation import call_on_refs, jax_op
from tiledsl.jit.jax_op.primitive import ffi_call

__all__ = ["call_on_refs", "ffi_call", "jax_op"]
