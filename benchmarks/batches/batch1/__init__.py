"""Transformer training, CNN layers, graph neural networks, stencils and N-body."""
