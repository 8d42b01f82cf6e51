"""Streams: data that can be read only once."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import Array
from pca_xp._backends.registry import get_backend
from pca_xp._core.floating_point import SAFE_MAGNITUDES
from pca_xp._core.options import Options
from pca_xp._core.report import FitReport
from pca_xp._data.aggregation import compute_streaming_statistics
from pca_xp._data.dense import DenseSource
from pca_xp._data.factor import merge_without_loss
from pca_xp._data.memory import validate_memory
from pca_xp._data.source import Source
from pca_xp._data.statistics import SufficientStatistics
from pca_xp._fit.pipeline import fit_statistics
from pca_xp._fit.stream_precision import ErrorBudget, add_with_fast_kernels, revalidate_budget
from pca_xp._model.model import Model
from pca_xp._model.ranges import MAX_MAGNITUDES, create_range_error

MAX_BUFFERED_BATCHES = 1024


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

    def add_batch(self, source: Source, options: Options | None) -> Self:
        """Call it within the backend's `enforce_full_precision`."""
        backend, source, budget = source.backend, source.detach_gradients(), self.error_budget
        if self.statistics is None and not self.buffered_batches:
            validate_stream_memory(backend, source.known_shape[-1])
        if options is not None:
            budget = revalidate_budget(self.statistics, budget, options)
        updated = replace(self, options=options, error_budget=budget)
        if not (isinstance(source, DenseSource) and self._can_buffer(source)):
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
            total, budget = add_with_fast_kernels(previous, budget, source, self.options)
        if total is None:
            total = merge_without_loss(previous, compute_streaming_statistics(source), source)
        if self.result_backend:
            total = replace(total, backend=self.result_backend)
        if budget.error_bound:  # later float64 rows cannot restore the precision of the others
            total = replace(total, bits=32, lower_bounds=None, factor=None)
        _validate_range(total, self.options)
        return replace(self, statistics=total, error_budget=budget)

    def _can_buffer(self, source: DenseSource) -> bool:
        backend = source.backend
        is_large = 2 * source.byte_count > backend.cost_model.stream_buffer_bytes
        if is_large or not source.positive_weight_row_count:
            return False
        if self.buffered_batches:
            last = self.buffered_batches[-1].values
            if get_backend(last) is not backend or last.dtype != source.stored_dtype:
                return False
        if backend.describe_dtype(source.stored_dtype)[0] != "float":
            return True
        # A buffered batch must not fail later, so NaN and huge values are processed now.
        max_magnitude = SAFE_MAGNITUDES[backend.get_bits(backend.accumulation_dtype)][1]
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
    if not (bound := float(norms.max()) * len(norms) ** 0.5) < MAX_MAGNITUDES[bits]:
        raise create_range_error(bound, bits)


def _get_weights(backend: Backend, batch: Minibatch) -> Array:
    if batch.weights is not None:
        return batch.weights
    return backend.zeros(batch.values.shape[:1], backend.accumulation_dtype) + 1
