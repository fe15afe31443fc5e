"""Kernels for LLM serving, image processing, sparse models, linear algebra and signal processing."""
