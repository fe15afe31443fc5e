"""Analyses, which answer questions about a kernel and never change it."""
