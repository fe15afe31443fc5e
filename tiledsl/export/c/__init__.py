"""A launch description as C that needs only the CUDA driver. `support/` holds the part that every kernel shares."""

from tiledsl.export.c.launcher import SUFFIXES, check_name, generate, paths_for

__all__ = ["SUFFIXES", "check_name", "generate", "paths_for"]
