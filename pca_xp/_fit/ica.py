"""The symmetric FastICA iteration, which rotates the whitened scores of a PCA.

See Hyvärinen 1999, "Fast and robust fixed-point algorithms for independent component analysis".
The device computes the means over the rows, and the host updates the k × k rotation in float64.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array, Block
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.options import Options, Whitening
from pca_xp._core.report import SolverAttempt
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.dense import DenseSource
from pca_xp._data.dispatch import is_dask_array
from pca_xp._data.source import Partition, Source, add_in_place
from pca_xp._data.validation import validate_weights
from pca_xp._fit.pipeline import fit_source
from pca_xp._model.model import Model, compute_significance_mask, normalize_signs
from pca_xp._model.transforms import apply_transform

_UNDAMPED_ITERATIONS = 15  # where the fixed-point iteration converges, it rarely needs more
_STEP_SIZE_RANGE = 0.05, 8.0
_MAX_DAMPED_ANGLE = 0.5
_MIN_SAMPLE_ROWS = 16_384
_SAMPLE_ROWS_PER_SOURCE = 512
_MAX_SAMPLE_ITERATIONS = 40
_CPU_BLOCK_BYTES = 1 << 20  # the temporary arrays of a block then stay in the cache


def _evaluate_logcosh(xp: Any, y: Array) -> tuple[Array, Array]:
    values = xp.tanh(y)
    return values, values * values


def _evaluate_exp(xp: Any, y: Array) -> tuple[Array, Array]:
    squares = y * y
    gaussian = xp.exp(squares * -0.5)
    return y * gaussian, (squares - 1) * gaussian


def _evaluate_cube(xp: Any, y: Array) -> tuple[Array, Array]:
    squares = y * y
    return y * squares, squares


class Contrast(NamedTuple):
    """The derivative g of a contrast function. `evaluate` returns g(y) and a term t(y)."""

    evaluate: Callable[[Any, Array], tuple[Array, Array]]
    # g′ = offset + slope·t, which is applied to the mean of t to save two operations on each block.
    offset: float
    slope: float


CONTRASTS = {
    "logcosh": Contrast(_evaluate_logcosh, offset=1, slope=-1),
    "exp": Contrast(_evaluate_exp, offset=0, slope=-1),
    "cube": Contrast(_evaluate_cube, offset=0, slope=3),
}


class IcaOptions(NamedTuple):
    contrast: Contrast
    tol: float
    max_iterations: int


def fit_ica(source: Source, options: Options, ica: IcaOptions, sample_weight: Any) -> Model:
    """Fit `source`, which has `sample_weight` attached, within `enforce_full_precision`."""
    source = source.detach_gradients()
    model = truncate_to_rank(fit_source(source, options), options)
    scores = compute_whitened_scores(model, source)
    if sample_weight is not None:
        backend = scores.backend
        weights = validate_weights(sample_weight, backend, scores.shape[:1])
        scores = scores.attach_weights(weights)
        if scores.positive_weight_row_count < scores.shape[0]:  # such a row may overflow g
            scores = _select_rows(scores, backend.xp.nonzero(weights)[0])
    return unmix_scores(model, [scores], options, ica)


def truncate_to_rank(model: Model, options: Options) -> Model:
    """Drop the components that are rounding errors, or raise if `n_components` requires them."""
    is_significant = compute_significance_mask(model.host_vectors, model.floor)
    rank = int(np.cumprod(is_significant).sum())
    if rank == model.component_count:
        return model
    if rank and options.n_components is None:
        return model.truncate_components(rank)
    remedy = f"Pass n_components <= {rank}, or None" if rank else "Fit data that vary"
    raise ValueError(
        f"The centered data have the rank {rank}, so they cannot be separated into "
        f"{model.component_count} sources. {remedy}."
    )


def compute_whitened_scores(model: Model, source: Source) -> DenseSource:
    scores = apply_transform(model, source, Whitening(kind=True))
    return DenseSource(scores.compute() if is_dask_array(scores) else scores, source.backend)


def unmix_scores(
    model: Model, parts: Sequence[DenseSource], options: Options, ica: IcaOptions
) -> Model:
    """Return `model` with the rotation that makes `parts`, its whitened scores, independent."""
    backend = parts[0].backend
    size = model.component_count
    generator = np.random.default_rng(options.seed)
    rotation, attempts = _orthogonalize(generator.standard_normal((size, size))), []
    stages = [("fastica", parts, ica.max_iterations)]
    # Most iterations only approach the solution, for which a sample of the rows suffices.
    sample_size = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_SOURCE * size)
    if (fraction := sample_size / sum(part.shape[0] for part in parts)) < 1 / 3:
        sample = _create_sample(parts, fraction, options, generator)
        stages.insert(0, ("fastica_sample", [sample], _MAX_SAMPLE_ITERATIONS))
    for name, rows, max_iterations in stages:
        with backend.executor.limit_blas_threads(
            len(rows[0].split_blocks(_select_partition(rows[0])))
        ):
            rotation, count, change = _iterate(rows, rotation, ica, max_iterations)
        attempt = SolverAttempt(
            solver=name,
            operand="data",
            outcome="converged" if change is None else "budget_exceeded",
            iteration_count=count,
            pass_count=count if rows is parts else 0,
            dtype=backend.get_dtype_name(backend.linalg.get_product_dtype(rows[0].dtype)),
            kernels="portable",
        )
        attempts.append(attempt)
    if change is not None:
        raise np.linalg.LinAlgError(
            f"FastICA did not converge in max_iter={count} iterations: the last change was "
            f"{change:.1e}, with tol={ica.tol:g}. Increase max_iter or tol. If several sources "
            "are almost Gaussian, they cannot be separated: decrease n_components."
        )
    rotation = _order_sources(model, rotation)
    report = replace(model.report, attempts=(*model.report.attempts, *attempts))
    return replace(model, report=report).attach_mixing(unmixing=rotation.T, mixing=rotation)


def _iterate(
    parts: Sequence[DenseSource], rotation: HostArray, ica: IcaOptions, max_iterations: int
) -> tuple[HostArray, int, float | None]:
    """Return the rotation, the iteration count, and the last change unless it has converged."""
    step = previous_gradient = identity = np.eye(len(rotation))
    is_large = sum(part.shape[0] for part in parts) > _MIN_SAMPLE_ROWS
    for count in range(1, max_iterations + 1):
        is_preliminary = count == 1 and is_large  # such an iteration is almost never the last
        update, true_curvatures = _compute_update(
            parts, rotation, ica.contrast, is_preliminary=is_preliminary
        )
        # To first order, the update is a Newton step with the curvatures of independent sources.
        gradient, curvatures = update - update.T, update.diagonal() + update.diagonal()[:, None]
        angles = gradient / np.maximum(curvatures, 1e-12)
        change = float((angles**2).sum(axis=1).max()) / 2  # 1 − cos of a row's angle
        if count > _UNDAMPED_ITERATIONS:
            # The iteration oscillates, as it does for almost Gaussian sources. This step size is
            # from Barzilai and Borwein 1988, "Two-point step size gradient methods".
            decrease = np.sum(step * (previous_gradient - gradient))
            step_size = np.sum(step**2 * curvatures) / decrease if decrease > 0 else 2.0
            angles *= np.clip(step_size, *_STEP_SIZE_RANGE)
            update = identity + angles / max(np.linalg.norm(angles, 2) / _MAX_DAMPED_ANGLE, 1)
        turn = _orthogonalize(update)
        rotation, step, previous_gradient = turn @ rotation, (turn - turn.T) / 2, gradient
        # The change is also small at a saddle point, where two sources are mixed equally.
        is_near_solution = change < ica.tol and true_curvatures is not None
        if is_near_solution and not np.triu(true_curvatures < -curvatures / 2, 1).any():
            return rotation, count, None
    return rotation, count, change


def _compute_update(
    parts: Sequence[DenseSource], rotation: HostArray, contrast: Contrast, *, is_preliminary: bool
) -> tuple[HostArray, HostArray | None]:
    """Return E[g(y) yᵀ] − diag E[g′(y)] for the sources y, with a nonnegative diagonal.

    The second result is the contrast's curvature along the turn of each pair. A preliminary pass
    omits it, and multiplies in float32.
    """
    backend, weight_sum = parts[0].backend, sum(part.weight_sum for part in parts)
    dtype = backend.linalg.get_product_dtype(backend.float32 if is_preliminary else parts[0].dtype)
    unmixing = rotation * (weight_sum / (weight_sum - 1)) ** 0.5  # so that E[y²] is 1
    matrix = backend.from_host(np.ascontiguousarray(unmixing.T), dtype)

    def sum_block(block: Block) -> Array:
        sources = backend.linalg.matmul(backend.cast(block.values, dtype), matrix)
        values, terms = contrast.evaluate(backend.xp, sources)
        if block.sqrt_weights is not None:
            weights = backend.cast(block.sqrt_weights**2, dtype)
            values, terms = values * weights, terms * weights
        sums = [
            backend.linalg.compute_column_sums(terms)[None, :],
            backend.linalg.multiply_columns(sources, values),
        ]
        if not is_preliminary:
            sources *= sources
            sums.append(backend.linalg.multiply_columns(sources, terms))
        return backend.xp.concat([backend.cast(s, backend.accumulation_dtype) for s in sums])

    sums = (part.reduce_blocks(sum_block, add_in_place, _select_partition(part)) for part in parts)
    total = backend.to_host(functools.reduce(add_in_place, sums))  # the only synchronization
    terms, products, weighted_terms = np.split(
        total.astype(np.float64) / weight_sum, [1, 1 + len(rotation)]
    )
    update = products - np.diag(contrast.offset + contrast.slope * terms[0])
    signs = np.where(update.diagonal() < 0, -1, 1)
    if is_preliminary:
        return (update * signs).T, None
    curvatures = (products.diagonal() - contrast.offset - contrast.slope * weighted_terms) * signs
    return (update * signs).T, curvatures + curvatures.T


def _select_partition(scores: DenseSource) -> Partition:
    block_bytes = _CPU_BLOCK_BYTES if scores.backend is NUMPY_BACKEND else None
    return Partition.for_gram_matrix(*scores.shape[::-1], block_bytes=block_bytes)


def _orthogonalize(matrix: HostArray) -> HostArray:
    """Return the nearest orthogonal matrix, (MMᵀ)^(−1/2) M."""
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def _create_sample(
    parts: Sequence[DenseSource], fraction: float, options: Options, generator: Any
) -> DenseSource:
    """Return random rows in float32. Evenly spaced ones could match the period of a signal."""
    backend, samples = parts[0].backend, []
    for part in parts:
        indices = generator.choice(part.shape[0], int(fraction * part.shape[0]) + 1, replace=False)
        samples.append(
            _select_rows(part, backend.xp.asarray(np.sort(indices), device=backend.device))
        )
    rows = backend.cast(backend.xp.concat([sample.array for sample in samples]), backend.float32)
    sample, weights = DenseSource(rows, backend), samples[0].weights  # only one part has weights
    if weights is not None:  # their sum must exceed 1
        sample = sample.attach_weights(weights / backend.xp.mean(weights))
    # The iteration converges quickly only on rows that are exactly white.
    return sample.replace_array(
        apply_transform(fit_source(sample, options), sample, Whitening("zca"))
    )


def _select_rows(scores: DenseSource, indices: Array) -> DenseSource:
    backend = scores.backend
    selected = DenseSource(backend.take_rows(scores.array, indices), backend)
    if scores.weights is None:
        return selected
    return selected.attach_weights(backend.xp.take(scores.weights, indices))


def _order_sources(model: Model, rotation: HostArray) -> HostArray:
    """Sort by the variance that a source adds to the data, and set the sign of each component."""
    singular_values = model.host_vectors.singular_values
    variances = rotation**2 @ (singular_values / singular_values[0]) ** 2
    rotation = rotation[np.argsort(-variances, kind="stable")]
    axes = model.backend.to_host(model.components)
    components = (rotation * (singular_values[-1] / singular_values)) @ axes
    tolerance = get_tolerance(model.backend.get_bits(model.dtype))
    signs = np.sign(normalize_signs(NUMPY_BACKEND, components, tolerance)) * np.sign(components)
    return rotation * np.sign(signs.sum(axis=1, keepdims=True))
