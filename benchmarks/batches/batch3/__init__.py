"""Batch 3: twenty kernels in a first draft, each with a peer."""
