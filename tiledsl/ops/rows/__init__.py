"""Memory-bound operations, along rows or on single elements."""
