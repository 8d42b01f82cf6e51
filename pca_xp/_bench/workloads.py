"""The data to time on, and their true variances."""

import argparse
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import get_backend
from pca_xp._bench.devices import get_device_backend, is_gpu, to_numpy
from pca_xp._core.dtype_limits import HostArray

# A variance below this fraction of the first does not count towards an implementation's error.
MIN_COUNTED_VARIANCE = 1e-8

type ComponentRequest = int | float | None  # a count, a variance ratio, or all


@dataclass(frozen=True)
class Workload:
    name: str
    row_count: int
    column_count: int
    dtype: str
    k: ComponentRequest
    path: Path | None = None  # a .npy file, or SciPy's .npz; None for synthetic data
    is_sparse: bool = False
    is_standardized: bool = False  # whether each fit scales the columns to unit variance

    def __str__(self) -> str:
        shape = f"{self.row_count:,} × {self.column_count:,}{' sparse' * self.is_sparse}"
        return (
            f"{shape} {self.dtype}, k = {self.k or 'all'}{', standardized' * self.is_standardized}"
        )

    def load_data(self) -> Array:
        """Return the NumPy array or the SciPy sparse array at `path`."""
        import scipy.sparse  # at module level, SciPy would delay the start of every subcommand

        assert self.path
        return scipy.sparse.load_npz(self.path) if self.is_sparse else np.load(self.path)


def parse_shape(text: str) -> tuple[int, int]:
    """Return the row and column counts of a command-line argument such as "5000x300"."""
    match = re.fullmatch(r"(\d+(?:_\d+)*)[xX×](\d+(?:_\d+)*)", text)
    if not match or int(match[1]) < 2 or int(match[2]) < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not ROWSxCOLUMNS with at least 2 rows and 1 column, such as 5000x300"
        )
    return int(match[1]), int(match[2])


def generate_data(row_count: int, column_count: int, dtype: str, decay: float = 1.0) -> HostArray:
    """Return Gaussian rows with variances i ** -`decay` on random axes, and means of order one."""
    import scipy.fft  # at module level, SciPy would delay the start of every subcommand

    rng, working_dtype = np.random.default_rng(0), np.promote_types(dtype, np.float32)
    x = rng.standard_normal((row_count, column_count), dtype=working_dtype)
    x *= np.arange(1, column_count + 1) ** (-decay / 2)
    for _ in range(2):  # a rotation that needs no d × d matrix
        x *= rng.choice(np.array([-1, 1], working_dtype), column_count)
        x = scipy.fft.dct(x, norm="ortho", overwrite_x=True, workers=-1)
    x += rng.standard_normal(column_count).astype(working_dtype)
    return x.astype(dtype, copy=False)


def compute_true_variances(x: Array, workload: Workload, device: str = "numpy-cpu") -> HostArray:
    """Return at least the leading k variances of `x`, which is on `device`, from float64."""
    from scipy.linalg import svdvals
    from scipy.sparse.linalg import aslinearoperator, svds

    backend, size, k = get_device_backend(device), min(x.shape), workload.k
    if workload.is_sparse and isinstance(k, int) and k < size - 1:
        x = x.astype(np.float64)
        x = scale_columns(x) if workload.is_standardized else x
        means = aslinearoperator(np.ones((x.shape[0], 1))) @ aslinearoperator(x.mean(axis=0)[None])
        values = svds(aslinearoperator(x) - means, k, return_singular_vectors=False)
        return np.sort(values)[::-1] ** 2 / (x.shape[0] - 1)
    x = x.toarray() if workload.is_sparse else x
    x = backend.xp.astype(x, backend.accumulation_dtype)  # always a copy
    x -= backend.xp.mean(x, axis=0)
    if workload.is_standardized:
        x = scale_columns(x)
    if k is None and (workload.dtype == "float64" or not is_gpu(device)):
        squares = svdvals(to_numpy(x)) ** 2
    elif isinstance(k, int) and size > max(3000, 20 * k) and not is_gpu(device):
        squares = np.sort(svds(x, k, return_singular_vectors=False))[::-1] ** 2
    else:
        squares = to_numpy(backend.xp.linalg.eigvalsh(x.T @ x if len(x) > size else x @ x.T))[::-1]
    return squares / (len(x) - 1)


def scale_columns(x: Array) -> Array:
    """Return a dense or SciPy sparse `x` whose columns have unit variance, except constant ones."""
    if not hasattr(x, "nnz"):
        xp = get_backend(x).xp
        deviations = xp.std(x, axis=0, correction=1)
        return x / xp.where(deviations > 0, deviations, xp.ones_like(deviations))
    row_count, columns = x.shape[0], x.indices
    means = np.bincount(columns, x.data, x.shape[1]) / row_count
    squares = np.bincount(columns, (x.data - means[columns]) ** 2, x.shape[1])
    squares += (row_count - np.bincount(columns, minlength=x.shape[1])) * means**2
    deviations = np.where(squares > 0, np.sqrt(squares / (row_count - 1)), 1)
    return type(x)(((x.data / deviations[columns]).astype(x.dtype), columns, x.indptr), x.shape)


def compute_max_relative_error(variances: Array, true_variances: HostArray) -> float:
    """Return the largest relative error of a variance, or infinity if one is not finite."""
    expected = true_variances[: len(variances)]
    is_counted = expected > MIN_COUNTED_VARIANCE * expected[0]
    error = float(np.abs(to_numpy(variances)[is_counted] / expected[is_counted] - 1).max())
    return error if math.isfinite(error) else math.inf
