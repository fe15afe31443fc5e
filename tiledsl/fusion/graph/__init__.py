"""The graph of a formula: its nodes, how to build and rewrite them, and what they mean."""
