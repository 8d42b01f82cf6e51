import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from pca_xp._wine import load_wine
from tests.support.libraries import to_numpy

RATINGS = np.array(
    [
        [4, 4, 0, 2, 2],
        [4, 0, 0, 3, 3],
        [4, 0, 0, 1, 1],
        [1, 1, 1, 2, 0],
        [2, 2, 2, 0, 0],
        [1, 1, 1, 0, 0],
        [5, 5, 5, 0, 0],
    ]
)


def assert_matches_printed_digits(actual, expected):
    assert_allclose(to_numpy(actual), expected, atol=6e-8)


def test_wine_standard_deviations_match_reference(xp):
    pca = PCA(standardize=True).fit(xp.asarray(load_wine().data))
    assert_matches_printed_digits(
        to_numpy(pca.explained_variance_)[:3] ** 0.5, [2.1692972, 1.5801816, 1.2025273]
    )


def test_wine_table_matches_sklearn():
    reference = pytest.importorskip("sklearn.datasets").load_wine()
    np.testing.assert_array_equal(load_wine().data, reference.data)
    np.testing.assert_array_equal(load_wine().cultivar, reference.target + 1)


def test_wine_classification_accuracy_matches_reference(xp):
    pytest.importorskip("sklearn")
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import train_test_split
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.preprocessing import add_dummy_feature

    wine = load_wine()
    train, test, y_train, y_test = train_test_split(
        wine.data, wine.cultivar, test_size=0.3, random_state=1
    )
    pca = PCA(2, standardize=True).fit(xp.asarray(train))
    assert_matches_printed_digits(pca.explained_variance_ratio_, [0.35168281, 0.19739103])
    # The published classifier penalizes its intercept, which a constant feature reproduces.
    train, test = (add_dummy_feature(to_numpy(pca.transform(xp.asarray(x)))) for x in (train, test))
    model = OneVsRestClassifier(LogisticRegression(fit_intercept=False)).fit(train, y_train)
    assert model.score(train, y_train) == pytest.approx(0.96774, abs=1e-5)
    assert model.score(test, y_test) == pytest.approx(0.98148, abs=1e-5)


def test_ratings_pca_matches_reference(xp):
    x = xp.asarray(RATINGS)
    moments = pca_xp.moments(x)
    assert_matches_printed_digits(moments.mean, [3, 1.85714286, 1.28571429, 1.14285714, 0.85714286])
    assert_matches_printed_digits(
        moments.covariance[0, :], [2.66666667, 1.33333333, 0.66666667, 0.33333333, 1]
    )
    pca = PCA().fit(x)
    variances = [7.06276993, 3.86330361, 1.08806848, 0.52762412, 0.12490052]
    assert_matches_printed_digits(pca.explained_variance_, variances)
    assert_matches_printed_digits(
        abs(pca.transform(x)[0, :3]), [0.31761103, 2.35270131, 1.81981939]
    )


def test_ratings_uncentered_svd_matches_reference(xp):
    x = xp.asarray(RATINGS)
    pca = PCA(3, center=False).fit(x)
    scores = pca.transform(x)
    assert_matches_printed_digits(abs(scores[0, :]), [5.78696082, 1.43541906, 2.02943835])
    compressed = pca.singular_values_[0] * pca.components_[0, :]
    assert_matches_printed_digits(
        compressed, [8.63070081, 6.12462826, 4.1799896, 2.63667672, 2.29496669]
    )
    reconstructed = pca.inverse_transform(scores)[0, :]
    assert_matches_printed_digits(
        reconstructed, [3.75882897, 3.93552733, 0.31426832, 2.41213328, 2.03313584]
    )
