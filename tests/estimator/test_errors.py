"""Invalid input raises an error that names the value, cause and remedy, and changes no state."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pca_xp import PCA
from tests.support.accuracy import SOLVERS
from tests.support.libraries import to_numpy
from tests.support.matrices import make_six_column_matrix

X = make_six_column_matrix(50)


def make_matrix_with_value(value):
    x = X.copy()
    x[17, 4] = value
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (make_matrix_with_value(np.nan), "NaN at row 17, column 4.*drop"),
        (make_matrix_with_value(-np.inf), "infinity at row 17, column 4"),
        (X + 1j, "Complex data not supported.*complex128"),
        (X[0], r"shape \(6,\).*Reshape"),
        (X[:0], "0 sample"),
        (X[:1], "1 sample.*more rows"),
        (X[:, :0], "0 feature"),
        (X[:, :2], "n_components=3 exceeds n_features=2.*<= 2"),
        (X.reshape(5, 10, 6), r"reshape\(-1, 6\).*batched=True"),
        (np.array([[1.7e308] * 3, [-1.7e308] * 3] * 2), "overflow float64"),
    ],
)
def test_invalid_data_raise_and_keep_previous_fit(xp, x, message):
    pca = PCA(3).fit(xp.asarray(X))
    expected = to_numpy(pca.transform(xp.asarray(X)))
    with pytest.raises(ValueError, match=message):
        pca.fit(xp.asarray(x))
    assert_array_equal(to_numpy(pca.transform(xp.asarray(X))), expected)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.usefixtures("small_blocks")
def test_each_solver_reports_first_nan(solver):
    x = np.ones((200, 300))
    x[150, 7] = x[199, 0] = np.nan
    with pytest.raises(ValueError, match="NaN at row 150, column 7"):
        PCA(2, svd_solver=solver).fit(x)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ma.masked_invalid(make_matrix_with_value(np.nan)), r"1 masked cell.*\(17, 4\).*filled"),
        (list(np.ma.masked_invalid(make_matrix_with_value(np.nan))), r"1 masked cell.*\(17, 4\)"),
        (X.astype(str), "is not numeric"),
        ([[1, 2], [3]], "rows of equal length"),
        (np.array([[1, "a"], [2, 3]], dtype=object), "could not convert.*'a'"),
        ([[1, None], [2, 3]], "NaN at row 0, column 1"),
    ],
)
def test_fit_rejects_masked_ragged_and_nonnumeric_input(x, message):
    with pytest.raises(ValueError, match=message):
        PCA().fit(x)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("n_components", value) for value in (0, -1, 1.0, 2.5, "all", True, np.nan)),
        ("center", "no"),
        ("standardize", None),
        ("whiten", "pca"),
        ("whiten_eps", -1),
        ("svd_solver", "lobpcg"),
        ("tol", np.nan),
        ("random_state", -1),
    ],
)
def test_fit_rejects_invalid_parameter(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*; got {re.escape(repr(value))}"):
        PCA(**{name: value}).fit(X)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(49), r"\(49,\).*50 rows"),
        (np.r_[np.ones(49), -2], r"sample_weight\[49\] is -2"),
        (np.r_[np.nan, np.ones(49)], r"sample_weight\[0\] is nan"),
        (np.full(50, 0.01), "sums to 0.5.*rescale"),
        (np.full(50, 0.02), "sums to 1.*rescale"),
        (np.zeros(50), "weight.*zero"),
    ],
)
def test_fit_rejects_invalid_sample_weight(xp, weights, message):
    with pytest.raises(ValueError, match=message):
        PCA(1).fit(xp.asarray(X), sample_weight=weights)


def test_fitted_methods_reject_invalid_rows():
    pca = PCA(2).fit(X)
    for method in pca.transform, pca.score_samples, pca.hotelling_t2, pca.reconstruction_error:
        with pytest.raises(ValueError, match="X has 5 features, but PCA is expecting 6"):
            method(X[:, :5])
        with pytest.raises(ValueError, match="NaN at row 17, column 4"):
            method(make_matrix_with_value(np.nan))
    with pytest.raises(ValueError, match=r"6 columns.*have 2"):
        pca.inverse_transform(X)
    with pytest.raises(ValueError, match="NaN at row 0, column 1"):
        pca.inverse_transform([[0, np.nan]])


def test_unfitted_estimator_has_no_attributes_and_rejects_transform():
    assert not hasattr(PCA(), "components_")
    with pytest.raises(ValueError, match="not fitted"):
        PCA().transform(X)


def test_mle_rejects_wide_data():
    with pytest.raises(ValueError, match="as many rows as columns"):
        PCA("mle").fit(X.T)


@pytest.mark.reference_costs
@pytest.mark.parametrize(
    ("shape", "options"),
    [((103, 2_074_000), {"svd_solver": "covariance_eigh"}), ((1_000_000, 1_000_000), {})],
)
def test_memory_error_states_required_size(shape, options):
    with pytest.raises(MemoryError, match=r"needs about [\d,.]+ GB"):
        PCA(**options).fit(np.broadcast_to(np.float32(1), shape))
