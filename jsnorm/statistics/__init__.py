"""Significance tests, corrections and power: arrays in, arrays out."""
