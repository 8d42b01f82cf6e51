"""The last stage of a fit: the component count, the signs and the `Model`."""

import math
from dataclasses import replace

import numpy as np

from pca_xp._core.dtype_limits import LIMITS, HostArray
from pca_xp._core.options import Options
from pca_xp._core.report import FitReport
from pca_xp._core.tolerance import Tolerance
from pca_xp._data.centered import CenteredMatrix
from pca_xp._model.model import (
    ColumnStatistics,
    HostVectors,
    Model,
    compute_significance_mask,
    normalize_signs,
)
from pca_xp._model.ranges import compute_deviations, find_range_error, validate_whitening_range
from pca_xp._solvers.problem import EigenResult


def build_model(
    result: EigenResult,
    matrix: CenteredMatrix,
    options: Options,
    tolerance: Tolerance,
    report: FitReport,
) -> Model:
    standardization, statistics = matrix.standardization, matrix.standardization.statistics
    eigenvalues = result.eigenvalues
    vectors = result.eigenvectors
    significance_mask = result.significance_mask
    discarded = result.discarded_sum_of_squares[..., None]
    if options.n_components == "mle":
        spectrum = np.pad(eigenvalues, (0, statistics.feature_count - len(eigenvalues)))
        is_significant = (
            spectrum > tolerance.floor**2 * spectrum[0]
            if significance_mask is None
            else significance_mask
        )
        rank = int(np.count_nonzero(is_significant))
        count = select_most_likely_count(
            spectrum, rank, float(statistics.weight_sum), tolerance.floor
        )
        significance_mask = None if significance_mask is None else significance_mask[:count]
        discarded = discarded + eigenvalues[count:].sum()
        eigenvalues, vectors = eigenvalues[:count], vectors[:count, :]
    backend, scale_factor = statistics.backend, standardization.scale_factor
    components = backend.transfer_array(
        vectors, matrix.backend, backend.get_float_dtype(statistics.bits)
    )
    singular_values, discarded_norm = np.sqrt(eigenvalues), np.sqrt(discarded)
    if scale_factor is not None:
        singular_values = singular_values * scale_factor
        discarded_norm = discarded_norm * scale_factor
    mean_high, mean_low = standardization.get_rounded_mean(statistics.bits)
    host_vectors = HostVectors(
        mean_high=mean_high,
        mean_low=mean_low,
        scale=standardization.scale,
        singular_values=singular_values,
        discarded_norm=discarded_norm,
        significance_mask=significance_mask,
    )
    is_exact = (statistics.constant_thresholds == 0) | statistics.is_integer
    model = Model.create(
        normalize_signs(backend, components, tolerance),
        host_vectors,
        weight_sum=statistics.weight_sum,
        floor=tolerance.floor,
        solver_name=report.attempts[-1].solver,
        report=report,
        column_statistics=ColumnStatistics(
            column_norms=statistics.column_norms,
            column_means=None if options.center else statistics.mean_high + statistics.mean_low,
            is_exact=np.full(mean_high.shape, is_exact),
        ),
        max_whitening_count=result.max_whitening_count,
    )
    is_scale_safe = standardization.scale is None or LIMITS[32].is_safe(standardization.scale)
    if scale_factor is None and is_scale_safe and significance_mask is None:
        return model  # the norms of the columns are safe (see `DTypeLimits`)
    return _validate_range(model, options)


def _validate_range(model: Model, options: Options) -> Model:
    """Raise RangeError, or return `model` with a limit on the components that can be whitened."""
    bits = model.backend.get_bits(model.dtype)
    if error := find_range_error(model, bits):
        raise error
    is_tiny = compute_deviations(model) < LIMITS[bits].min_divisor
    is_tiny &= compute_significance_mask(model.host_vectors, model.floor)
    if is_tiny.any():
        model = replace(model, max_whitening_count=int(np.nonzero(is_tiny)[-1].min()))
    if options.requires_relative_accuracy and bits == 32:
        validate_whitening_range(model)  # float64 may succeed
    return model


def select_most_likely_count(
    eigenvalues: HostArray, rank: int, sample_count: float, floor: float
) -> int:
    """Return the count with the highest evidence, given all d eigenvalues.

    See Minka 2000, "Automatic choice of dimensionality for PCA".
    """
    size = len(eigenvalues)
    if rank < size or size == 1:
        return max(rank, 1)  # there is no noise beyond the rank, so its evidence is unbounded
    values = eigenvalues / eigenvalues[0]
    logs, log_sample_count = np.log(values), math.log(sample_count)

    def compute_log_gaps(larger: HostArray | float, smaller: HostArray | float) -> HostArray:
        # The Laplace approximation diverges at a tie, so a tie counts as its sampling error.
        gaps, sampling_error = larger - smaller, larger * (2 / sample_count) ** 0.5
        is_distinct = gaps > 100 * floor * larger
        gaps = np.where(is_distinct, gaps, sampling_error)
        return np.log(gaps)

    best_count, best_evidence = 1, -math.inf
    log_prior = kept_gap_sum = all_gap_sum = 0.0  # each gains one term for each component
    for k in range(1, size):
        half_dimension = (size - k + 1) / 2
        log_prior += math.lgamma(half_dimension) - half_dimension * math.log(math.pi) - math.log(2)
        last, earlier = values[k - 1], values[: k - 1]
        all_gap_sum += compute_log_gaps(last, values[k:]).sum()
        kept_gap_sum += (compute_log_gaps(earlier, last) - logs[: k - 1] - logs[k - 1]).sum()
        noise_variance = values[k:].mean()
        log_noise = math.log(noise_variance)
        noise_gap_sum = (compute_log_gaps(values[:k], noise_variance) - logs[:k] - log_noise).sum()
        pair_count = size * k - k * (k + 1) / 2
        log_hessian = all_gap_sum + kept_gap_sum + (size - k) * noise_gap_sum
        log_hessian += pair_count * log_sample_count
        log_likelihood = -sample_count / 2 * (logs[:k].sum() + (size - k) * log_noise)
        log_volume = (pair_count + k) / 2 * math.log(2 * math.pi) - k / 2 * log_sample_count
        evidence = log_prior + log_likelihood + log_volume - log_hessian / 2
        if evidence > best_evidence:
            best_count, best_evidence = k, evidence
    return best_count


def compute_discarded_fraction(variance_ratio: float, bits: int) -> float:
    """Return the fraction of the total variance that the discarded components must stay below."""
    # A cumulative ratio that equals `variance_ratio` up to rounding does not exceed it.
    margin = (12 if bits == 32 else 256) * LIMITS[bits].eps
    return max(1 - variance_ratio - margin, (1 - variance_ratio) / 2)


def select_truncated_count(model: Model, n_components: int | float | str | None) -> int:
    """Return the number of leading components of `model` that a new fit would keep."""
    available_count = model.component_count
    if isinstance(n_components, float) and not model.batch_shape:
        singular_values = model.host_vectors.singular_values
        discarded_norm = model.host_vectors.discarded_norm
        squares = (np.append(singular_values, discarded_norm) / (singular_values[0] or 1)) ** 2
        tails = np.cumsum(squares[::-1])[::-1]
        fraction = compute_discarded_fraction(n_components, model.backend.get_bits(model.dtype))
        count = 1 + int(np.count_nonzero(tails[1:] > fraction * tails[0]))
        if count > available_count:
            raise ValueError(
                f"The {available_count} components explain {1 - tails[-1] / tails[0]:.6g} of the "
                f"variance, which does not exceed {n_components}. Fit more components."
            )
        return count
    if not isinstance(n_components, int) or n_components > available_count:
        alternative = "" if model.batch_shape else ", or a variance ratio"
        raise ValueError(
            f"n_components must be an integer up to {available_count}, the size of this "
            f"fit{alternative}; got {n_components!r}."
        )
    return n_components
