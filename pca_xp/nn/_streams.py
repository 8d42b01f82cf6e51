"""The stream of one module's activations, to which a hook adds rows without a synchronization."""

from dataclasses import replace

import numpy as np
import torch

from pca_xp._backends.base import Backend
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import round_to_power_of_two, split_mean
from pca_xp._core.errors import NonFiniteError
from pca_xp._data.dense import DenseSource
from pca_xp._data.first_pass import describe_resolution, exclude_varying_columns
from pca_xp._data.statistics import SufficientStatistics
from pca_xp._fit.stream import StatisticsAccumulator, validate_stream_memory

NONFINITE_MESSAGE = (
    "Its activations contain NaN or infinity. If they are at padded positions, call set_mask; if "
    "float16 overflowed, run the model in bfloat16 or float32."
)


class DeviceStatistics:
    """The count, mean and scatter matrix of rows of one dtype, updated on the device alone.

    Only a read could show that a product in less than float64 is accurate, so every product is in
    float64. For float64 rows, QR updates a triangular factor instead, which squares nothing.
    """

    def __init__(self, backend: Backend, feature_count: int, dtype: torch.dtype) -> None:
        self._backend, self._dtype, self._is_factor = backend, dtype, dtype == torch.float64
        self._count = backend.zeros((1, 1), torch.float64)
        self._first_row = backend.zeros((1, feature_count), dtype)
        self._mean_offset = backend.zeros((1, feature_count), torch.float64)  # from the first row
        self._extremes = backend.zeros((2, feature_count), dtype)  # the minima and the maxima
        self._matrix = backend.zeros((feature_count, feature_count), torch.float64)

    def add_rows(self, rows: torch.Tensor, mask: torch.Tensor) -> None:
        """Add the `rows` (n, d) whose `mask` (n, 1) is true. The others may hold anything."""
        backend, weights = self._backend, mask.double()
        first_row = rows.index_select(0, weights.argmax(0)).where(mask.any(), 0.0)
        first_row = self._first_row.where(self._count > 0, first_row)
        rows = rows.where(mask, first_row)
        centered = backend.subtract(rows, first_row.double())
        added_count = weights.sum()
        count = self._count + added_count
        mean_offset = centered.sum(0) / added_count.clamp(min=1)
        difference, divisor = mean_offset - self._mean_offset, count.clamp(min=1)
        # About this point, the Gram matrix includes the term for the distance between the means.
        center = mean_offset - difference * (self._count / divisor).sqrt()
        centered.addcmul_(weights, center, value=-1)
        earlier_extremes = self._extremes.where(self._count > 0, first_row)
        extremes = torch.stack([*earlier_extremes, *rows.aminmax(dim=0)]).aminmax(dim=0)
        if self._is_factor:
            self._matrix = backend.linalg.compute_r_factor(torch.cat([self._matrix, centered]))
        else:
            self._matrix += backend.linalg.compute_gram_matrix(centered)
        self._mean_offset += difference * (added_count / divisor)
        self._count, self._first_row, self._extremes = count, first_row, torch.stack(extremes)

    def read_statistics(self) -> SufficientStatistics:
        """Synchronize, and return a copy. Raises ValueError if any row was not finite."""
        backend, count, matrix = self._backend, int(self._count), self._matrix.clone()
        if not count:
            return SufficientStatistics.create_empty(backend, 32, len(matrix))
        if not (matrix.isfinite().all() and self._mean_offset.isfinite().all()):
            raise ValueError(NONFINITE_MESSAGE)
        factor, scale_factors = None, None
        if self._is_factor:
            maxima = backend.to_host(matrix.abs().amax(0))
            factor, scale_factors = matrix, round_to_power_of_two(np.where(maxima > 0, maxima, 1))
            matrix = backend.linalg.compute_gram_matrix(
                factor / backend.from_host(scale_factors, torch.float64)
            )
        first_row, offset, squares = backend.read_arrays(
            self._first_row[0].double(), self._mean_offset[0], matrix.diagonal()
        )
        mean_high, mean_low = split_mean(first_row, offset)
        statistics = SufficientStatistics(
            backend=backend,
            bits=64 if self._is_factor else 32,
            weight_sum=np.array(count, np.float64),
            row_count=count,
            mean_high=mean_high,
            mean_low=mean_low,
            sums_of_squares=squares,
            scatter_matrix=matrix,
            scale_factors=scale_factors,
            factor=factor,
            constant_thresholds=describe_resolution(backend, self._dtype)[0],
        )
        extremes = DenseSource(self._extremes, backend)
        return exclude_varying_columns(extremes, statistics, torch.float64)


class ActivationStream:
    """The statistics of one module, and its share of the collector's buffer."""

    def __init__(self, accumulator: StatisticsAccumulator, error_message: str = "") -> None:
        self._accumulator = replace(accumulator, has_fixed_options=True)
        self.error_message = error_message  # once it is set, the stream ignores its rows
        statistics = accumulator.statistics
        self.feature_count = statistics.feature_count if statistics else None
        self.buffered_bytes = 0
        self._batches: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._device_statistics: dict[torch.dtype, DeviceStatistics] = {}

    def add_rows(self, rows: torch.Tensor, mask: torch.Tensor | None, *, is_buffered: bool) -> None:
        """Add the `rows` (n, d) whose `mask` (n,) is true, now or at the next `flush_buffer`."""
        if self.error_message:
            return
        if (backend := self._accumulator.result_backend) is None:
            backend = get_backend(rows)
            validate_stream_memory(backend, rows.shape[1])
            self._accumulator = replace(self._accumulator, result_backend=backend)
        self.feature_count = rows.shape[1]
        rows = _move_tensor(rows, backend.device)
        mask = None if mask is None else _move_tensor(mask, backend.device)
        if mask is not None and not is_read_deferred(backend):
            rows, mask = rows.index_select(0, mask.nonzero()[:, 0]), None
        elif is_buffered:
            rows = rows.clone()  # a later module may overwrite its input
        if not len(rows):
            return
        self._batches.append((rows, mask))
        self.buffered_bytes += rows.nbytes + (0 if mask is None else mask.nbytes)
        if not is_buffered:
            self.flush_buffer()

    def flush_buffer(self) -> None:
        if not self._batches:
            return
        values = [rows for rows, _ in self._batches]
        backend = get_backend(values[0])
        with backend.enforce_full_precision():
            rows = values[0] if len(values) == 1 else torch.cat(values)
            if is_read_deferred(backend):
                self._add_on_device(backend, rows)
            else:
                try:
                    self._accumulator = self._accumulator.merge_rows(DenseSource(rows, backend))
                except ValueError as error:
                    is_nonfinite = isinstance(error, NonFiniteError)
                    self.error_message = NONFINITE_MESSAGE if is_nonfinite else str(error)
        self._batches, self.buffered_bytes = [], 0

    def read_accumulator(self) -> StatisticsAccumulator:
        """Synchronize, and return the statistics of all rows. Raises ValueError."""
        self.flush_buffer()
        if self.error_message:
            raise ValueError(self.error_message)
        accumulator = self._accumulator
        for statistics in self._device_statistics.values():
            accumulator = accumulator.add_statistics(statistics.read_statistics())
        return accumulator

    def _add_on_device(self, backend: Backend, rows: torch.Tensor) -> None:
        masks = [x.new_ones(len(x), dtype=torch.bool) if m is None else m for x, m in self._batches]
        if rows.dtype not in self._device_statistics:
            statistics = DeviceStatistics(backend, rows.shape[1], rows.dtype)
            self._device_statistics[rows.dtype] = statistics
        step = max(backend.cost_model.block_bytes // (8 * rows.shape[1]), 1)
        for block, mask in zip(rows.split(step), torch.cat(masks).split(step), strict=True):
            self._device_statistics[rows.dtype].add_rows(block, mask[:, None])


def is_read_deferred(backend: Backend) -> bool:
    """On a CPU a read is free, so an ordinary stream can select float32 where that is accurate."""
    return bool(backend.cost_model.read_seconds) and backend.supports_float64


def _move_tensor(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    # An asynchronous copy to the host could be read before it is complete.
    return x.to(device, non_blocking=device.type == "cuda")
