"""The last stage of a fit: the component count, the signs and the `Model`."""

from dataclasses import replace

import numpy as np

from pca_xp._core.dtype_limits import LIMITS
from pca_xp._core.options import Options
from pca_xp._core.report import FitReport
from pca_xp._core.tolerance import Tolerance
from pca_xp._data.centered import CenteredMatrix
from pca_xp._fit.component_count import select_most_likely_count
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
    eigenvalues, vectors, significance_mask = (
        result.eigenvalues,
        result.eigenvectors,
        result.significance_mask,
    )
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
    components = backend.transfer_array(vectors, matrix.backend, statistics.dtype)
    singular_values, discarded_norm = np.sqrt(eigenvalues), np.sqrt(discarded)
    if scale_factor is not None:
        singular_values, discarded_norm = (
            singular_values * scale_factor,
            discarded_norm * scale_factor,
        )
    host_vectors = HostVectors(
        *standardization.get_rounded_mean(statistics.bits),
        scale=standardization.scale,
        singular_values=singular_values,
        discarded_norm=discarded_norm,
        significance_mask=significance_mask,
    )
    model = Model.create(
        normalize_signs(backend, components, tolerance),
        host_vectors,
        weight_sum=statistics.sample_count,
        floor=tolerance.floor,
        solver_name=report.attempts[-1].solver,
        report=report,
        column_statistics=ColumnStatistics(
            column_norms=statistics.column_norms,
            column_means=None if options.center else statistics.mean_high + statistics.mean_low,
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
