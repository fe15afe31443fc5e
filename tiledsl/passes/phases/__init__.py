"""Kernels of several grids: cutting one into a kernel for each phase, ordering those, and joining them again."""
