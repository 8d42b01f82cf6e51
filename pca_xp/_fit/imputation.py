"""Fits of incomplete data by regularized iterative PCA, which `_model/incomplete.py` defines.

An iteration is one pass. It completes each row from the current estimate, and multiplies the
completed data with the previous singular vectors, so each solve is warm-started. The iterates are
the parameters of the model, not the n × d completed data. SQUAREM extrapolates them (Varadhan and
Roland 2008, "Simple and globally convergent methods for accelerating the convergence of any EM
algorithm"); unlike Anderson acceleration, it is not attracted to saddle points.
"""

import math
import operator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array, Block, Preprocessing
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.options import Options
from pca_xp._core.report import SolverAttempt
from pca_xp._data.centered import upload_preprocessing
from pca_xp._data.dense import DenseSource
from pca_xp._data.source import LocalSource, Partition, Source, add_in_place
from pca_xp._data.validation import validate_memory
from pca_xp._fit.parallel_analysis import fit_with_parallel_analysis
from pca_xp._fit.pipeline import fit_source
from pca_xp._model.incomplete import (
    RidgeModel,
    RowSolutions,
    complete_centered_rows,
    create_ridge_model,
    exclude_empty_rows,
    fill_source,
)
from pca_xp._model.model import Model

# The warm-started basis has this many vectors beyond k, so that it follows the data closely.
_EXTRA_VECTOR_COUNT = 10
_MAX_LISTED_COLUMNS = 8
MAX_ITERATIONS = 2000
# By the data's bits: the change of the parameters in one iteration, relative to their size.
_TOLERANCES = {32: 1e-6, 64: 1e-8}
_ROW_TOLERANCE_FACTOR = 1e-4  # of an iterative row solve, relative to the last change
# Rounding can keep the change above the tolerance. Below this limit, by the bits of the arithmetic,
# a change that has not decreased for `_STAGNATION_CYCLE_COUNT` cycles counts as converged.
_STAGNATION_TOLERANCES = {32: 1e-3, 64: 1e-6}
_STAGNATION_CYCLE_COUNT = 20
_STEP_GROWTH_FACTOR = 4


def fit_incomplete_data(source: Source, options: Options) -> Model:
    """Return the ordinary fit of `source` completed by regularized iterative PCA."""
    source = _validate_source(source, options)
    if (weights := exclude_empty_rows(source, source.weights)) is not source.weights:
        source = source.attach_weights(weights)
    backend, feature_count = source.backend, source.shape[-1]
    row_count = source.positive_weight_row_count
    max_count = min(row_count - 2, feature_count - 1)
    _validate_component_count(options.n_components, max_count, row_count, feature_count)

    means = backend.from_host(_compute_observed_means(source), backend.accumulation_dtype)
    filled = _replace_values(source, _fill_with_means(source, means))
    filled.validate_finite()
    count, thresholds = options.n_components, None
    if not isinstance(count, int):
        observed = source.map_blocks(backend.xp.isfinite, feature_count, 1)
        observed = observed[backend.xp.any(observed, axis=-1)]
        selection = fit_with_parallel_analysis(filled, options, observed)
        count = min(selection.component_count, max_count)
        thresholds = selection.column_statistics.parallel_variances
    options = options._replace(n_components=count)
    basis_size = min(count + _EXTRA_VECTOR_COUNT, max_count + 1)
    start = fit_source(filled, options._replace(n_components=basis_size))
    del filled

    values, iteration_count = impute_iteratively(source, start, count, options)
    model = fit_source(_replace_values(source, values), options)
    attempt = SolverAttempt(
        solver="imputation",
        operand="data",
        outcome="converged",
        iteration_count=iteration_count,
        pass_count=iteration_count + 1,
        dtype=f"float{backend.get_bits(backend.accumulation_dtype)}",
        kernels="portable",
    )
    return replace(
        model,
        report=replace(model.report, attempts=(attempt, *model.report.attempts)),
        column_statistics=model.column_statistics._replace(parallel_variances=thresholds),
    )


def _validate_source(source: Source, options: Options) -> LocalSource:
    """Return `source` if its missing values can be imputed with these `options`."""

    def create_error(combination: str, remedy: str) -> ValueError:
        return ValueError(
            f"X contains NaN, but missing='impute' does not support {combination}. {remedy}."
        )

    if not isinstance(source, LocalSource):
        raise create_error("Dask, Zarr and sharded arrays", "Load X into one array")
    if source.is_sparse:
        raise create_error("sparse matrices", "Pass a dense array")
    if len(source.shape) > 2:
        raise create_error("batched=True", "Fit each matrix separately")
    if source.is_transformed:
        raise create_error("gradients of the fit", "Pass X.detach()")
    if options.standardize and not options.center:
        raise create_error("standardize=True with center=False", "Pass center=True")
    if options.n_components == "parallel" and source.weights is not None:
        raise create_error(
            "n_components='parallel' with sample_weight", "Pass an integer as n_components"
        )
    bits = source.backend.get_bits(source.stored_dtype)
    validate_memory(
        source.backend,
        source.traits.element_count * bits / 8,
        "The completed copy of X",
        "Fit a sample of the rows.",
    )
    return source.detach_gradients()


def _validate_component_count(
    n_components: object, max_count: int, row_count: int, feature_count: int
) -> None:
    if max_count < 1:
        raise ValueError(
            "missing='impute' requires at least 3 rows and 2 columns, but X has "
            f"{row_count} sample(s) and {feature_count} feature(s). Drop the incomplete rows."
        )
    is_valid_count = isinstance(n_components, int) and n_components <= max_count
    if not (is_valid_count or n_components == "parallel"):
        raise ValueError(
            "X has missing values, whose estimates require a fixed rank and discarded variance. "
            f"n_components must be 'parallel' or an integer <= {max_count}, which is "
            f"min(n_samples - 2, n_features - 1); got {n_components!r}."
        )


def _compute_observed_means(source: LocalSource) -> HostArray:
    """Return the weighted mean of each column's finite entries. Raises ValueError without any."""
    backend, xp = source.backend, source.backend.xp
    dtype = backend.accumulation_dtype

    def summarize_block(block: Block) -> list[HostArray]:
        values, is_observed = backend.cast(block.values, dtype), xp.isfinite(block.values)
        weights = backend.cast(is_observed, dtype)
        if block.sqrt_weights is not None:
            weights = weights * block.sqrt_weights**2
            is_observed = weights > 0
        # Divided first, so that the sum cannot overflow.
        terms = xp.where(is_observed, values, 0.0) * (weights / float(source.weight_sum))
        minima = xp.min(xp.where(is_observed, values, np.inf), axis=0)
        maxima = xp.max(xp.where(is_observed, values, -np.inf), axis=0)
        vectors = backend.read_arrays(
            xp.sum(weights, axis=0), xp.sum(terms, axis=0), minima, maxima
        )
        return [np.array(vectors, np.float64)]

    blocks = source.reduce_blocks(summarize_block, operator.iadd)
    weight_sums, sums, minima, maxima = np.stack(blocks, axis=1)
    fractions = weight_sums.sum(axis=0) / source.weight_sum
    if len(empty := np.flatnonzero(fractions == 0)):
        listed = ", ".join(map(str, empty[:_MAX_LISTED_COLUMNS]))
        suffix = ", ..." if len(empty) > _MAX_LISTED_COLUMNS else ""
        raise ValueError(
            f"X has no observed value in column {listed}{suffix} (counting from 0), so nothing "
            "can be imputed there. Drop each empty column."
        )
    # The clip keeps a constant column exactly constant.
    return np.clip(sums.sum(axis=0) / fractions, minima.min(axis=0), maxima.max(axis=0))


def _fill_with_means(source: LocalSource, means: Array) -> Array:
    backend, xp = source.backend, source.backend.xp
    return source.map_blocks(
        lambda rows: xp.where(xp.isnan(rows), backend.cast(means, rows.dtype), rows),
        source.shape[-1],
        1,
    )


def _replace_values(source: LocalSource, values: Array) -> LocalSource:
    replaced = DenseSource(values, source.backend)
    return replaced if source.weights is None else replaced.attach_weights(source.weights)


class _Estimate(NamedTuple):
    """The parameters, in the units of the starting fit: see `_Iteration`."""

    mean: HostArray
    log_scale: HostArray
    singular_values: HostArray  # (k,)
    basis: HostArray  # the k components, then further orthonormal rows
    discarded_norm: float


def impute_iteratively(
    source: LocalSource, start: Model, count: int, options: Options
) -> tuple[Array, int]:
    """Return the completed data and the iteration count. Raises LinAlgError without convergence.

    `start` is a fit of the data filled with column means, and has more than `count` components.
    """
    backend, iteration = source.backend, _Iteration(source, start, count, center=options.center)
    max_change = _STAGNATION_TOLERANCES[backend.get_bits(backend.accumulation_dtype)]
    tolerance = max(_TOLERANCES[backend.get_bits(source.dtype)], options.tol)
    estimate, max_step, changes = iteration.initial_estimate, 1.0, []

    def is_converged(change: float) -> bool:
        return max(change, iteration.row_tolerance) <= tolerance

    with source.limit_blas_threads(iteration.partition):
        while iteration.pass_count < MAX_ITERATIONS:
            first = iteration.update_estimate(estimate)
            coordinates = _Coordinates(estimate, iteration.min_singular_value)
            origin = coordinates.encode_estimate(estimate)
            residual = coordinates.encode_estimate(first) - origin
            changes.append(change := float(np.linalg.norm(residual)) / math.sqrt(count))
            is_stagnant = len(changes) - np.argmin(changes) > _STAGNATION_CYCLE_COUNT
            if is_converged(change) or (change <= max_change and is_stagnant):
                return fill_source(source, *iteration.upload_estimate(first)), iteration.pass_count
            iteration.row_tolerance = max(_ROW_TOLERANCE_FACTOR * min(change, 1), tolerance / 100)
            second = iteration.update_estimate(first)
            curvature = coordinates.encode_estimate(second) - origin - 2 * residual
            if is_converged(float(np.linalg.norm(residual + curvature)) / math.sqrt(count)):
                return fill_source(source, *iteration.upload_estimate(second)), iteration.pass_count
            ratio = np.linalg.norm(residual) / (np.linalg.norm(curvature) or np.inf)
            step = min(max(ratio, 1), max_step)
            if step == max_step:
                max_step *= _STEP_GROWTH_FACTOR
            # A displacement of more than the parameters' own size leaves the linear regime.
            while step > 1 and np.linalg.norm(2 * step * residual + step**2 * curvature) > 1:
                step = max(step / 2, 1)
            vector = origin + 2 * step * residual + step**2 * curvature
            estimate = iteration.update_estimate(coordinates.decode_estimate(vector, second))
    raise np.linalg.LinAlgError(
        f"missing='impute' did not converge in {iteration.pass_count} iterations: the last "
        f"relative change was {changes[-1]:.1e}, above the tolerance {tolerance:.1e}. Decrease "
        "n_components, drop the columns with the fewest observed values, or increase tol."
    )


class _Iteration:
    """The map from one `_Estimate` to the next.

    Its data are (x − start mean) / `_units`, and its norms are divided by sqrt(n − 1). The first
    singular value is then near 1, whatever the magnitude of x.
    """

    def __init__(self, source: LocalSource, start: Model, count: int, *, center: bool) -> None:
        self._source, self._start, self._count, self._is_centered = source, start, count, center
        backend, vectors = source.backend, start.host_vectors
        # Each block has several temporary arrays, which must stay in cache together.
        self.partition = Partition(
            min_block_length=256,
            block_bytes=backend.cost_model.block_bytes // 2,
        )
        self.pass_count, self.row_tolerance = 0, _ROW_TOLERANCE_FACTOR
        self._row_solutions: dict[int, RowSolutions] = {}  # by the first row of each block
        largest, size = vectors.singular_values[0] or 1.0, start.feature_count
        self._degrees_of_freedom = float(start.weight_sum) - 1
        self._unit = largest / math.sqrt(self._degrees_of_freedom)
        self._units = self._unit * (np.ones(size) if vectors.scale is None else vectors.scale)
        # Rounding must not make a constant column vary, because standardizing would magnify it.
        assert start.column_statistics.column_norms is not None
        self._is_varying = (start.column_statistics.column_norms > 0) | (not center)
        # A smaller singular value cannot be computed to the tolerance, relative to its own size.
        self.min_singular_value = 1e-5 if backend.supports_float64 else 1e-1
        values = np.append(vectors.singular_values, vectors.discarded_norm) / largest
        basis = backend.to_host(start.components).astype(np.float64)
        self.initial_estimate = _Estimate(
            mean=np.zeros(size),
            log_scale=np.zeros(size),
            singular_values=values[:count],
            basis=basis,
            discarded_norm=np.linalg.norm(values[count:]),
        )

    def upload_estimate(self, estimate: _Estimate) -> tuple[Preprocessing, RidgeModel]:
        backend, vectors = self._source.backend, self._start.host_vectors
        dtype = backend.accumulation_dtype
        mean_low = vectors.mean_low + estimate.mean * self._units * self._is_varying
        scale = np.exp(estimate.log_scale) * self._units
        ridge = create_ridge_model(
            np,
            estimate.basis[: self._count] * self._is_varying,
            estimate.singular_values[None, :],
            np.full((1, 1), estimate.discarded_norm),
            self._start,
            follows_missmda=True,
        )
        loadings, penalty = (
            backend.from_host(array, dtype) for array in (ridge.loadings, ridge.penalty)
        )
        return (
            upload_preprocessing(backend, dtype, vectors.mean_high, mean_low, scale),
            RidgeModel(loadings, penalty, tolerance=self.row_tolerance),
        )

    def update_estimate(self, estimate: _Estimate) -> _Estimate:
        """Complete the data from `estimate`, and return the parameters of the result."""
        self.pass_count += 1
        moments = self._sum_completed_rows(estimate) / self._degrees_of_freedom
        (sums, squares, residual_squares), products = moments[:3], moments[3:]
        shift = sums * self._is_centered * self._degrees_of_freedom / float(self._start.weight_sum)
        products = products - np.outer(estimate.basis @ shift, sums)
        ratios = np.ones_like(shift)  # of each new scale to the current one
        if self._start.scale is not None:
            variances = np.maximum(squares - shift * sums, 0) * self._unit**2
            ratios = np.where(self._is_varying & (variances > 0), np.sqrt(variances), 1.0)
        factor = _compute_nystrom_factor(products, estimate.basis)
        _, values, basis = np.linalg.svd(factor / ratios, full_matrices=False)
        return _Estimate(
            mean=estimate.mean + shift * np.exp(estimate.log_scale),
            log_scale=estimate.log_scale + np.log(ratios),
            singular_values=values[: self._count],
            basis=basis,
            # Not the trace minus the kept variances, which cancels if one column is dominant.
            discarded_norm=math.sqrt(np.sum(residual_squares / ratios**2)),
        )

    def _sum_completed_rows(self, estimate: _Estimate) -> HostArray:
        """Return the column sums of Z, of Z² and of the squared residuals, then `basis @ ZᵀZ`."""
        backend, xp, count = self._source.backend, self._source.backend.xp, self._count
        preprocessing, ridge = self.upload_estimate(estimate)
        basis = backend.from_host(estimate.basis, backend.accumulation_dtype)

        def sum_block(block: Block) -> Array:
            previous = self._row_solutions.get(block.row_offset)
            rows, solutions = complete_centered_rows(
                backend, block.values, preprocessing, ridge, previous
            )
            if ridge.is_iterative:
                self._row_solutions[block.row_offset] = solutions
            weighted = rows
            if block.sqrt_weights is not None:
                rows = rows * block.sqrt_weights
                weighted = rows * block.sqrt_weights
            scores = backend.linalg.matmul(rows, basis.mT)
            residuals = backend.linalg.subtract_product(rows, scores[:, :count], basis[:count, :])
            residuals *= residuals
            sums = [xp.sum(terms, axis=0) for terms in (weighted, rows * rows, residuals)]
            return xp.concat([xp.stack(sums), scores.mT @ rows])

        return backend.linalg.read_finite(
            self._source.reduce_blocks(sum_block, add_in_place, self.partition)
        )


def _compute_nystrom_factor(products: HostArray, basis: HostArray) -> HostArray:
    """Return F with FᵀF = (BC)ᵀ(BCBᵀ)⁺(BC), which equals C on an invariant subspace B."""
    projected = products @ basis.T
    # Equilibrated, so that a small component keeps its relative accuracy.
    diagonal = projected.diagonal()
    norms = np.sqrt(np.where(diagonal > 1e-26 * diagonal.max(), diagonal, np.inf))[:, None]
    # The lower triangle, which `eigh` reads, has the smaller rounding errors.
    eigenvalues, vectors = np.linalg.eigh(projected / norms / norms.T)
    roots = np.sqrt(np.where(eigenvalues > 1e-10, eigenvalues, np.inf))
    return (vectors / roots).T @ (products / norms)


class _Coordinates:
    """Estimates near `origin` as vectors that depend smoothly on the model, and are of order 1."""

    def __init__(self, origin: _Estimate, min_singular_value: float) -> None:
        self._count = len(origin.singular_values)
        self._components = origin.basis[: self._count]
        self._row_units = np.maximum(origin.singular_values, min_singular_value)[:, None]
        self._discarded_unit = max(origin.discarded_norm, self._row_units.min())
        self._sqrt_size = math.sqrt(len(origin.mean))

    def encode_estimate(self, estimate: _Estimate) -> HostArray:
        components = estimate.basis[: self._count]
        # The signs of singular vectors are arbitrary, and so is a rotation of tied ones.
        left, _, right = np.linalg.svd(self._components @ components.T)
        factor = (left @ right * estimate.singular_values) @ components / self._row_units
        discarded = estimate.discarded_norm / self._discarded_unit
        return np.concatenate(
            [estimate.mean, estimate.log_scale / self._sqrt_size, factor.ravel(), [discarded]]
        )

    def decode_estimate(self, vector: HostArray, latest: _Estimate) -> _Estimate:
        """Return the estimate at `vector`, with the further basis vectors of `latest`."""
        rows = vector[:-1].reshape(self._count + 2, -1)
        _, values, components = np.linalg.svd(rows[2:] * self._row_units, full_matrices=False)
        basis = np.linalg.qr(np.concatenate([components, latest.basis[self._count :]]).T)[0].T
        # Too small a penalty would let a weak component absorb errors, and then sustain itself.
        discarded_norm = max(vector[-1] * self._discarded_unit, 0.8 * latest.discarded_norm)
        return _Estimate(
            mean=rows[0],
            log_scale=rows[1] * self._sqrt_size,
            singular_values=values,
            basis=basis,
            discarded_norm=discarded_norm,
        )
