"""Simulated mixtures of independent sources, and the error of their separation."""

import numpy as np


def simulate_mixture(row_count, source_count, kind="both"):
    """Return the rows and the mixing matrix, for "sub"- or "super"-Gaussian sources, or "both"."""
    rng = np.random.default_rng(0)
    uniform_count = {"sub": source_count, "super": 0, "both": source_count // 2}[kind]
    uniform = rng.uniform(-(3**0.5), 3**0.5, (row_count, uniform_count))
    laplace = rng.laplace(0, 0.5**0.5, (row_count, source_count - uniform_count))
    mixing = rng.standard_normal((source_count, source_count))
    return np.c_[uniform, laplace] @ mixing.T, mixing


def compute_amari_distance(product):
    """Return 0 for a scaled permutation, and at most 1 (Amari, Cichocki and Yang 1996)."""
    magnitudes, size = abs(product), len(product)
    total = sum((magnitudes / magnitudes.max(axis, keepdims=True)).sum() - size for axis in (0, 1))
    return total / (2 * size * (size - 1))
