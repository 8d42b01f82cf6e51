"""When a stream, which cannot read its rows again, may multiply in less than float64.

Adding rows never decreases an eigenvalue of the scatter matrix, and so never decreases its
tolerance. An accumulated error that is within the tolerance of the k-th eigenvalue now is therefore
within it for all later batches. Rows that would break this invariant are multiplied again in
float64.
"""

from dataclasses import replace
from typing import NamedTuple

from pca_xp._backends.protocol import BlockKernels
from pca_xp._backends.registry import get_backend
from pca_xp._backends.selection import get_fast_kernels, get_portable_kernels
from pca_xp._core.errors import SolverError
from pca_xp._core.floating_point import split_mean
from pca_xp._core.options import Options
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.aggregation import compute_statistics
from pca_xp._data.centered import CenteredMatrix
from pca_xp._data.local import LocalSource
from pca_xp._data.source import Source
from pca_xp._data.standardization import Standardization
from pca_xp._data.statistics import FLOAT64_ROUNDING, SufficientStatistics, merge_statistics
from pca_xp._fit.planner import select_gram_kernels
from pca_xp._solvers.operators import FormedOperator
from pca_xp._solvers.subspace_iteration import estimate_eigenvalue_lower_bounds

# A shorter pass in float64 is not worth the checks, nor the restrictions on later options.
_MIN_FLOAT32_SECONDS = 0.02


class ErrorBudget(NamedTuple):
    """The error that fast kernels have added to a stream's scatter matrix, and its limit."""

    error_bound: float = 0.0
    component_count: int = 0  # for which `max_error` holds
    max_error: float = 0.0
    is_exhausted: bool = False  # whether a check has failed, so that later rows use float64
    kernel_name: str | None = None


def add_with_fast_kernels(
    total: SufficientStatistics | None, budget: ErrorBudget, source: Source, options: Options
) -> tuple[SufficientStatistics | None, ErrorBudget]:
    """Return `total` with the rows of `source`, or None if they must be multiplied in float64."""
    count = _get_protected_count(options)
    is_float32 = total is None or total.bits == 32
    kernels = count and is_float32 and not budget.is_exhausted and _select_kernels(source, count)
    if not kernels:
        return None, budget
    try:
        part = compute_statistics(source, kernels, with_scatter=True, is_per_column=False)
        part = _convert_to_float64(part)
        error_bound = budget.error_bound + _compute_error_bound(part)
        merged = merge_statistics(total, replace(part, rounding_error=FLOAT64_ROUNDING))
        updated = budget._replace(error_bound=error_bound, kernel_name=kernels.name)
        if checked := _check_budget(merged, updated, count):
            return merged, checked
    except (SolverError, ValueError):
        pass  # float64 has a larger range, and raises again for non-finite values
    return None, budget._replace(is_exhausted=True)


def revalidate_budget(
    total: SufficientStatistics | None, budget: ErrorBudget, options: Options
) -> ErrorBudget:
    """Check that the error so far permits `options`, which may have changed since it was added."""
    if total is None or not budget.error_bound:
        return budget
    count = _get_protected_count(options)
    if count and (checked := _check_budget(total, budget, count)):
        return checked
    raise ValueError(
        "This stream has multiplied rows in less than float64, which is accurate for "
        f"standardize=False and n_components <= {budget.component_count}. Keep those "
        "settings, or start a new stream with the new ones."
    )


def merge_budgets(
    total: SufficientStatistics, budgets: list[ErrorBudget], options: Options
) -> ErrorBudget:
    """Return the budget of `total`, which merges streams that have these `budgets`."""
    budget = max(budgets, key=lambda part: part.max_error)  # other rows only raise its limit
    error_bound = sum(part.error_bound for part in budgets)
    return revalidate_budget(total, budget._replace(error_bound=error_bound), options)


def _get_protected_count(options: Options) -> int:
    # Later rows change the scales of standardized columns, and the count for a variance ratio.
    is_fixed = isinstance(options.n_components, int) and not options.standardize
    return options.n_components if is_fixed else 0  # type: ignore[return-value]


def _select_kernels(source: Source, component_count: int) -> BlockKernels | None:
    if not (isinstance(source, LocalSource) and source.traits.is_dense and source.traits.is_plain):
        return None
    backend, traits = source.backend, source.traits
    row_count = min(source.positive_weight_row_count, source.weight_sum)
    if traits.bits != 32 or row_count <= 2 * component_count or not backend.supports_float64:
        return None
    precise = get_portable_kernels(backend, backend.accumulation_dtype)
    portable = get_portable_kernels(backend, backend.get_product_dtype(backend.float32))
    shape, candidates = (
        (traits.row_count, traits.feature_count),
        [precise, *get_fast_kernels(backend)],
    )
    if precise.estimate_gram_seconds(*shape, 1) > _MIN_FLOAT32_SECONDS:
        candidates.append(portable)
    kernels = select_gram_kernels(candidates, *shape, component_count)
    return None if kernels is precise else kernels


def _convert_to_float64(statistics: SufficientStatistics) -> SufficientStatistics:
    backend = statistics.backend
    scatter_matrix = backend.cast(statistics.scatter_matrix, backend.accumulation_dtype)
    high, low = split_mean(statistics.mean_high, statistics.mean_low)
    statistics = replace(statistics, mean_high=high, mean_low=low, scatter_matrix=scatter_matrix)
    return statistics.rescale_columns(None)


def _compute_error_bound(statistics: SufficientStatistics) -> float:
    # The Frobenius norm bounds the largest eigenvalue.
    norm = float(statistics.backend.xp.linalg.matrix_norm(statistics.scatter_matrix))
    return float(statistics.rounding_error.compute_bound(statistics.sums_of_squares.max(), norm))


def _check_budget(
    total: SufficientStatistics, budget: ErrorBudget, count: int
) -> ErrorBudget | None:
    """Return `budget` with a limit that covers its error for `count` components, or None."""
    if count <= budget.component_count and budget.error_bound <= budget.max_error:
        return budget
    backend = get_backend(total.scatter_matrix)
    standardization = Standardization(total, center=True, column_scales=None)
    kernels = get_portable_kernels(backend, backend.accumulation_dtype)
    operator = FormedOperator(CenteredMatrix(None, standardization, kernels))
    # The next eigenvalue, too, so that the noise variance is accurate.
    bounds = estimate_eigenvalue_lower_bounds(operator, min(count + 1, total.feature_count))
    if standardization.scale_factor is not None:
        bounds = bounds * standardization.scale_factor**2
    # The solver's own error takes the other fifth of the tolerance.
    max_error = 0.8 * float(get_tolerance(32).compute_eigenvalue_tolerance(bounds[-1], bounds[0]))
    if budget.error_bound > max_error:
        return None
    return budget._replace(component_count=count, max_error=max_error)
