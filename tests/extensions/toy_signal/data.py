"""The dataset and the corruption, in NumPy."""

import numpy as np

SAMPLE_SHAPE = 2, 24
SPLIT_SIZES = {"train": 128, "test": 50}


def generate_splits():
    rng, splits = np.random.default_rng(0), {}
    for split, size in SPLIT_SIZES.items():
        amplitudes = rng.uniform(0.5, 2, size)
        phases = rng.uniform(0, 2 * np.pi, (size, SAMPLE_SHAPE[0], 1))
        signals = amplitudes[:, None, None] * np.sin(np.arange(SAMPLE_SHAPE[1]) + phases)
        signals += rng.normal(0, 0.05, signals.shape)
        splits[split] = signals.astype(np.float32), amplitudes.astype(np.float32)
    return splits


def add_drift(sample, severity, seed):
    return sample + np.linspace(0, severity, sample.shape[-1], dtype=sample.dtype)
