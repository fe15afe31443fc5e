"""Analyses of the IR, and functions from IR to IR."""
