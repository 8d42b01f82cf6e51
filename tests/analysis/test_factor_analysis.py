"""`FactorAnalysis` against R, statsmodels, scikit-learn and the definition of its model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import pca_xp
from pca_xp import FactorAnalysis
from pca_xp._fit import factor_analysis
from pca_xp._wine import load_wine
from tests.support.libraries import to_numpy

WINE = load_wine()
# R's `ability.cov`: six tests of 112 people (Bartholomew 1987, "Latent variable analysis and factor
# analysis"). The expected values are from `factanal` of R 4.5.3, and from psych 2.6.1. The
# rotations use `varimax(eps=1e-15)`, because R's default stops 0.003 short of the maximum.
ABILITY_COVARIANCE = [
    [24.641, 5.991, 33.520, 6.023, 20.755, 29.701],
    [5.991, 6.700, 18.137, 1.782, 4.936, 7.204],
    [33.520, 18.137, 149.831, 19.424, 31.430, 50.753],
    [6.023, 1.782, 19.424, 12.711, 4.757, 9.075],
    [20.755, 4.936, 31.430, 4.757, 52.604, 66.762],
    [29.701, 7.204, 50.753, 9.075, 66.762, 135.292],
]
ABILITY_LOADINGS = {
    None: [
        [0.64752636, 0.34743158, 0.47108161, 0.25302057, 0.96405849, 0.81540102],
        [0.35423925, 0.53847854, 0.74826637, 0.40811658, -0.13468282, -0.03915155],
    ],
    "varimax": [
        [0.50113769, 0.15801382, 0.20847647, 0.10999500, 0.95680177, 0.78547184],
        [0.54188268, 0.62104707, 0.85927760, 0.46741807, 0.17910503, 0.22236380],
    ],
    "promax": [
        [0.36453891, -0.05749636, -0.09113972, -0.05346888, 1.02368592, 0.81152486],
        [0.47007052, 0.67108237, 0.93173272, 0.50791487, -0.09611396, 0.00858836],
    ],
}


def create_rows_with_covariance(covariance, row_count=112):
    noise = np.random.default_rng(0).standard_normal((row_count, len(covariance)))
    white = np.linalg.qr(noise - noise.mean(axis=0))[0] * (row_count - 1) ** 0.5
    return white @ np.linalg.cholesky(covariance).T


def simulate_factors(row_count, feature_count, factor_count, noise_level=1.0):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((row_count, factor_count))
    noise = rng.standard_normal((row_count, feature_count)) * rng.uniform(0.5, 2, feature_count)
    return factors @ rng.standard_normal((factor_count, feature_count)) + noise_level * noise


ABILITY = create_rows_with_covariance(ABILITY_COVARIANCE)


@pytest.mark.parametrize(
    ("count", "uniquenesses", "test"),
    [
        (
            1,
            [0.53459892, 0.85257900, 0.74818565, 0.91012781, 0.23171611, 0.27974112],
            (75.179591, 9, 1.4563846e-12),
        ),
        (
            2,
            [0.45522417, 0.58933217, 0.21817956, 0.76942145, 0.05245176, 0.33358834],
            (6.1066165, 4, 0.19132632),
        ),
    ],
)
def test_uniquenesses_and_likelihood_ratio_match_r(count, uniquenesses, test):
    analysis = FactorAnalysis(count).fit(ABILITY)
    assert_allclose(analysis.uniquenesses_, uniquenesses, atol=1e-5)
    assert_allclose(analysis.likelihood_ratio_test_, test, rtol=1e-6)


@pytest.mark.parametrize("rotation", ABILITY_LOADINGS)
def test_loadings_match_r(rotation):
    analysis = FactorAnalysis(2, rotation=rotation).fit(ABILITY)
    assert_allclose(analysis.loadings_.T, ABILITY_LOADINGS[rotation], atol=1e-5)


def test_kmo_and_sphericity_match_psych():
    analysis = FactorAnalysis(1).fit(ABILITY)
    expected = [0.84902011, 0.73316749, 0.74616428, 0.73165726, 0.66622011, 0.68683927]
    assert_allclose(analysis.feature_kmo_, expected, atol=1e-7)
    assert analysis.kmo_ == pytest.approx(0.7320747, abs=1e-7)
    assert_allclose(analysis.sphericity_test_, (268.35377, 15, 2.0271578e-48), rtol=1e-6)


def test_every_library_matches_r_on_wine(xp, dtype):
    expected = [0.387510, 0.726532, 0.521635, 0.072845, 0.837219, 0.198643, 0.068936]
    expected += [0.657731, 0.555140, 0.246136, 0.502541, 0.251875, 0.384093]
    x, reference = xp.asarray(WINE.data.astype(dtype)), FactorAnalysis(3).fit(WINE.data)
    analysis = FactorAnalysis(3).fit(x)
    assert_allclose(to_numpy(analysis.uniquenesses_), expected, atol=1e-5)
    assert_allclose(analysis.likelihood_ratio_test_[:2], (158.54848, 42), rtol=1e-6)
    for name in "components_", "noise_variance_", "loadings_", "mean_", "feature_kmo_":
        values = getattr(analysis, name)
        assert xp.owns(values)
        assert values.dtype == x.dtype
        assert_allclose(to_numpy(values), getattr(reference, name), rtol=1e-3)
    assert_allclose(to_numpy(analysis.transform(x)), reference.transform(WINE.data), atol=1e-4)
    assert analysis.score(x) == pytest.approx(reference.score(WINE.data), abs=1e-4)


@pytest.mark.filterwarnings("ignore:Fitting did not converge")
def test_uniquenesses_match_statsmodels():
    factor = pytest.importorskip("statsmodels.multivariate.factor")
    x = simulate_factors(500, 12, 3)
    expected = factor.Factor(x, 3, method="ml").fit().uniqueness
    assert_allclose(FactorAnalysis(3).fit(x).uniquenesses_, expected, atol=1e-5)


@pytest.mark.parametrize("rotation", [None, "varimax", "promax"])
def test_methods_follow_from_the_attributes(rotation):
    x = WINE.data
    analysis = FactorAnalysis(3, rotation=rotation).fit(x)
    weights, correlations = analysis.components_, analysis.factor_correlations_
    covariance = weights.T @ correlations @ weights + np.diag(analysis.noise_variance_)
    assert_allclose(analysis.get_covariance(), covariance, rtol=1e-9)
    assert_allclose(analysis.get_precision(), np.linalg.inv(covariance), rtol=1e-7)
    assert_allclose(covariance.diagonal(), x.var(axis=0), rtol=1e-5)
    assert_allclose(analysis.loadings_, (weights / x.std(axis=0)).T, rtol=1e-9)
    assert_allclose(analysis.communalities_, 1 - analysis.noise_variance_ / x.var(axis=0))
    factors = (x - x.mean(axis=0)) @ np.linalg.solve(covariance, weights.T @ correlations)
    assert_allclose(analysis.transform(x), factors, atol=1e-9)
    assert_allclose(analysis.inverse_transform(factors), factors @ weights + x.mean(axis=0))
    expected = multivariate_normal(x.mean(axis=0), covariance).logpdf(x)
    assert_allclose(analysis.score_samples(x), expected, rtol=1e-8)
    assert analysis.loglike_[-1] == pytest.approx(expected.sum(), rel=1e-9)


@pytest.mark.filterwarnings("ignore:FactorAnalysis did not converge")
@pytest.mark.parametrize(
    ("x", "count"),
    [
        *((simulate_factors(1000, 30, 5), count) for count in (2, 5, 7)),
        (simulate_factors(1000, 30, 5, noise_level=1e-4), 5),
        (simulate_factors(20, 60, 3), 3),  # a singular covariance
        *((WINE.data, count) for count in (1, 5, 8)),
    ],
)
def test_likelihood_is_at_least_that_of_sklearn(x, count):
    peer = pytest.importorskip("sklearn.decomposition").FactorAnalysis(count).fit(x)
    assert FactorAnalysis(count).fit(x).score(x) >= peer.score(x)


@pytest.mark.parametrize(
    ("dtype", "scales", "mean"),
    [
        ("float64", np.logspace(-140, 140, 13), 0),
        ("float64", 1, 1e7),
        ("float32", np.logspace(-35, 30, 13), 0),
        ("float32", 1, 1e4),
    ],
)
def test_units_and_means_do_not_change_the_factors(dtype, scales, mean):
    x = (WINE.data * scales + mean).astype(dtype)
    standardized = (x.astype(float) - mean) / scales
    analysis, reference = (FactorAnalysis(3, rotation="promax").fit(v) for v in (x, standardized))
    assert_allclose(analysis.loadings_, reference.loadings_, atol=1e-5)
    assert_allclose(analysis.transform(x), reference.transform(standardized), atol=1e-4)
    assert_allclose(analysis.noise_variance_, reference.noise_variance_ * scales**2, rtol=1e-4)


def test_moments_batches_and_weights_give_the_same_fit():
    weights = np.arange(len(WINE.data)) % 3
    x = np.repeat(WINE.data, weights, axis=0)
    expected = FactorAnalysis(2).fit(x)
    for analysis in (
        FactorAnalysis(2).fit(pca_xp.moments(x[:50]) + pca_xp.moments(x[50:])),
        FactorAnalysis(2).fit(iter(np.array_split(x, 40))),
        FactorAnalysis(2).fit(WINE.data, sample_weight=weights),
    ):
        assert_allclose(analysis.components_, expected.components_, rtol=1e-7)
        assert_allclose(analysis.likelihood_ratio_test_, expected.likelihood_ratio_test_, rtol=1e-7)


def test_report_names_a_heywood_case():
    frame = pytest.importorskip("pandas").DataFrame(WINE.data, columns=WINE.feature_names)
    assert "Heywood" not in repr(FactorAnalysis(3).fit(frame).fit_report_)
    analysis = FactorAnalysis(4).fit(frame)
    assert "Heywood case: the uniqueness is at its lower bound for 'ash'." in repr(
        analysis.fit_report_
    )
    assert 0 < analysis.uniquenesses_[2] < 1e-6
    assert analysis.create_feature_table().loc["ash", "F1"] == analysis.loadings_[2, 0]


def test_a_singular_covariance_has_a_fit_but_no_tests():
    analysis = FactorAnalysis(2).fit(np.c_[ABILITY, 3 * ABILITY[:, 1]])
    assert "lower bound for 1, 6." in repr(analysis.fit_report_)
    for name in "kmo_", "feature_kmo_", "sphericity_test_", "likelihood_ratio_test_":
        with pytest.raises(ValueError, match="covariance is singular"):
            getattr(analysis, name)


@pytest.mark.parametrize("rotation", [None, "promax"])
def test_uncorrelated_features_give_a_diagonal_covariance(rotation):
    x = create_rows_with_covariance(np.eye(6))
    analysis = FactorAnalysis(2, rotation=rotation).fit(x)
    assert_allclose(analysis.get_covariance(), np.cov(x.T, ddof=0), atol=1e-5)
    assert analysis.kmo_ == pytest.approx(0.5, abs=0.01)
    assert analysis.sphericity_test_.p_value == pytest.approx(1)


@pytest.mark.parametrize("rotation", [None, "varimax"])
def test_factors_beyond_the_rank_are_zero(rotation):
    x = simulate_factors(100, 12, 2, noise_level=0)
    analysis = FactorAnalysis(3, rotation=rotation).fit(x)
    assert not analysis.components_[2].any()
    assert_allclose(analysis.inverse_transform(analysis.transform(x)), x, atol=1e-7)


def test_two_features_share_their_communality():
    analysis = FactorAnalysis(1).fit(create_rows_with_covariance([[1, -1.2], [-1.2, 4]]))
    assert_allclose(analysis.communalities_, 0.6, atol=1e-5)
    with pytest.raises(ValueError, match="no degree of freedom"):
        _ = analysis.likelihood_ratio_test_


@pytest.mark.parametrize(
    ("x", "parameters", "message"),
    [
        (ABILITY, {"n_components": 4}, "too large for n_features=6.*n_components <= 3"),
        (ABILITY[:, :1], {}, "n_features=1.*Pass more features"),
        (ABILITY[:2], {}, "n_samples=2"),
        (np.c_[ABILITY, np.full(112, 0.1)], {}, "constant: 6"),
        (ABILITY, {"n_components": 0.5}, "n_components must be an integer"),
        (ABILITY, {"rotation": "oblimin"}, "one of varimax, promax; got 'oblimin'"),
        (ABILITY * np.nan, {}, "NaN at row 0"),
    ],
)
def test_invalid_input_raises_and_keeps_the_earlier_fit(x, parameters, message):
    analysis = FactorAnalysis(1).fit(WINE.data)
    with pytest.raises(ValueError, match=message):
        analysis.set_params(**parameters).fit(x)
    assert analysis.components_.shape == (1, 13)


def test_too_many_features_are_refused_before_the_pass():
    with pytest.raises(MemoryError, match="1,000,000 features"):
        FactorAnalysis(1).fit(np.broadcast_to(0.0, (1000, 1_000_000)))


def test_not_converging_is_an_error(monkeypatch):
    monkeypatch.setattr(factor_analysis, "MAX_ITERATIONS", 2)
    with pytest.raises(np.linalg.LinAlgError, match=r"did not converge.*Decrease n_components"):
        FactorAnalysis(3).fit(WINE.data)


@pytest.mark.parametrize("seed", [0, 8])
def test_smooth_curves_reach_the_local_maximum_of_sklearn(seed):
    peer, rng = pytest.importorskip("sklearn.decomposition"), np.random.default_rng(seed)
    x = rng.standard_normal((100, 16)).cumsum(1).cumsum(1).cumsum(1)
    x += 5 * rng.standard_normal((100, 1))
    expected = peer.FactorAnalysis(5, svd_method="lapack").fit(x).score(x)
    assert FactorAnalysis(5).fit(x).score(x) >= expected
