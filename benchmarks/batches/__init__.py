"""Three batches of 20 kernels, written from the manual alone as a new user would, each beside its best peer."""
