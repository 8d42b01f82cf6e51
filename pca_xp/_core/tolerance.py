"""The accuracy guarantee, as tolerances on eigenvalues (squared singular values)."""

import functools
from typing import Any, NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    """A singular value σ is accurate to `rtol·σ + floor·σ₁`."""

    bits: int
    rtol: float
    floor: float

    def compute_eigenvalue_tolerance(self, eigenvalue: Any, max_eigenvalue: Any) -> Any:
        """Return the permitted absolute error of `eigenvalue`."""
        singular_value = eigenvalue**0.5
        permitted = self.rtol * singular_value + self.floor * max_eigenvalue**0.5
        return permitted * np.maximum(2 * singular_value - permitted, permitted)

    def compute_residual_tolerance(self, eigenvalue: Any, max_eigenvalue: Any) -> Any:
        """Return the permitted norm of Av − λv for an eigenvector of `eigenvalue`."""
        return 10 * self.rtol * eigenvalue + self.floor * max_eigenvalue


_FLOAT32 = Tolerance(bits=32, rtol=1e-4, floor=5e-6)
_FLOAT64 = Tolerance(bits=64, rtol=1e-9, floor=1e-12)
# A scatter matrix without a factor, as in an older file, resolves singular values to sqrt(eps).
_FLOAT64_SCATTER = Tolerance(bits=64, rtol=1e-9, floor=1e-7)


@functools.cache
def get_tolerance(bits: int, *, has_only_scatter: bool = False) -> Tolerance:
    if bits == 32:
        return _FLOAT32
    return _FLOAT64_SCATTER if has_only_scatter else _FLOAT64
