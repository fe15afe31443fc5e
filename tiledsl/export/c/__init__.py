"""A launch description as C that needs only the CUDA driver. `support/` holds the part that every kernel shares."""

from tiledsl.export.c.launcher import SUFFIXES, Files, check_name, generate, paths_for

__all__ = ["SUFFIXES", "Files", "check_name", "generate", "paths_for"]
