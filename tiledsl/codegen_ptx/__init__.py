"""From scheduled IR to per-thread LLVM IR, PTX and a cubin.

`module.lower` is the entry point. Each operation is lowered by the function that is marked `@lowers` for it, with one
module for each family of operations. `emitter` writes the LLVM IR, and `toolchain` runs LLVM and ptxas.
"""
