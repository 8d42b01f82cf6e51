"""Streams: data that can be read only once.

A stream multiplies in less than float64 only while that is accurate for all later batches.
Adding rows never decreases an eigenvalue of the scatter matrix, and so never decreases its
tolerance. An accumulated error that is within the tolerance of the k-th eigenvalue now is therefore
within it for all later batches. Rows that would break this invariant are multiplied again in
float64.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.kernels import BlockKernels, get_fast_kernels, get_portable_kernels
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import LIMITS, split_mean
from pca_xp._core.errors import SolverError
from pca_xp._core.options import Options
from pca_xp._core.report import FitReport
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.centered import CenteredMatrix, Standardization
from pca_xp._data.dense import DenseSource
from pca_xp._data.factor import merge_without_loss
from pca_xp._data.first_pass import compute_statistics, compute_streaming_statistics
from pca_xp._data.source import LocalSource, Source
from pca_xp._data.statistics import FLOAT64_ROUNDING, SufficientStatistics, merge_statistics
from pca_xp._data.validation import validate_memory
from pca_xp._fit.pipeline import fit_statistics
from pca_xp._fit.planner import select_gram_kernels
from pca_xp._model.model import Model
from pca_xp._model.ranges import find_magnitude_error
from pca_xp._solvers.operators import FormedOperator
from pca_xp._solvers.subspace_iteration import estimate_eigenvalue_lower_bounds

# A shorter pass in float64 is not worth the checks, nor the restrictions on later options.
_MIN_FLOAT32_SECONDS = 0.02
MAX_BUFFERED_BATCHES = 1024


class ErrorBudget(NamedTuple):
    """The error that fast kernels have added to a stream's scatter matrix, and its limit."""

    error_bound: float = 0.0
    component_count: int = 0  # for which `max_error` holds
    max_error: float = 0.0
    is_exhausted: bool = False  # whether a check has failed, so that later rows use float64
    kernel_name: str | None = None


def add_with_fast_kernels(
    total: SufficientStatistics | None,
    budget: ErrorBudget,
    source: Source,
    options: Options,
    *,
    has_fixed_options: bool,
) -> tuple[SufficientStatistics | None, ErrorBudget]:
    """Return `total` with the rows of `source`, or None if they must be multiplied in float64."""
    count = _get_protected_count(options)
    is_float32 = total is None or total.bits == 32
    if not (count and is_float32) or budget.is_exhausted:
        return None, budget
    # The checks become rarer as rows accumulate, so a long stream repays them with short batches.
    earlier_row_count = total.row_count if total and has_fixed_options else 0
    if not (kernels := _select_kernels(source, count, earlier_row_count)):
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
    # The rows of other streams only raise this limit.
    budget = max(budgets, key=lambda part: part.max_error)
    error_bound = sum(part.error_bound for part in budgets)
    return revalidate_budget(total, budget._replace(error_bound=error_bound), options)


def _get_protected_count(options: Options) -> int:
    # Later rows change the scales of standardized columns, and the count for a variance ratio.
    is_fixed = isinstance(options.n_components, int) and not options.standardize
    return options.n_components if is_fixed else 0  # type: ignore[return-value]


def _select_kernels(
    source: Source, component_count: int, earlier_row_count: int
) -> BlockKernels | None:
    if not (isinstance(source, LocalSource) and source.traits.is_dense and source.traits.is_plain):
        return None
    backend, traits = source.backend, source.traits
    row_count = min(source.positive_weight_row_count, float(source.weight_sum))
    if traits.bits != 32 or row_count <= 2 * component_count or not backend.supports_float64:
        return None
    float64_kernels = get_portable_kernels(backend, backend.accumulation_dtype)
    portable = get_portable_kernels(backend, backend.linalg.get_product_dtype(backend.float32))
    shape = (traits.row_count, traits.feature_count)
    candidates = [float64_kernels, *get_fast_kernels(backend)]
    length = earlier_row_count + traits.row_count
    if (
        float64_kernels.estimate_gram_seconds(length, traits.feature_count, 1)
        > _MIN_FLOAT32_SECONDS
    ):
        candidates.append(portable)
    kernels = select_gram_kernels(candidates, *shape, component_count)
    return None if kernels is float64_kernels else kernels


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
    operator = FormedOperator(
        CenteredMatrix(source=None, standardization=standardization, kernels=kernels)
    )
    # The next eigenvalue, too, so that the noise variance is accurate.
    bounds = estimate_eigenvalue_lower_bounds(operator, min(count + 1, total.feature_count))
    if standardization.scale_factor is not None:
        bounds = bounds * standardization.scale_factor**2
    # The solver's own error takes the other fifth of the tolerance.
    max_error = 0.8 * float(get_tolerance(32).compute_eigenvalue_tolerance(bounds[-1], bounds[0]))
    if budget.error_bound > max_error:
        return None
    return budget._replace(component_count=count, max_error=max_error)


class Minibatch(NamedTuple):
    """A validated copy of some rows."""

    values: Array
    weights: Array | None


def validate_stream_memory(backend: Backend, feature_count: int) -> None:
    # The scatter matrix, that of a batch, their sum, and the eigenvectors with their workspace.
    validate_memory(
        backend,
        5 * 8 * feature_count**2,
        f"The {feature_count:,} × {feature_count:,} covariance of a stream",
        "Put the rows in one array, a memory-mapped file or a Dask array, and call fit.",
    )


@dataclass(frozen=True)
class StatisticsAccumulator:
    """The batches so far. Adding one returns a new accumulator, so a bad batch changes nothing.

    Small batches are buffered, so that many of them share one product.
    """

    # Of the final fit. With None, the statistics are accurate for any options.
    options: Options | None
    statistics: SufficientStatistics | None = None
    error_budget: ErrorBudget = ErrorBudget()  # noqa: RUF009 - it is immutable
    buffered_batches: tuple[Minibatch, ...] = ()
    buffered_bytes: int = 0
    result_backend: Backend | None = None  # if the batches were transferred from it
    has_fixed_options: bool = False  # whether the owner never changes `options`

    def add_batch(self, source: Source, options: Options | None) -> Self:
        """Call it within the backend's `enforce_full_precision`."""
        backend, source, budget = source.backend, source.detach_gradients(), self.error_budget
        if self.statistics is None and not self.buffered_batches:
            validate_stream_memory(backend, source.known_shape[-1])
        if options is not None:
            budget = revalidate_budget(self.statistics, budget, options)
        updated = replace(self, options=options, error_budget=budget)
        if not (isinstance(source, LocalSource) and self._can_buffer(source)):
            return updated.flush_buffer().merge_rows(source)
        weights = None if source.weights is None else backend.copy(source.weights)
        batches = *self.buffered_batches, Minibatch(backend.copy(source.array), weights)
        byte_count = self.buffered_bytes + source.byte_count
        updated = replace(updated, buffered_batches=batches, buffered_bytes=byte_count)
        is_full = byte_count >= backend.cost_model.stream_buffer_bytes
        return (
            updated.flush_buffer() if is_full or len(batches) >= MAX_BUFFERED_BATCHES else updated
        )

    def flush_buffer(self) -> Self:
        """Return an accumulator whose `statistics` include every batch."""
        batches = self.buffered_batches
        if not batches:
            return self
        backend = get_backend(batches[0].values)
        with backend.enforce_full_precision():
            source = DenseSource(backend.xp.concat([batch.values for batch in batches]), backend)
            if any(batch.weights is not None for batch in batches):
                weights = [_get_weights(backend, batch) for batch in batches]
                source = source.attach_weights(backend.xp.concat(weights))
            return replace(self, buffered_batches=(), buffered_bytes=0).merge_rows(source)

    def get_statistics(self) -> SufficientStatistics:
        """Return the statistics of every batch, of which there must be at least one."""
        statistics = self.flush_buffer().statistics
        assert statistics is not None
        return statistics

    def compute_model(self) -> Model:
        flushed = self.flush_buffer()
        assert self.options is not None
        model = fit_statistics(flushed.get_statistics(), self.options)
        if not (name := flushed.error_budget.kernel_name):
            return model
        attempts = tuple(a._replace(dtype="float32", kernels=name) for a in model.report.attempts)
        return replace(model, report=FitReport(attempts, model.report.kernel_failures))

    def merge_rows(self, source: Source) -> Self:
        """Add `source` to `statistics` without buffering it."""
        previous, total, budget = self.statistics, None, self.error_budget
        if previous and self.result_backend:  # a stream that was loaded is on the host
            previous = previous.move_scatter_matrix(source.backend)
        if self.options is not None:
            total, budget = add_with_fast_kernels(
                previous, budget, source, self.options, has_fixed_options=self.has_fixed_options
            )
        if total is None:
            total = merge_without_loss(previous, compute_streaming_statistics(source), source)
        return self._replace_statistics(total, budget)

    def add_statistics(self, part: SufficientStatistics) -> Self:
        """Add the statistics of other rows, which were multiplied in float64."""
        return self._replace_statistics(
            merge_without_loss(self.statistics, part), self.error_budget
        )

    def _replace_statistics(self, total: SufficientStatistics, budget: ErrorBudget) -> Self:
        if self.result_backend:
            total = replace(total, backend=self.result_backend)
        if budget.error_bound:  # later float64 rows cannot restore the precision of the others
            total = replace(total, bits=32, lower_bounds=None, factor=None)
        _validate_range(total, self.options)
        return replace(self, statistics=total, error_budget=budget)

    def _can_buffer(self, source: LocalSource) -> bool:
        backend = source.backend
        is_large = 2 * source.byte_count > backend.cost_model.stream_buffer_bytes
        if is_large or source.array is None or not source.positive_weight_row_count:
            return False
        if self.buffered_batches:
            last = self.buffered_batches[-1].values
            if get_backend(last) is not backend or last.dtype != source.stored_dtype:
                return False
        if backend.describe_dtype(source.stored_dtype)[0] != "float":
            return True
        # A buffered batch must not fail later, so NaN and huge values are processed now.
        max_magnitude = LIMITS[backend.get_bits(backend.accumulation_dtype)].max_safe
        return backend.compute_magnitude_bound(source.array) < max_magnitude


def _validate_range(statistics: SufficientStatistics, options: Options | None) -> None:
    """Reject rows now if they would leave a stream that has no representable result."""
    if not statistics.row_count:
        return
    backend, is_centered = statistics.backend, options is None or options.center
    bits = backend.get_bits(backend.accumulation_dtype)
    norms = statistics.column_norms
    if not is_centered:
        norms = np.hypot(norms, statistics.mean_high * statistics.weight_sum**0.5)
    if options is not None and options.standardize:
        norms = norms / statistics.weight_sum**0.5 * 2
    if error := find_magnitude_error(bits, largest=float(norms.max()) * len(norms) ** 0.5):
        raise error


def _get_weights(backend: Backend, batch: Minibatch) -> Array:
    if batch.weights is not None:
        return batch.weights
    return backend.zeros(batch.values.shape[:1], backend.accumulation_dtype) + 1
