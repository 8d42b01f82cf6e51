import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from pca_xp import PCA
from tests.analysis.tables import ARRESTS, hide_entries, make_low_rank_matrix


def test_limits_match_published_formulas(xp, dtype):
    x = xp.asarray(ARRESTS.astype(dtype))
    limits = PCA(2, standardize=True).fit(x).compute_outlier_limits(x)
    assert_allclose(limits.hotelling_t2, 6.5144016)  # R: 2 * 49 / 48 * qf(0.95, 2, 48)
    discarded = np.array([0.5971291, 0.4164494]) ** 2  # from R's prcomp
    theta1, theta2, theta3 = (np.sum(discarded**power) for power in (1, 2, 3))
    h0 = 1 - 2 * theta1 * theta3 / (3 * theta2**2)
    base = 1.6448536 * np.sqrt(2 * theta2 * h0**2) / theta1 + theta2 * h0 * (h0 - 1) / theta1**2 + 1
    assert limits.method == "jackson_mudholkar"
    assert_allclose(limits.reconstruction_error, theta1 * base ** (1 / h0), 1e-5)


@pytest.mark.parametrize(
    ("deviations", "row_count", "method"),
    [
        (1 / np.arange(1, 11), 10_000, "jackson_mudholkar"),
        (np.r_[9, 8, 2, np.full(60, 0.4)], 5000, "box"),  # h0 < 0
        (np.r_[9, 8, np.ones(500)], 1000, "box"),  # sampling inflates θ₂
        (np.r_[90, 80, np.ones(2100)], 600, "box"),  # the covariance is too large
    ],
)
def test_limits_flag_alpha_of_gaussian_rows(deviations, row_count, method):
    x = np.random.default_rng(0).standard_normal((row_count, len(deviations))) * deviations
    pca = PCA(2).fit(x)
    limits, errors = pca.compute_outlier_limits(x), pca.reconstruction_error(x)
    assert limits.method == method
    tolerance = 3 * np.sqrt(0.05 * 0.95 / row_count) + 0.005
    assert abs(np.mean(pca.hotelling_t2(x) > limits.hotelling_t2) - 0.05) < tolerance
    assert abs(np.mean(errors > limits.reconstruction_error) - 0.05) < tolerance
    if method == "box":
        mean, variance = errors.mean(), errors.var(ddof=1)
        expected = variance / (2 * mean) * scipy.stats.chi2.ppf(0.95, 2 * mean**2 / variance)
        assert_allclose(limits.reconstruction_error, expected)


def test_limit_flags_alpha_of_incomplete_rows():
    x = hide_entries(make_low_rank_matrix(4000, 12, 2), 0.3)
    pca = PCA(2, missing="impute").fit(x)
    limit = pca.compute_outlier_limits(x, 0.1).reconstruction_error
    assert abs(np.mean(pca.reconstruction_error(x) > limit) - 0.1) < 0.015


def test_rounding_errors_are_not_outliers(dtype):
    x = ARRESTS.astype(dtype)
    pca = PCA().fit(x)
    limits = pca.compute_outlier_limits(x)
    assert limits.method == "rounding"
    assert pca.reconstruction_error(x).max() < limits.reconstruction_error < 1e-4


@pytest.mark.parametrize(
    ("x", "alpha", "message"),
    [
        (ARRESTS, 5, "alpha must be"),
        (ARRESTS, np.nan, "alpha must be"),
        (ARRESTS[:1], 0.05, "at least 2"),
        (ARRESTS[:0], 0.05, "at least 2"),
        (ARRESTS[:, :3], 0.05, "3 features"),
        (ARRESTS.reshape(2, 25, 4), 0.05, "two dimensions"),
        (hide_entries(ARRESTS), 0.05, "contains NaN"),
    ],
)
def test_limits_reject_invalid_arguments(x, alpha, message):
    with pytest.raises(ValueError, match=message):
        PCA(2).fit(ARRESTS).compute_outlier_limits(x, alpha)
