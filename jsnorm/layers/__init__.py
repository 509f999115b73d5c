"""Normalization layers, and the functions that install them in a model.

This module imports nothing, so that the service can read `catalog` without loading PyTorch.
"""
