"""Choosing a schedule for a serial kernel, and rewriting the kernel to follow it.

`search` lists role structures. For each, `structure` writes the kernel as one role that moves its operands through
shared memory in serial order, `graph` describes its inner loops, and `solver` finds their best overlap. `apply` turns
the winning plan into scheduled IR.
"""
