"""Running kernels on a CPU: the interpreter for the IR, and the emulator for PTX."""
