"""Flash attention, decoding from a KV cache, and linear attention."""
