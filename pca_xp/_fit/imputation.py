"""The fit of data with missing values: its checks, its starting point and its result."""

import operator
from dataclasses import replace

import numpy as np

from pca_xp._backends.preprocessing import Array, Block
from pca_xp._core.floating_point import HostArray
from pca_xp._core.options import Options
from pca_xp._core.report import SolverAttempt
from pca_xp._data.dense import DenseSource
from pca_xp._data.local import LocalSource
from pca_xp._data.memory import validate_memory
from pca_xp._data.source import Source
from pca_xp._fit.imputation_iteration import impute_iteratively
from pca_xp._fit.parallel_analysis import fit_with_parallel_analysis
from pca_xp._fit.pipeline import fit_source
from pca_xp._model.incomplete import exclude_empty_rows
from pca_xp._model.model import Model

# The warm-started basis has this many vectors beyond k, so that it follows the data closely.
_EXTRA_VECTOR_COUNT = 10
_MAX_LISTED_COLUMNS = 8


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
        thresholds = selection.annotations.parallel_variances
    options = options._replace(n_components=count)
    basis_size = min(count + _EXTRA_VECTOR_COUNT, max_count + 1)
    start = fit_source(filled, options._replace(n_components=basis_size))
    del filled

    values, iteration_count = impute_iteratively(source, start, count, options)
    model = fit_source(_replace_values(source, values), options)
    attempt = SolverAttempt(
        *("imputation", "data", "converged", iteration_count, iteration_count + 1),
        *(f"float{backend.get_bits(backend.accumulation_dtype)}", "portable"),
    )
    return replace(
        model,
        report=replace(model.report, attempts=(attempt, *model.report.attempts)),
        annotations=model.annotations._replace(parallel_variances=thresholds),
    )


def _validate_source(source: Source, options: Options) -> LocalSource:
    """Return `source` if its missing values can be imputed with these `options`."""

    def create_error(combination: str, remedy: str) -> ValueError:
        return ValueError(
            f"X contains NaN, but missing='impute' does not support {combination}. {remedy}."
        )

    if not isinstance(source, LocalSource):
        raise create_error("Dask, Zarr and sharded arrays", "Load X into one array")
    if source.traits.is_sparse:
        raise create_error("sparse matrices", "Pass a dense array")
    if len(source.shape) > 2:
        raise create_error("batched=True", "Fit each matrix separately")
    if isinstance(source, DenseSource) and source.backend.is_transformed(source.array):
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
        terms = xp.where(is_observed, values, 0.0) * (weights / source.weight_sum)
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
