"""From a graph to kernels: which tensors share one, and what each of its axes is for."""
