"""The statistics that are reported with a factor analysis. Each requires a regular covariance."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import InvalidStateError

_MIN_RELATIVE_EIGENVALUE = 1e-13


class ChiSquareTest(NamedTuple):
    """The result of a test whose statistic has a χ² distribution under its null hypothesis.

    Attributes
    ----------
    statistic : float
        The test statistic.
    degrees_of_freedom : int
        Those of the χ² distribution.
    p_value : float
        The probability of a larger statistic under the null hypothesis.
    """

    statistic: float
    degrees_of_freedom: int
    p_value: float


def count_degrees_of_freedom(feature_count: int, factor_count: int) -> int:
    """Return by how many the entries of a covariance outnumber the model's free parameters."""
    return ((feature_count - factor_count) ** 2 - feature_count - factor_count) // 2


def is_singular(eigenvalues: HostArray) -> bool:
    return eigenvalues[-1] <= _MIN_RELATIVE_EIGENVALUE * eigenvalues[0]


def compute_test_inputs(
    eigenvalues: HostArray, eigenvectors: HostArray, objective: float
) -> dict[str, HostArray]:
    """Return the stored results for this correlation matrix; empty arrays if it is singular.

    "discrepancies" are −2/n times the log-likelihood ratios of the fit and of a model without
    factors. "kmo" is the measure of Kaiser and Rice 1974 for each feature, and then for all.
    """
    if is_singular(eigenvalues):
        return {"discrepancies": np.empty(0), "kmo": np.empty(0)}
    sums = []
    for power in 1, -1:  # the correlations, and the partial correlations
        matrix = (eigenvectors.T * eigenvalues**power) @ eigenvectors
        squares = matrix**2 / np.outer(matrix.diagonal(), matrix.diagonal())
        # For uncorrelated features, this term gives the limit of the measure, which is 1/2.
        np.fill_diagonal(squares, 1e-28)
        sums.append(np.append(squares.sum(axis=0), squares.sum()))
    discrepancies = np.array([objective - len(eigenvalues), 0]) - np.log(eigenvalues).sum()
    return {"discrepancies": discrepancies.clip(0), "kmo": sums[0] / sum(sums)}


def get_test_input(results: Mapping[str, HostArray], key: str) -> HostArray:
    if not len(results[key]):
        raise InvalidStateError(
            "The covariance is singular, so the tests and the Kaiser–Meyer–Olkin measure are "
            "undefined. Fit more rows than columns, and drop columns that others determine."
        )
    return results[key]


def compute_likelihood_ratio_test(
    discrepancy: float, row_count: float, feature_count: int, factor_count: int
) -> ChiSquareTest:
    """Use the correction of Bartlett 1950. With no factor, this is his test of sphericity."""
    from scipy.special import chdtrc

    if (degrees := count_degrees_of_freedom(feature_count, factor_count)) < 1:
        raise InvalidStateError(
            f"n_components={factor_count} leaves no degree of freedom for a test of "
            f"{feature_count} features. Fit fewer components or more features."
        )
    multiplier = row_count - 1 - (2 * feature_count + 5) / 6 - 2 * factor_count / 3
    statistic = float(max(multiplier, 0) * discrepancy)
    p_value = float(chdtrc(degrees, statistic))
    return ChiSquareTest(statistic=statistic, degrees_of_freedom=degrees, p_value=p_value)
