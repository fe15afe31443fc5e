"""Transforms that apply a plan: software pipelining and warp specialization."""
