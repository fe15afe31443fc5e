"""The JIT: argument binding, options, specialization, autotuning, and the warm launchers that bypass them all."""
