"""Fused kernels for NVIDIA GPUs, compiled by Triton on first use."""
