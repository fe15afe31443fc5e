"""From scheduled IR to per-thread LLVM IR, PTX and a cubin. Each family of operations is lowered in its own module."""
