"""Transforms that make work asynchronous: async copies, async MMA, prefetching, TMA stores and multicast."""
