"""Kernels as custom operations of torch: by `kernel.torch_op`, and when a tracer meets a direct call."""
