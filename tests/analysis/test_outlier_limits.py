import pickle
from dataclasses import astuple

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from pca_xp import PCA, moments
from tests.analysis.tables import ARRESTS, hide_entries, make_low_rank_matrix


def make_deviations(kind, feature_count):
    indices = np.arange(1.0, feature_count + 1)
    variances = {
        "noise": np.ones(feature_count),
        "factors": np.where(indices <= 2, 1 + feature_count / 2 / indices, 1),
        "decaying": 1 / indices,
    }
    return np.sqrt(variances[kind])


def test_training_limit_is_the_beta_quantile_on_each_backend(xp, dtype):
    x = xp.asarray(ARRESTS.astype(dtype))
    limits = PCA(2, standardize=True).fit(x).compute_outlier_limits(x)
    assert_allclose(limits.training_hotelling_t2, 49**2 / 50 * scipy.stats.beta.ppf(0.95, 1, 23.5))
    expected = PCA(2, standardize=True).fit(ARRESTS).compute_outlier_limits(ARRESTS)
    assert (limits.method, limits.is_training_data) == ("moments", True)
    assert_allclose(astuple(limits)[:2], astuple(expected)[:2], 1e-3)
    assert_allclose(
        limits.training_reconstruction_error, expected.training_reconstruction_error, 1e-3
    )


@pytest.mark.parametrize(
    ("row_count", "feature_count", "kind", "fit_count"),
    [
        (20, 5, "noise", 100),
        (20, 500, "noise", 60),
        (20, 50, "factors", 100),
        (60, 50, "decaying", 30),
        (100, 500, "factors", 15),
        (2000, 5, "decaying", 2),
        (2000, 200, "factors", 1),
    ],
)
def test_each_limit_flags_alpha_of_its_rows(row_count, feature_count, kind, fit_count):
    rng, rates = np.random.default_rng(0), []
    for _ in range(fit_count):
        rows = rng.standard_normal((row_count + 1000, feature_count))
        x, new = np.split(rows * make_deviations(kind, feature_count), [row_count])
        pca = PCA(2).fit(x)
        limits = pca.compute_outlier_limits(x)
        pairs = [
            (pca.hotelling_t2(x), limits.training_hotelling_t2),
            (pca.reconstruction_error(x), limits.training_reconstruction_error),
            (pca.hotelling_t2(new), limits.hotelling_t2),
            (pca.reconstruction_error(new), limits.reconstruction_error),
        ]
        rates.append([np.mean(values > limit) for values, limit in pairs])
    assert_allclose(np.mean(rates, axis=0), 0.055, atol=0.025)


def test_held_out_rows_give_the_limits_for_new_rows():
    rows = np.random.default_rng(0).standard_normal((3100, 200)) * make_deviations("factors", 200)
    x, held_out, new = np.split(rows, [100, 1100])
    pca = PCA(2).fit(x)
    limits = pca.compute_outlier_limits(held_out)
    assert not limits.is_training_data
    assert 0.03 < np.mean(pca.reconstruction_error(new) > limits.reconstruction_error) < 0.08


def test_a_gross_training_outlier_is_flagged():
    x = np.random.default_rng(0).standard_normal((30, 13))
    x[7] += 1000
    pca = PCA(2).fit(x)
    assert pca.hotelling_t2(x)[7] > pca.compute_outlier_limits(x).training_hotelling_t2


def test_rows_of_weight_zero_change_neither_limits_nor_correlations():
    x, weights = np.r_[ARRESTS, [[90, 5, 900, 300]]], np.r_[np.ones(50), 0]
    pca = PCA(2, standardize=True).fit(x, sample_weight=weights)
    expected = PCA(2, standardize=True).fit(ARRESTS).compute_outlier_limits(ARRESTS)
    limits = pca.compute_outlier_limits(x, sample_weight=weights)
    assert_allclose(astuple(limits)[:2], astuple(expected)[:2])
    assert_allclose(astuple(limits)[3:5], astuple(expected)[3:5])
    assert_allclose(pca.correlate_features(x, x, sample_weight=weights), pca.correlations_)
    of_moments = PCA(2).fit(moments(x, 2 * weights))
    for weighted in pca, pickle.loads(pickle.dumps(pca)), pca.truncate_components(1), of_moments:
        with pytest.raises(ValueError, match="fitted with sample_weight"):
            weighted.compute_outlier_limits(x)
        with pytest.raises(ValueError, match="fitted with sample_weight"):
            weighted.correlate_features(x, x)


def test_limit_flags_alpha_of_incomplete_rows():
    x = hide_entries(make_low_rank_matrix(4000, 12, 2), 0.3)
    pca = PCA(2, missing="impute").fit(x)
    limit = pca.compute_outlier_limits(x, 0.1).training_reconstruction_error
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
