"""The tile IR: SSA values, operations from one table, and structured regions. It needs no NumPy."""
