"""The frozen result of a fit."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pca_xp._backends.arrays import Array, DType, Preprocessing
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import HostArray, split_mean
from pca_xp._core.report import FitReport, SolverAttempt
from pca_xp._core.tolerance import Tolerance


class HostVectors(NamedTuple):
    """The vectors of a model in NumPy, so that a decision about them needs no device read."""

    mean_high: HostArray  # the mean, rounded to the dtype of the fit
    mean_low: HostArray  # the remainder of that rounding
    scale: HostArray | None
    singular_values: HostArray
    discarded_norm: HostArray  # the root of the discarded sum of squares, of length 1
    # 1 for a component that is not rounding error, else 0. None where `Model.floor` decides that.
    significance_mask: HostArray | None = None


class ColumnStatistics(NamedTuple):
    """Host vectors that only interpretation uses. A model from an older file lacks them."""

    column_norms: HostArray | None = None  # of each centered column, in the units of the data
    column_means: HostArray | None = None  # present only with `center=False`
    parallel_variances: HostArray | None = None  # the thresholds of a parallel analysis
    is_exact: HostArray | None = None  # true where no variation of a column is rounding error


ARRAY_NAMES = ("components", *HostVectors._fields)
MIXING_NAMES = "unmixing", "mixing"


@dataclass(frozen=True, eq=False)
class Model:
    """Each of the `HostVectors` is a row of shape (..., 1, length), which broadcasts with data."""

    components: Array  # (..., k, d)
    mean_high: Array
    mean_low: Array
    scale: Array | None
    singular_values: Array
    discarded_norm: Array
    significance_mask: Array | None
    known_host_vectors: HostVectors | None  # None after JAX has replaced the arrays
    weight_sum: HostArray
    floor: float  # singular values up to this fraction of the first are rounding errors
    solver_name: str
    report: FitReport
    column_statistics: ColumnStatistics
    # The number of leading components that are accurate enough to be whitened; None for all.
    max_whitening_count: int | None
    # Zeros of shape (..., k, k), present if the fit has gradients. See `scale_by_spectrum`.
    tie_coupling: Array | None = None
    # For factor analysis and ICA, (k, k): from whitened scores to factors or sources, and back.
    unmixing: Array | None = None
    mixing: Array | None = None
    transform_cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def create(
        cls,
        components: Array,
        vectors: HostVectors,
        weight_sum: HostArray,
        floor: float,
        solver_name: str = "",
        report: FitReport = FitReport(),  # noqa: B008 - it is immutable
        column_statistics: ColumnStatistics = ColumnStatistics(),  # noqa: B008
        max_whitening_count: int | None = None,
    ) -> Self:
        """Return a model on the device of `components`."""
        rows = get_backend(components).upload_rows(vectors, components.dtype)
        return cls(
            components=components,
            **dict(zip(HostVectors._fields, rows, strict=True)),
            known_host_vectors=vectors,
            weight_sum=weight_sum,
            floor=floor,
            solver_name=solver_name,
            report=report,
            column_statistics=column_statistics,
            max_whitening_count=max_whitening_count,
        )

    def __getstate__(self) -> dict[str, Any]:
        # Dask sends a model to its workers, which need no transforms for other devices.
        return {**vars(self), "transform_cache": {}}

    @functools.cached_property
    def backend(self) -> Backend:
        return get_backend(self.components)

    @functools.cached_property
    def host_vectors(self) -> HostVectors:
        return self.known_host_vectors or self.read_host_vectors()

    @property
    def is_traced(self) -> bool:
        """Whether the arrays are JAX tracers, whose values the host cannot know."""
        return self.known_host_vectors is None and self.backend.is_traced(self.singular_values)

    @property
    def dtype(self) -> DType:
        return self.components.dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.components.shape[:-2])

    @property
    def component_count(self) -> int:
        return self.components.shape[-2]

    @property
    def feature_count(self) -> int:
        return self.components.shape[-1]

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.mean_high, self.mean_low, self.scale)

    @property
    def standard_deviations(self) -> Array:
        """Along each component."""
        return self.singular_values / self._sqrt_degrees_of_freedom

    @property
    def noise_deviation(self) -> Array:
        discarded_count = max(self.feature_count - self.component_count, 1)
        return self.discarded_norm / (self._sqrt_degrees_of_freedom * math.sqrt(discarded_count))

    @property
    def _sqrt_degrees_of_freedom(self) -> Any:
        return self.backend.upload_scalars(np.sqrt(self.weight_sum - 1), self.dtype)

    @property
    def variance_ratios(self) -> Array:
        xp = self.backend.xp
        # Relative to the first singular value, because the squares themselves may overflow.
        largest = self.singular_values[..., :1]
        unit = xp.where(largest > 0, largest, 1.0)
        squares = (self.singular_values / unit) ** 2
        total = xp.sum(squares, axis=-1, keepdims=True) + (self.discarded_norm / unit) ** 2
        return squares / xp.where(total > 0, total, 1.0)

    @property
    def is_significant(self) -> Array:
        """Whether each component is more than rounding error."""
        if self.significance_mask is not None:
            return self.significance_mask > 0
        return self.singular_values > self.floor * self.singular_values[..., :1]

    def scale_by_spectrum(self, rows: Array, values: Array, log_derivatives: Array) -> Array:
        """Return `rows * values`, for values f(σ) of the singular values, given σ·f′(σ).

        Tied components have no derivative, and count as constant. A change of the data then couples
        them: it adds dCᵢⱼ / 2σ², the derivative of `tie_coupling`, to the matrix of log σ.
        """
        if self.tie_coupling is None:
            return rows * values
        return rows * values + self.backend.linalg.matmul(rows, self.tie_coupling * log_derivatives)

    def read_host_vectors(self) -> HostVectors:
        """Return the vectors as the device has rounded them."""
        rows = (getattr(self, name) for name in HostVectors._fields)
        vectors = (r if r is None else self.backend.to_host(r)[..., 0, :] for r in rows)
        return HostVectors._make(v if v is None else v.astype(np.float64) for v in vectors)

    def truncate_components(self, count: int) -> Self:
        """Return the model of the first `count` components."""
        with self.backend.enforce_full_precision():
            arrays = _truncate_vectors(self.backend.xp, self, count)
            host_vectors = self.host_vectors._replace(
                **_truncate_vectors(np, self.host_vectors, count)
            )
            components = self.backend.copy(self.components[..., :count, :])
            if self.tie_coupling is not None:
                arrays["tie_coupling"] = self.tie_coupling[..., :count, :count]
        return replace(self, components=components, known_host_vectors=host_vectors, **arrays)

    def shift_mean(self, offsets: HostArray) -> Self:
        """Return the float64 NumPy model of the same data with `offsets` added to their columns."""
        model = self.convert_arrays(NUMPY_BACKEND, NUMPY_BACKEND.accumulation_dtype)
        high, low = model.mean_high[0], model.mean_low[0]
        # `split_mean` is exact if its first argument is the larger one.
        larger, smaller = np.where(abs(high) > abs(offsets), [high, offsets], [offsets, high])
        high, error = split_mean(larger, smaller)
        high, low = split_mean(high, error + low)
        known = self.column_statistics.is_exact
        is_exact = (offsets != 0) | (False if known is None else known > 0)  # as they are integers
        return replace(
            model,
            mean_high=high[None],
            mean_low=low[None],
            known_host_vectors=None,
            column_statistics=self.column_statistics._replace(is_exact=is_exact),
        )

    def attach_mixing(self, unmixing: HostArray, mixing: HostArray) -> Self:
        """Return the model with these maps after, and before, its whitened scores."""
        upload = functools.partial(self.backend.from_host, dtype=self.dtype)
        with self.backend.enforce_full_precision():
            return replace(self, unmixing=upload(unmixing), mixing=upload(mixing))

    def get_arrays(self) -> dict[str, Array]:
        """Return the device arrays that are present, by field name."""
        arrays = {
            name: getattr(self, name) for name in (*ARRAY_NAMES, *MIXING_NAMES, "tie_coupling")
        }
        return {name: array for name, array in arrays.items() if array is not None}

    def convert_arrays(self, backend: Backend, dtype: DType) -> Self:
        """Return the model in another library, on another device or in another dtype."""
        origin = self.backend
        if backend is origin and dtype == self.dtype:
            return self
        arrays = self.get_arrays()
        if backend.get_bits(dtype) < origin.get_bits(self.dtype):
            rounded = origin.cast(origin.cast(self.mean_high, origin.float32), self.dtype)
            arrays.update(mean_high=rounded, mean_low=(self.mean_high - rounded) + self.mean_low)
        converted = {name: backend.transfer_array(a, origin, dtype) for name, a in arrays.items()}
        return replace(self, **converted)


def _truncate_vectors(xp: Any, vectors: Model | HostVectors, count: int) -> dict[str, Any]:
    singular_values, significance_mask = vectors.singular_values, vectors.significance_mask
    discarded = xp.concat([singular_values[..., count:], vectors.discarded_norm], axis=-1)
    largest = xp.max(discarded, axis=-1, keepdims=True)
    unit = xp.where(largest > 0, largest, 1.0)  # the squares themselves may overflow
    norm = unit * xp.linalg.vector_norm(discarded / unit, axis=-1, keepdims=True)
    return {
        "singular_values": singular_values[..., :count],
        "discarded_norm": norm,
        "significance_mask": None if significance_mask is None else significance_mask[..., :count],
    }


def compute_significance_mask(vectors: HostVectors, floor: float) -> HostArray:
    """Return `Model.is_significant` on the host."""
    if vectors.significance_mask is not None:
        return vectors.significance_mask > 0
    return vectors.singular_values > floor * vectors.singular_values[..., :1]


def add_significance_mask(model: Model) -> Model:
    """Return the same model, with `significance_mask` present."""
    mask = compute_significance_mask(model.host_vectors, model.floor).astype(np.float64)
    return replace(
        model,
        significance_mask=model.backend.from_host(mask[..., None, :], model.dtype),
        known_host_vectors=model.host_vectors._replace(significance_mask=mask),
    )


def concatenate_batches(parts: Sequence[Model], batch_shape: tuple[int, ...]) -> Model:
    """Return one model with the leading axes `batch_shape`, from models of consecutive parts."""

    def concatenate(xp: Any, arrays: Sequence[Array]) -> Array:
        joined = arrays[0] if len(arrays) == 1 else xp.concat(arrays)
        return xp.reshape(joined, (*batch_shape, *joined.shape[1:]))

    def concatenate_records(records: list[Any]) -> Any:
        groups = zip(*records, strict=True)
        return records[0]._make(None if g[0] is None else concatenate(np, g) for g in groups)

    if any(part.significance_mask is not None for part in parts):
        parts = [add_significance_mask(part) for part in parts]
    first, weight_sum = parts[0], parts[0].weight_sum
    if weight_sum.ndim:
        weight_sum = concatenate(np, [part.weight_sum for part in parts])
    arrays = {
        name: concatenate(first.backend.xp, [getattr(part, name) for part in parts])
        for name in first.get_arrays()
    }
    # Parts that took the same path differ only in their counts, of which the largest is kept.
    attempts: dict[tuple[str, ...], SolverAttempt] = {}
    for attempt in (attempt for part in parts for attempt in part.report.attempts):
        key = attempt.solver, attempt.operand, attempt.outcome, attempt.dtype
        attempts[key] = max(attempt, attempts.get(key, attempt))
    report = FitReport(tuple(attempts.values()), first.report.kernel_failures)
    limits = (p.max_whitening_count for p in parts if p.max_whitening_count is not None)
    return replace(
        first,
        known_host_vectors=concatenate_records([part.host_vectors for part in parts]),
        weight_sum=weight_sum,
        report=report,
        column_statistics=concatenate_records([part.column_statistics for part in parts]),
        max_whitening_count=min(limits, default=None),
        **arrays,
    )


def normalize_signs(backend: Backend, components: Array, tolerance: Tolerance) -> Array:
    """Make the largest loading of each component positive; of several that tie, the first."""
    xp, tie_ratio = backend.xp, 1 - max(tolerance.rtol, 1e-7)
    components = backend.to_contiguous(components)
    if not backend.cost_model.read_seconds:  # on a CPU, this needs no temporary matrix
        loadings = backend.to_host(components)
        maxima, minima = loadings.max(axis=-1, keepdims=True), loadings.min(axis=-1, keepdims=True)
        if (abs(sums := maxima + minima) > (1 - tie_ratio) * (maxima - minima)).all():  # no tie
            return components * backend.from_host(np.sign(sums), components.dtype)
    thresholds = backend.compute_max_magnitudes(components, -1) * tie_ratio
    # Every loading that ties is clipped to the threshold, and `argmax` returns the first of them.
    indices = xp.argmax(xp.minimum(abs(components), thresholds), axis=-1, keepdims=True)
    entries = backend.take_row_entries(components, indices)
    return components * (entries / abs(entries))
