"""Layout inference: of tiles in registers, and of buffers in shared memory. Layouts that a kernel has are kept."""
