"""Modulo scheduling of one innermost loop, as a z3 problem."""
