"""How well the verifier tells broken schedules from harmless changes: `python -m benchmarks.mutation`."""
