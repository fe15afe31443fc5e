"""Random kernels, on which every back end must agree with the interpreter. See `python -m tests.fuzz --help`."""
