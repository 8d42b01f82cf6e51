import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA
from tests.analysis.tables import ARREST_NAMES, ARRESTS, WINE, hide_entries
from tests.support.libraries import to_numpy

# stats::varimax and stats::promax of the first two standardized components, with our signs.
R_LOADINGS = {
    "varimax": [
        [0.93898943, 0.91996281, 0.07172480, 0.72661979],
        [-0.06066710, 0.17939708, 0.96994623, 0.48186486],
    ],
    "promax": [
        [0.99949992, 0.93038781, -0.12302676, 0.66526382],
        [-0.23791803, 0.01882728, 1.00981950, 0.37368435],
    ],
}
R_CORRELATIONS = {"varimax": 0, "promax": 0.35791445}


@pytest.mark.parametrize("method", R_LOADINGS)
def test_rotation_matches_r(xp, method):
    x = xp.asarray(ARRESTS)
    rotation = PCA(2, standardize=True).fit(x).rotate_components(method)
    assert xp.owns(rotation.loadings_)
    scores = rotation.transform(x)
    assert xp.owns(scores)
    assert_allclose(to_numpy(rotation.loadings_).T, R_LOADINGS[method], atol=1e-6)
    expected = [[1, R_CORRELATIONS[method]], [R_CORRELATIONS[method], 1]]
    assert_allclose(to_numpy(rotation.component_correlations_), expected, atol=1e-6)
    assert_allclose(np.cov(to_numpy(scores).T), expected, atol=1e-6)


@pytest.mark.parametrize("normalize", [True, False])
def test_varimax_matches_statsmodels(normalize):
    peer = pytest.importorskip("statsmodels.multivariate.factor_rotation")
    pca = PCA(5, standardize=True).fit(WINE)
    norms = np.linalg.norm(pca.loadings_, axis=1, keepdims=True) if normalize else 1
    expected = peer.rotate_factors(pca.loadings_ / norms, "varimax", tol=1e-7)[0] * norms
    expected = expected[:, np.argsort(-np.sum(expected**2, axis=0))]
    expected *= np.sign(expected[abs(expected).argmax(axis=0), range(5)])
    assert_allclose(pca.rotate_components(normalize=normalize).loadings_, expected, atol=1e-5)


@pytest.mark.parametrize("method", R_LOADINGS)
def test_rotation_preserves_reconstruction_and_variance(method, dtype):
    x = hide_entries(WINE).astype(dtype)
    pca = PCA(4, standardize=True, missing="impute").fit(x)
    loadings, rotation = pca.loadings_, pca.rotate_components(method)
    assert_array_equal(pca.loadings_, loadings)
    assert rotation.transform(x).dtype == rotation.loadings_.dtype == dtype
    assert_allclose(loadings @ rotation.rotation_matrix_, rotation.loadings_, atol=1e-6)
    expected = pca.transform(x) @ pca.components_
    assert_allclose(rotation.transform(x) @ rotation.loadings_.T, expected, atol=1e-5)
    variances = rotation.explained_variance_
    assert (np.diff(variances) < 0).all()
    assert_allclose(variances.sum(), pca.explained_variance_.sum(), 1e-6)
    assert_allclose(rotation.explained_variance_ratio_, variances / 13, 1e-5)


def test_varimax_leaves_stationary_start():
    # Two standardized columns give loadings at 45°, which minimize the criterion.
    loadings = PCA(standardize=True).fit(ARRESTS[:, :2]).rotate_components().loadings_
    angle = np.arcsin(np.corrcoef(ARRESTS.T)[0, 1]) / 2
    assert_allclose(np.sort(loadings), [[np.sin(angle), np.cos(angle)]] * 2)


def test_constant_column_does_not_change_rotation():
    rotation = PCA(2, standardize=True).fit(np.insert(ARRESTS, 2, 0.1, axis=1)).rotate_components()
    assert_allclose(np.delete(rotation.loadings_, 2, axis=0).T, R_LOADINGS["varimax"], atol=1e-6)


@pytest.mark.parametrize("method", R_LOADINGS)
def test_one_component_is_unchanged(method):
    pca = PCA(1).fit(ARRESTS)
    assert_allclose(pca.rotate_components(method).loadings_, pca.loadings_)


def test_rotation_survives_refit_and_pickle():
    pca = PCA(2, standardize=True, whiten="zca").fit(ARRESTS)
    rotation = pca.rotate_components()
    expected = rotation.transform(ARRESTS)
    pca.fit(WINE)
    rotation.rotation_matrix_[:] = 0
    assert_allclose(pickle.loads(pickle.dumps(rotation)).transform(ARRESTS), expected)


def test_rotation_labels_its_tables():
    table = pytest.importorskip("pandas").DataFrame(ARRESTS, np.arange(50) + 7, ARREST_NAMES)
    rotation = (
        PCA(2, standardize=True).set_output(transform="pandas").fit(table).rotate_components()
    )
    assert_allclose(rotation.create_feature_table().loc["UrbanPop", "RC2"], 0.969946, 1e-6)
    assert rotation.transform(table).index.equals(table.index)


@pytest.mark.parametrize(
    ("pca", "x", "method", "message"),
    [
        (PCA(2), ARRESTS, "oblimin", "'varimax' or 'promax'"),
        (PCA(), np.c_[ARRESTS, ARRESTS[:, 0]], "varimax", "n_components <= 4"),
        (PCA(2, batched=True), ARRESTS.reshape(2, 25, 4), "varimax", "batched"),
    ],
)
def test_rotation_rejects_unsupported_fit(pca, x, method, message):
    with pytest.raises(ValueError, match=message):
        pca.fit(x).rotate_components(method)


def test_varimax_keeps_small_columns_in_float32():
    x = pytest.importorskip("sklearn.datasets").load_breast_cancer().data
    single, double = (PCA(3).fit(x.astype(t)).rotate_components() for t in ("f4", "f8"))
    assert_allclose(single.explained_variance_ratio_, double.explained_variance_ratio_, atol=1e-3)
    assert_allclose(double.explained_variance_ratio_, [0.901, 0.096, 0.003], atol=1e-3)


def test_promax_rejects_nearly_dependent_components(dtype):
    with pytest.raises(ValueError, match="standardize=True"):
        PCA(3).fit(WINE.astype(dtype)).rotate_components("promax")
