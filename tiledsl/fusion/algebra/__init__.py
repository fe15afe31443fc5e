"""Rewrites that let reductions share a loop. z3 proves each use over the reals, and one that it cannot is not made."""
