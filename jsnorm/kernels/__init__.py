"""Fused CPU and GPU kernels, their reference implementations, and the dispatch between them."""
