"""The outputs of a fitted model: scores, whitening, likelihood and outlier measures."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA
from tests.support.accuracy import SOLVERS, assert_accuracy_guarantee, center_exactly
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum, make_six_column_matrix

X = make_six_column_matrix(300) + np.arange(6)


def test_attributes_match_sklearn(xp):
    reference = pytest.importorskip("sklearn.decomposition").PCA(3, svd_solver="full").fit(X)
    pca = PCA(3).fit(xp.asarray(X))
    for name in [
        "components_",
        "explained_variance_",
        "explained_variance_ratio_",
        "singular_values_",
        "mean_",
        "noise_variance_",
    ]:
        assert xp.name == "numpy" or xp.owns(getattr(pca, name))
        assert_allclose(to_numpy(getattr(pca, name)), getattr(reference, name), rtol=1e-9)
    assert (pca.n_components_, pca.n_samples_, pca.n_features_in_) == (3, 300, 6)
    assert pca.scale_ is None


def test_loadings_of_standardized_data_are_correlations(xp):
    pca = PCA(2, standardize=True).fit(xp.asarray(X))
    correlations = np.corrcoef(X.T, to_numpy(pca.transform(xp.asarray(X))).T)[:6, 6:]
    assert_allclose(to_numpy(pca.loadings_), correlations, atol=1e-10)
    assert_allclose(to_numpy(pca.scale_), X.std(axis=0, ddof=1))


@pytest.mark.parametrize("component_count", [2, 6])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("eps", [0.0, 0.3])
def test_whitening_rescales_only_scores(xp, component_count, standardize, eps):
    x = xp.asarray(X)
    unwhitened, whitened, zca = (
        PCA(component_count, standardize=standardize, whiten=whiten, whiten_eps=eps).fit(x)
        for whiten in (False, True, "zca")
    )
    expected = to_numpy(unwhitened.transform(x)) / np.sqrt(
        to_numpy(unwhitened.explained_variance_) + eps
    )
    assert_allclose(to_numpy(whitened.transform(x)), expected, atol=1e-10)
    assert_allclose(
        to_numpy(zca.transform(x)), expected @ to_numpy(unwhitened.components_), atol=1e-10
    )
    reconstructed = to_numpy(unwhitened.inverse_transform(unwhitened.transform(x)))
    if component_count == 6:
        assert_allclose(reconstructed, X, atol=1e-10)
    for pca in whitened, zca:
        assert_allclose(
            to_numpy(pca.inverse_transform(pca.transform(x))), reconstructed, atol=1e-10
        )
        assert pca.score(x) == unwhitened.score(x)
        assert_array_equal(to_numpy(pca.get_covariance()), to_numpy(unwhitened.get_covariance()))


@pytest.mark.parametrize("component_count", [2, 6])
@pytest.mark.parametrize("standardize", [False, True])
def test_log_likelihood_matches_gaussian_with_model_covariance(xp, component_count, standardize):
    pca = PCA(component_count, standardize=standardize).fit(xp.asarray(X))
    covariance = to_numpy(pca.get_covariance())
    if component_count == 6:
        assert_allclose(covariance, np.cov(X.T), atol=1e-10)
    assert_allclose(to_numpy(pca.get_precision()) @ covariance, np.eye(6), atol=1e-9)
    expected = scipy.stats.multivariate_normal(X.mean(axis=0), covariance).logpdf(X)
    assert_allclose(to_numpy(pca.score_samples(xp.asarray(X))), expected, rtol=1e-9)
    assert pca.score(xp.asarray(X)) == pytest.approx(expected.mean())


def test_covariance_of_wide_data_preserves_trace(xp):
    x = make_matrix_with_spectrum(20, 100)
    trace = to_numpy(PCA(3).fit(xp.asarray(x)).get_covariance()).trace()
    assert trace == pytest.approx(x.var(axis=0, ddof=1).sum())


def test_outlier_measures_match_definitions(xp):
    x = xp.asarray(X)
    pca = PCA(3).fit(x)
    scores = to_numpy(pca.transform(x))
    assert_allclose(to_numpy(pca.hotelling_t2(x)), (scores**2 / scores.var(0, ddof=1)).sum(1))
    reconstructed = to_numpy(pca.inverse_transform(pca.transform(x)))
    assert_allclose(to_numpy(pca.reconstruction_error(x)), ((X - reconstructed) ** 2).sum(1))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("standardize", [False, True])
def test_integer_weights_equal_repeated_rows(solver, standardize):
    weights = np.arange(300) % 4
    weighted = PCA(3, standardize=standardize, svd_solver=solver).fit(X, sample_weight=weights)
    repeated = PCA(3, standardize=standardize).fit(np.repeat(X, weights, axis=0))
    for name in "components_", "explained_variance_", "mean_", "noise_variance_", "n_samples_":
        assert_allclose(getattr(weighted, name), getattr(repeated, name), atol=1e-10)


def test_fit_ignores_zero_weight_rows():
    x = np.c_[X, np.full(300, 2024.1)].astype(np.float32)
    x[::2], weights = 1e30, np.arange(300) % 2
    assert_accuracy_guarantee(PCA(standardize=True).fit(x, sample_weight=weights), x[1::2])


def test_transform_accepts_any_leading_axes(xp):
    pca = PCA(2).fit(X)
    samples = xp.asarray(X.reshape(3, 10, 10, 6))
    assert_allclose(
        to_numpy(pca.transform(samples)), pca.transform(X).reshape(3, 10, 10, 2), atol=1e-12
    )
    assert pca.hotelling_t2(samples).shape == (3, 10, 10)
    assert pca.transform(xp.asarray(X[:0])).shape == (0, 2)


@pytest.mark.parametrize(
    ("fit_dtype", "input_dtype"), list(itertools.product(["f4", "f8"], repeat=2))
)
def test_scores_have_library_and_dtype_of_input(xp, fit_dtype, input_dtype):
    x = (X + 1e4).astype(np.float32)
    for convert_for_fit, convert_for_transform in (
        (np.asarray, xp.asarray),
        (xp.asarray, np.asarray),
    ):
        pca = PCA(3).fit(convert_for_fit(x.astype(fit_dtype)))
        rows = convert_for_transform(x.astype(input_dtype))
        scores = pca.transform(rows)
        assert type(scores) is type(rows)
        assert scores.dtype == rows.dtype
        assert_allclose(
            to_numpy(scores), center_exactly(x) @ to_numpy(pca.components_).T, atol=1e-5
        )


def test_whitening_can_be_enabled_after_fit():
    pca = PCA(2).fit(X)
    pca.transform(X)
    assert_allclose(pca.set_params(whiten=True).transform(X).std(axis=0, ddof=1), 1)


def test_copies_store_only_kept_components(xp):
    x = make_matrix_with_spectrum(400, 200)
    pca = PCA(2).fit(xp.asarray(x))
    expected = to_numpy(pca.transform(xp.asarray(x)))
    pickled = pickle.dumps(pca)
    assert len(pickled) < 12_000
    for duplicate in pickle.loads(pickled), copy.deepcopy(pca):
        assert_array_equal(to_numpy(duplicate.transform(xp.asarray(x))), expected)


def test_summary_lists_deviations_and_variance_ratios(xp):
    text = str(PCA(2).fit(xp.asarray(np.array([[3.0, 0], [-3, 0], [0, 1], [0, -1]]))).summary())
    assert [line.split() for line in text.splitlines()[1:]] == [
        ["PC1", "2.4494897", "0.9000", "0.9000"],
        ["PC2", "0.81649658", "0.1000", "1.0000"],
    ]
