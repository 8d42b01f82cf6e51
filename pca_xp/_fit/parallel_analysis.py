"""Parallel analysis: keep the components that are larger than those of uncorrelated columns.

See Horn 1965, "A rationale and test for the number of factors in factor analysis", and for the
95th percentile instead of the mean, Glorfeld 1995, "An improvement on Horn's parallel analysis
methodology for selecting the correct number of factors to retain".
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.options import Options
from pca_xp._data.source import Source
from pca_xp._data.validation import validate_memory
from pca_xp._fit.pipeline import fit_source
from pca_xp._model.interpretation import get_scaled_column_norms
from pca_xp._model.model import Model
from pca_xp._model.ranges import compute_deviations

_QUANTILE = 0.95
# The eigenvalues of a large matrix vary little, so it needs fewer samples.
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 20, 200
_TARGET_FLOP_COUNT = 2e10
_FLOPS_PER_RANDOM_NUMBER = 1000


def fit_with_parallel_analysis(
    source: Source, options: Options, observed: Array | None = None
) -> Model:
    """Fit `source`. If it was filled with column means, `observed` is False at those entries."""
    if not options.center:
        raise ValueError(
            "n_components='parallel' compares centered data with uncorrelated columns, so it "
            "requires center=True. Pass an integer or a variance ratio instead."
        )
    _validate_size(source.backend, source.traits.row_count, source.traits.feature_count)
    model = fit_source(source, options._replace(n_components=None))
    thresholds = simulate_thresholds(model, options.seed, observed)
    is_larger = compute_deviations(model) > thresholds
    count = max(int(np.cumprod(is_larger).sum()), 1)
    column_statistics = model.column_statistics._replace(parallel_variances=thresholds**2)
    return replace(model.truncate_components(count), column_statistics=column_statistics)


def simulate_thresholds(model: Model, seed: int, observed: Array | None = None) -> HostArray:
    """Return, for each component, the standard deviation that chance exceeds in 5% of samples.

    The samples are Gaussian, and have the row count and the column variances of the fit.
    """
    backend, feature_count = model.backend, model.feature_count
    xp, dtype = backend.xp, backend.accumulation_dtype
    norms = get_scaled_column_norms(model)
    unit, degrees_of_freedom = norms.max() or 1.0, float(model.weight_sum) - 1
    relative_norms = backend.from_host(norms[None, :] / unit, dtype)
    # Drawn on the host, so that every backend selects the same count.
    rng = np.random.default_rng(seed)
    if observed is None:
        row_count = min(max(int(degrees_of_freedom), 1), feature_count)
        draw_sample = _create_wishart_sampler(backend, row_count, feature_count, degrees_of_freedom)
    else:
        row_count, draw_sample = observed.shape[0], _create_masked_sampler(backend, observed)
    _validate_size(backend, row_count, feature_count)
    size = min(row_count, feature_count)
    flop_count = row_count * feature_count * (size + _FLOPS_PER_RANDOM_NUMBER) + 10 * size**3
    sample_count = np.clip(_TARGET_FLOP_COUNT // flop_count, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT)
    spectra = []
    for _ in range(int(sample_count)):
        sample = draw_sample(rng)
        lengths = backend.linalg.compute_row_norms(sample.mT)
        sample = sample * (relative_norms / xp.where(lengths > 0, lengths, 1.0))
        gram_matrix = backend.linalg.compute_gram_matrix(
            sample if size == feature_count else sample.mT
        )
        spectra.append(backend.linalg.call_linalg("eigvalsh", gram_matrix))
    eigenvalues = np.sort(backend.linalg.read_finite(xp.stack(spectra)))[:, ::-1]
    quantiles = np.quantile(eigenvalues, _QUANTILE, axis=0).clip(min=0)
    quantiles = np.pad(quantiles, (0, model.component_count))[: model.component_count]
    return unit * np.sqrt(quantiles / degrees_of_freedom)


def _create_wishart_sampler(
    backend: Backend, row_count: int, feature_count: int, degrees_of_freedom: float
) -> Callable[[np.random.Generator], Array]:
    """Sample R of the QR decomposition of Gaussian data (Bartlett 1933), whose size is not n."""

    def draw_sample(rng: np.random.Generator) -> Array:
        factor = np.triu(rng.standard_normal((row_count, feature_count), np.float32))
        np.fill_diagonal(factor, np.sqrt(rng.chisquare(degrees_of_freedom - np.arange(row_count))))
        return backend.from_host(factor, backend.accumulation_dtype)

    return draw_sample


def _create_masked_sampler(
    backend: Backend, observed: Array
) -> Callable[[np.random.Generator], Array]:
    """Sample centered Gaussian data that have the column mean wherever `observed` is False."""
    xp, dtype = backend.xp, backend.accumulation_dtype
    counts = xp.sum(backend.cast(observed, dtype), axis=0)

    def draw_sample(rng: np.random.Generator) -> Array:
        noise = backend.from_host(rng.standard_normal(tuple(observed.shape), np.float32), dtype)
        means = xp.sum(xp.where(observed, noise, 0.0), axis=0) / counts
        return xp.where(observed, noise - means, 0.0)

    return draw_sample


def _validate_size(backend: Backend, row_count: int, feature_count: int) -> None:
    validate_memory(
        backend,
        4 * 8 * min(row_count, feature_count) * feature_count,
        f"A parallel analysis of {feature_count:,} features",
        "Pass an integer or a variance ratio as n_components.",
    )
