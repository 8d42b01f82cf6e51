"""Generators of test data."""

import numpy as np


def make_matrix_with_spectrum(rows, columns, spectrum=None, *, offset=1.0, dtype="float64", seed=0):
    """Return data whose centered singular values are `spectrum`; by default, 1/sqrt(i)."""
    rng = np.random.default_rng(seed)
    rank = min(rows - 1, columns)
    values = np.arange(1, rank + 1) ** -0.5 if spectrum is None else np.asarray(spectrum)[:rank]
    left = rng.standard_normal((rows, len(values)))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    right = np.linalg.qr(rng.standard_normal((columns, len(values))))[0]
    x = (left * values) @ right.T * rows**0.5 + offset * rng.standard_normal(columns)
    return x.astype(dtype)


def make_six_column_matrix(rows=2000, seed=0):
    """Return Gaussian data with three strong and three weak directions."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.standard_normal((6, 6)))[0]
    return rng.standard_normal((rows, 6)) * [5, 3, 2, 0.3, 0.2, 0.1] @ rotation
