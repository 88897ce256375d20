"""Whole networks: their graphs, passes over those, and running them on our kernels."""
