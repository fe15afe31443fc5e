"""Shared-memory, warp and register allocation."""
