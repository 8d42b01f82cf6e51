"""The small components of a float64 stream, which its scatter matrix alone would lose.

The rounding of a scatter matrix is a few eps of its diagonal. Where the matrix exceeds a fraction
of that diagonal, every eigenvalue is accurate relative to its own size, and stays so as rows are
added (Demmel and Veselić 1992, "Jacobi's method is more accurate than QR"). Elsewhere the
statistics also hold a factor F with FᵀF = XᵀX, which QR updates without squaring.
"""

import functools
import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.kernels import get_portable_kernels
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import SolverError
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.centered import CenteredMatrix, Standardization, reduce_tall_rows
from pca_xp._data.source import LocalSource, Source, SourceTraits
from pca_xp._data.statistics import SufficientStatistics, merge_statistics

# The factors by which the diagonal may grow before the next test. A matrix that was stored without
# a factor must pass again when it is loaded, so that test has no margin.
_MERGED_GROWTH_FACTORS, _LOADED_GROWTH_FACTORS = (16.0, 2.0), (16.0, 0.9)
_UNTHREADED_CHOLESKY_SIZES = range(64, 1700)  # BLAS does not thread a smaller one


def merge_without_loss(
    first: SufficientStatistics | None, second: SufficientStatistics, rows: Source | None = None
) -> SufficientStatistics:
    """Merge, with a factor if that is required. `rows` are those of `second`, if available."""
    total = merge_statistics(first, second)
    parts = [part for part in (first, second) if part and part.row_count]
    if total.scatter_matrix is None or total.has_small_components or total.bits < 64:
        return total
    known_bounds = [part.lower_bounds for part in parts if part.lower_bounds is not None]
    total = certify_scatter_matrix(
        total, np.hypot.reduce([0 * total.mean_high, *known_bounds]), _MERGED_GROWTH_FACTORS
    )
    has_factors = all(part.has_small_components or (part is second and rows) for part in parts)
    if total.has_small_components or not has_factors:
        return total
    backend = get_backend(total.scatter_matrix)
    with backend.enforce_full_precision():
        factors = [
            compute_factor(part) if part.has_small_components else _factorize_rows(part, rows)  # type: ignore[arg-type]
            for part in parts
        ]
        if len(parts) == 2:
            factors.append(parts[0].compute_mean_difference_row(parts[1])[None, :])
        dtype = backend.accumulation_dtype
        stacked = backend.xp.concat(
            [backend.transfer_array(f, get_backend(f), dtype) for f in factors]
        )
        return replace(total, factor=reduce_tall_rows(backend, stacked))


def certify_scatter_matrix(
    statistics: SufficientStatistics,
    known_bounds: HostArray | float = 0.0,
    growth_factors: tuple[float, ...] = _LOADED_GROWTH_FACTORS,
) -> SufficientStatistics:
    """Return `statistics` with `lower_bounds` if their scatter matrix resolves every component."""
    if statistics.scatter_matrix is None or statistics.has_small_components or statistics.bits < 64:
        return statistics
    norms, backend = statistics.column_norms, get_backend(statistics.scatter_matrix)
    # With columns of unit norm, no eigenvalue exceeds the column count.
    error_bound = statistics.rounding_error.compute_bound(1.0, statistics.feature_count)
    min_eigenvalue = error_bound / (2 * get_tolerance(64).rtol)
    if (known_bounds >= math.sqrt(min_eigenvalue) * norms).all():
        return replace(statistics, lower_bounds=known_bounds + np.zeros_like(norms))
    if statistics.row_count <= np.count_nonzero(norms):
        return statistics
    for shift in (factor * min_eigenvalue for factor in growth_factors):
        with backend.enforce_full_precision():
            try:
                backend.linalg.read_finite(
                    backend.linalg.get_diagonal(_factorize_correlations(statistics, shift))
                )
            except SolverError:
                continue
        return replace(statistics, lower_bounds=math.sqrt(shift) * norms)
    return statistics


def compute_factor(statistics: SufficientStatistics) -> Array:
    """Return F with FᵀF = XᵀX, in the units of the data, if `has_small_components`."""
    if statistics.factor is not None:
        return statistics.factor
    norms, backend = statistics.column_norms, get_backend(statistics.scatter_matrix)
    return _factorize_correlations(statistics, 0.0).mT * backend.from_host(
        norms, backend.accumulation_dtype
    )


def _factorize_correlations(statistics: SufficientStatistics, shift: float) -> Array:
    """Return the Cholesky factor of the correlation matrix minus `shift`·I. Raises SolverError."""
    norms, backend = statistics.column_norms, get_backend(statistics.scatter_matrix)
    matrix = statistics.compute_scatter_matrix(np.where(norms > 0, norms, 1.0))
    # Its diagonal is set, so that a constant column does not make it singular.
    matrix = backend.linalg.update_diagonal(matrix, factor=0.0, shift=1 - shift)
    # After a threaded call, idle BLAS threads spin, and would slow the pass over the next batch.
    is_brief = statistics.feature_count in _UNTHREADED_CHOLESKY_SIZES
    with backend.executor.disable_threading() if is_brief else nullcontext():
        return backend.linalg.call_linalg("cholesky", matrix.mT)  # the layout that LAPACK reads


def compute_triangular_factor(statistics: SufficientStatistics) -> Array | None:
    """Return the factor in the form that is stored. Unlike `factor`, it contains no rows."""
    if statistics.factor is None:
        return None
    backend = get_backend(statistics.factor)
    with backend.enforce_full_precision():
        return backend.linalg.compute_r_factor(statistics.factor)


def _factorize_rows(statistics: SufficientStatistics, rows: Source) -> Array:
    backend, norms = rows.backend, statistics.column_norms
    unit_columns = Standardization(statistics, center=True, column_scales=norms)
    kernels = get_portable_kernels(backend, backend.accumulation_dtype)
    factor = CenteredMatrix(
        source=rows.detach_gradients(), standardization=unit_columns, kernels=kernels
    ).compute_r_factor()
    return factor * backend.from_host(norms, factor.dtype)


class FactorSource(LocalSource):
    """A few rows that a fit reads in place of those of a stream, computed on first use."""

    def __init__(self, statistics: SufficientStatistics, *, center: bool) -> None:
        self._statistics, self._is_centered = statistics, center
        size, factor = statistics.feature_count, statistics.factor
        backend = get_backend(statistics.scatter_matrix)
        row_count = (size if factor is None else factor.shape[0]) + (not center)
        super().__init__(backend, (max(row_count, size), size), backend.accumulation_dtype)

    @functools.cached_property
    def _rows(self) -> Array:
        statistics, backend = self._statistics, self.backend
        parts = [compute_factor(statistics)]
        if not self._is_centered:
            mean = (statistics.mean_high + statistics.mean_low) * statistics.weight_sum**0.5
            parts.append(backend.from_host(mean[None, :], self.dtype))
        padding_count = self.shape[0] - sum(part.shape[0] for part in parts)
        return backend.xp.concat(
            [*parts, backend.zeros((padding_count, self.shape[1]), self.dtype)]
        )

    @property
    def traits(self) -> SourceTraits:
        return super().traits._replace(is_centered=True)

    def read_block(self, rows: slice, columns: slice) -> Array:
        return self._rows[rows, columns]
