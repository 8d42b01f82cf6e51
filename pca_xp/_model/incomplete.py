"""Rows with missing entries, completed from a fitted model.

Regularized iterative PCA (Josse and Husson 2012, "Handling missing values in exploratory
multivariate data analysis methods") replaces the missing entries by a reconstruction in which each
singular value s is shrunk to (s² − τ) / s. For fixed components, the limit of that step is a ridge
regression of each row's observed entries on the loadings sqrt(s² − τ)·v, with the penalty τ. It is
also the conditional mean under probabilistic PCA.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from pca_xp._backends.arrays import Array, Block, DType, Preprocessing, preprocess, split_range
from pca_xp._backends.base import Backend
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.dispatch import create_source
from pca_xp._data.source import LocalSource, Source
from pca_xp._data.validation import validate_weights
from pca_xp._model.model import Model

_MIN_RELATIVE_PENALTY = 1e-9  # of the smallest variance that the fit gives a column
MIN_CHUNK_LENGTH = 128  # amortizes the products of the pairs of loadings
# A direct solve costs k² for each entry of the data, and a step of conjugate gradients costs k.
_MIN_ITERATIVE_COMPONENT_COUNT = 20


class RidgeModel(NamedTuple):
    """The systems (L diag(observed) Lᵀ + τI) a = L z, one for each row z."""

    loadings: Array  # L: (k, d)
    penalty: Array  # τ: (1, 1)
    tolerance: float = 0.0  # of the relative residual of each system; 0 for a direct solve

    @property
    def is_iterative(self) -> bool:
        return self.tolerance > 0 and self.loadings.shape[0] >= _MIN_ITERATIVE_COMPONENT_COUNT


class RowSolutions(NamedTuple):
    coefficients: Array  # a: (n, k). Those of a complete row are arbitrary.
    loadings: Array  # to which they refer


def create_ridge_model(
    xp: Any,
    components: Array,
    singular_values: Array,
    discarded_norm: Array,
    fit: Model,
    *,
    follows_missmda: bool,
) -> RidgeModel:
    """Return the regression in units of the first singular value. Each vector is a row.

    `fit` gives only the weight sum and the precision. For wide data, missMDA's penalty is d/(n − 1)
    times the variance of the noise, which stabilizes a fit but would shrink the scores of a row.
    """
    (k, d), n = components.shape, float(fit.weight_sum)
    floor = fit.floor if fit.significance_mask is None else get_tolerance(64).floor
    unit = xp.where(singular_values[:, :1] > 0, singular_values[:, :1], 1.0)
    squares, discarded = (singular_values / unit) ** 2, (discarded_norm / unit) ** 2
    # Without degrees of freedom for the noise, the last component that is resolved estimates it.
    penalty = xp.min(xp.where(squares > floor**2, squares, 1.0), axis=-1, keepdims=True)
    if k < min(d, n - 1):
        # missMDA's estimate. It is capped by the next eigenvalue, which these two terms bound.
        factor = n / ((n - 1 - k) * (d - k)) * (max(d / (n - 1), 1) if follows_missmda else 1)
        penalty = xp.minimum(penalty, min(factor, 1.0) * discarded)
    # On data of a rank below k, τ tends to 0, and the further components would fit rounding errors.
    column_squares = squares @ components**2
    smallest = xp.min(xp.where(column_squares > floor**2, column_squares, 1.0))
    penalty = xp.maximum(penalty, _MIN_RELATIVE_PENALTY * smallest)
    is_kept = squares > penalty
    lengths = xp.where(is_kept, xp.sqrt(xp.where(is_kept, squares - penalty, 1.0)), 0.0)
    return RidgeModel(components * lengths.mT, penalty)


def complete_centered_rows(
    backend: Backend,
    values: Array,
    preprocessing: Preprocessing,
    ridge: RidgeModel,
    previous: RowSolutions | None = None,
) -> tuple[Array, RowSolutions]:
    """Return the preprocessed rows, with an estimate for each entry that is not finite."""
    xp, dtype = backend.xp, ridge.loadings.dtype
    is_observed = xp.isfinite(values)
    # Replaced before any arithmetic, because NaN would reach the gradients.
    values = values if _is_wider(backend, values, dtype) else backend.cast(values, dtype)
    values = xp.where(is_observed, values, preprocessing.mean_high)
    observed = backend.cast(is_observed, dtype)
    centered = preprocess(backend, Block(values), preprocessing)
    centered *= observed
    solutions = regress_rows(backend, ridge, centered, observed, previous)
    estimates = backend.linalg.matmul(*solutions)
    estimates *= backend.cast(~is_observed, dtype)  # faster than `where` on a random mask
    estimates += centered
    return estimates, solutions


def _fill_rows(
    backend: Backend, preprocessing: Preprocessing, ridge: RidgeModel, values: Array
) -> Array:
    """Return `values` with each NaN replaced. Infinity remains, for the caller to report."""
    is_missing = backend.xp.isnan(values)
    if not backend.is_transformed(values) and not backend.xp.any(is_missing):
        return values
    rows, _ = complete_centered_rows(backend, values, preprocessing, ridge)
    if preprocessing.scale is not None:
        rows = rows * preprocessing.scale
    rows = rows + preprocessing.mean_low
    rows = backend.cast(rows, values.dtype) if _is_wider(backend, values, rows.dtype) else rows
    rows = rows + preprocessing.mean_high
    return backend.xp.where(is_missing, backend.cast(rows, values.dtype), values)


def _is_wider(backend: Backend, values: Array, dtype: DType) -> bool:
    """Return whether `values` are long doubles, as 64-bit integers with nulls become."""
    return backend.get_bits(values.dtype) > backend.get_bits(dtype)


def exclude_empty_rows(source: Source, sample_weight: Any) -> Any:
    """Return the weights with 0 for each row without an observed value, which is no sample."""
    backend, xp = source.backend, source.backend.xp

    def find_in_chunk(chunk: LocalSource) -> list[Array]:
        return chunk.reduce_blocks(lambda b: [xp.all(xp.isnan(b.values), axis=-1)], operator.iadd)

    is_empty = xp.concat(source.reduce_chunks(find_in_chunk, operator.iadd))
    if not xp.any(is_empty):
        return sample_weight
    if sample_weight is None:
        return backend.cast(~is_empty, backend.accumulation_dtype)
    return xp.where(is_empty, 0.0, validate_weights(sample_weight, backend, is_empty.shape))


def _may_contain_nan(source: Source) -> bool:
    """Return False if `source` has no NaN, or is sparse. Lazy and traced data are not read."""
    backend = source.backend
    if backend.describe_dtype(source.stored_dtype)[0] != "float" or source.is_sparse:
        return False
    if not isinstance(source, LocalSource):
        return True
    if not math.prod(source.shape):
        return False

    def has_nan(values: Array) -> bool:
        # The minimum propagates NaN, and needs no temporary array.
        return backend.is_transformed(values) or bool(backend.xp.isnan(backend.xp.min(values)))

    if source.array is not None:
        return has_nan(source.array)
    return source.reduce_blocks(lambda block: has_nan(block.values), operator.or_)


def fill_missing(model: Model, source: Source) -> Source:
    """Return `source` with each NaN replaced by the model's estimate."""
    if not _may_contain_nan(source):
        return source
    if model.batch_shape:
        if source.is_transformed:
            return source
        raise ValueError(
            "X contains NaN, but a fit with batched=True cannot impute. Fit each matrix separately."
        )
    backend = source.backend
    model = model.convert_arrays(backend, backend.accumulation_dtype)
    ridge = create_ridge_model(
        backend.xp,
        model.components,
        model.singular_values,
        model.discarded_norm,
        model,
        follows_missmda=False,
    )
    return create_source(fill_source(source, model.preprocessing, ridge))


def fill_source(source: Source, preprocessing: Preprocessing, ridge: RidgeModel) -> Array:
    """Return the rows of `source` in their stored dtype, with each NaN replaced."""
    feature_count = source.known_shape[-1]

    def fill_chunk(chunk: LocalSource) -> Array:
        fill = functools.partial(_fill_rows, chunk.backend, preprocessing, ridge)
        return chunk.map_blocks(fill, feature_count, MIN_CHUNK_LENGTH)

    return source.map_chunks(fill_chunk, feature_count, source.stored_dtype)


def regress_rows(
    backend: Backend,
    ridge: RidgeModel,
    centered: Array,
    observed: Array,
    previous: RowSolutions | None = None,
) -> RowSolutions:
    """Solve the systems. An iterative solve starts from the `previous` solutions of these rows.

    `observed` is 1 or 0 for each entry, and `centered` is 0 wherever `observed` is.
    """
    xp, loadings = backend.xp, ridge.loadings
    targets = backend.linalg.matmul(centered, loadings.mT)
    if backend.is_transformed(targets):  # the control flow must not depend on the values
        return RowSolutions(_solve_directly(backend, ridge, targets, observed), loadings)
    solve, arrays = functools.partial(_solve_directly, backend, ridge), [targets, observed]
    if ridge.is_iterative:
        solve, guesses = functools.partial(_solve_iteratively, backend, ridge), targets * 0
        if previous is not None:  # project the previous fit on the loadings, which are orthogonal
            squares = backend.linalg.compute_squared_norms(loadings)
            guesses = previous.coefficients @ _divide_safely(
                xp, previous.loadings @ loadings.mT, squares
            )
        arrays.append(guesses)
    is_incomplete = xp.min(observed, axis=-1) == 0
    return RowSolutions(_solve_selected_rows(backend, solve, is_incomplete, *arrays), loadings)


def _solve_selected_rows(
    backend: Backend, solve: Callable[..., Array], is_selected: Array, *arrays: Array
) -> Array:
    """Return `solve(*arrays)`, whose rows are valid only where `is_selected`."""
    xp = backend.xp
    indices = xp.nonzero(is_selected)[0]
    if not indices.shape[0]:
        return arrays[0]
    if 2 * indices.shape[0] > is_selected.shape[0]:
        return solve(*arrays)
    solutions = solve(*(backend.take_rows(array, indices) for array in arrays))
    positions = xp.cumulative_sum(backend.cast(is_selected, indices.dtype)) - 1
    return backend.take_rows(solutions, xp.clip(positions, min=0))


def _solve_directly(backend: Backend, ridge: RidgeModel, targets: Array, observed: Array) -> Array:
    xp, loadings = backend.xp, ridge.loadings
    k, feature_count = loadings.shape
    chunk_length = max(backend.cost_model.block_bytes // (8 * k * k), MIN_CHUNK_LENGTH)
    identity = backend.eye(k, loadings.dtype)
    # Keeps a system nonsingular when τ is below the rounding error of its diagonal.
    diagonal_factors = 1 + backend.get_eps(loadings.dtype) ** 0.75 * identity

    def sum_outer_products(rows: slice, columns: slice) -> Array:
        part = loadings[:, columns]
        return observed[rows, columns] @ xp.reshape(part[:, None, :] * part, (k * k, -1)).mT

    def solve_rows(rows: slice) -> Array:
        parts = (sum_outer_products(rows, c) for c in split_range(feature_count, chunk_length))
        matrices = xp.reshape(functools.reduce(xp.add, parts), (-1, k, k)) * diagonal_factors
        matrices += ridge.penalty * identity
        return xp.linalg.solve(matrices, targets[rows, :, None])[..., 0]

    return xp.concat([solve_rows(rows) for rows in split_range(targets.shape[0], chunk_length)])


def _solve_iteratively(
    backend: Backend, ridge: RidgeModel, targets: Array, observed: Array, solutions: Array
) -> Array:
    """Run Jacobi-preconditioned conjugate gradients. Rows that are slow get a direct solve."""
    xp, loadings = backend.xp, ridge.loadings

    def multiply_rows(left: Array, right: Array) -> Array:
        return xp.sum(left * right, axis=-1, keepdims=True)

    def apply_matrices(vectors: Array) -> Array:
        fitted = vectors @ loadings
        fitted *= observed
        return fitted @ loadings.mT + ridge.penalty * vectors

    diagonals = observed @ (loadings * loadings).mT + ridge.penalty
    max_squares = ridge.tolerance**2 * multiply_rows(targets, targets / diagonals)
    residuals = targets - apply_matrices(solutions)
    directions = residuals / diagonals
    squares = multiply_rows(residuals, directions)
    for _ in range(loadings.shape[0] // 2):
        products = apply_matrices(directions)
        steps = _divide_safely(xp, squares, multiply_rows(directions, products))
        solutions, residuals = solutions + steps * directions, residuals - steps * products
        preconditioned = residuals / diagonals
        previous_squares, squares = squares, multiply_rows(residuals, preconditioned)
        is_unconverged = squares > max_squares
        if not xp.any(is_unconverged):
            return solutions
        directions = preconditioned + _divide_safely(xp, squares, previous_squares) * directions
    solve = functools.partial(_solve_directly, backend, ridge)
    direct = _solve_selected_rows(backend, solve, is_unconverged[:, 0], targets, observed)
    return xp.where(is_unconverged, direct, solutions)


def _divide_safely(xp: Any, dividend: Array, divisor: Array) -> Array:
    return dividend / xp.where(divisor > 0, divisor, 1.0)


def copy_rows(_: Model, source: Source) -> Array:
    if source.is_sparse:
        raise ValueError("impute_missing does not support sparse matrices. Pass a dense array.")

    def copy_chunk(chunk: LocalSource) -> Array:
        values = chunk.read_block(*(slice(0, size) for size in chunk.shape[-2:]))
        chunk.validate_result(values)  # infinity is not a missing value
        return chunk.backend.copy(values)

    return source.map_chunks(copy_chunk, source.known_shape[-1], source.stored_dtype)
