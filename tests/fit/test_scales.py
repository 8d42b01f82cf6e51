"""Columns that are constant up to rounding, graded, subnormal or near overflow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.entry_points import ENTRY_POINTS
from tests.support.libraries import to_numpy

RNG = np.random.default_rng(0)
X = RNG.standard_normal((200, 4)) * [4, 3, 2, 1]
CORRELATED = RNG.standard_normal((300, 4)) @ (np.eye(4) + 0.5)
each_entry_point = pytest.mark.parametrize("fit", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def make_row_totals(dtype):
    shares = np.random.default_rng(1).random((200, 7)).astype(dtype)
    totals = (shares / shares.sum(axis=1, keepdims=True)).sum(axis=1, keepdims=True)
    assert np.ptp(totals) > 0
    return totals


def assert_whitened(scores, expected_variances):
    covariance = np.cov(to_numpy(scores).astype(np.float64).T)
    assert_allclose(covariance, np.diag(expected_variances), atol=2e-3)


@each_entry_point
@pytest.mark.parametrize("total", [1, 1e20])
def test_rounding_error_is_not_standardized(fit, dtype, total):
    x = np.hstack([X.astype(dtype), make_row_totals(dtype) * np.dtype(dtype).type(total)])
    pca = fit(x, standardize=True, whiten=True)
    expected = PCA(standardize=True).fit(X).explained_variance_ratio_
    assert_allclose(to_numpy(pca.explained_variance_ratio_), [*expected, 0], atol=1e-5)
    assert total > 1 or pca.scale_[4] == 1
    assert_whitened(pca.transform(x), [1, 1, 1, 1, 0])


@each_entry_point
def test_rounding_error_is_not_whitened(fit, dtype):
    x = np.hstack([X.astype(dtype) * 1e-5, make_row_totals(dtype)])
    assert_whitened(fit(x, whiten=True).transform(x), [1, 1, 1, 1, 0])


@each_entry_point
@pytest.mark.parametrize(
    "column",
    [
        np.arange(200) % 2 + 1_700_000_000_000_000_000,
        (np.arange(200) % 2 + 1e7).astype("f4"),
        1.7e9 + np.arange(200) * 1e-6,
        ((np.arange(200) == 9) * 2.5 + 1e6 + 0.25).astype("f4"),
    ],
    ids=["integers", "integer-valued floats", "timestamps", "one outlying value"],
)
def test_small_real_variation_is_standardized(fit, column):
    x = np.column_stack([column, np.arange(200).astype(column.dtype) % 7])
    expected = (column - column[0]).astype(np.float64).std(ddof=1)
    assert_allclose(to_numpy(fit(x, standardize=True).scale_)[0], expected, 1e-4)


@each_entry_point
@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        ("f4", [1e6, 1, 1, 1]),
        ("f4", [1e-20, 1e20, 1, 1]),
        ("f8", [1e8, 1, 1, 1]),
        ("f8", [1, 1e-50, 1e60, 1e20]),
    ],
)
def test_graded_columns_are_whitened(fit, dtype, scales):
    x = (CORRELATED * scales).astype(dtype)
    assert_whitened(fit(x, whiten=True).transform(x), [1, 1, 1, 1])


@pytest.mark.parametrize("is_stream", [False, True])
def test_graded_columns_are_whitened_on_each_backend(xp, dtype, is_stream):
    x = (CORRELATED * [1, 1e15, 1, 1e-3]).astype(dtype)
    pca, x_backend = PCA(whiten=True), xp.asarray(x)
    pca = pca.partial_fit(x_backend) if is_stream else pca.fit(x_backend)
    assert xp.owns(pca.components_)
    assert_whitened(pca.transform(x_backend), [1, 1, 1, 1])
    assert_accuracy_guarantee(pca, x)


@pytest.mark.parametrize("name", ["fit", "stream", "sparse", "dask"])
def test_dependent_large_columns_do_not_displace_small_ones(name, dtype):
    large = (CORRELATED[:, :2] * 1e12).astype(dtype)
    x = np.column_stack([large, large.sum(axis=1), CORRELATED[:, 2:].astype(dtype)])
    assert_whitened(ENTRY_POINTS[name](x, whiten=True).transform(x), [1, 1, 1, 1, 0])


def test_wide_graded_data_are_whitened(dtype):
    x = (RNG.standard_normal((40, 300)) * np.r_[1e14, np.ones(299)]).astype(dtype)
    assert_whitened(PCA(5, whiten=True).fit_transform(x), np.ones(5))


def test_graded_components_count_in_diagnostics_and_later_whitening():
    x = (CORRELATED * [1e7, 1, 1, 1]).astype("f4")
    pca = PCA().fit(x)
    assert_allclose(pca.hotelling_t2(x), PCA().fit(CORRELATED).hotelling_t2(CORRELATED), 1e-3, 1e-3)
    assert_whitened(pca.set_params(whiten=True).transform(x), np.ones(4))


def test_whitening_raises_beyond_the_range_of_squares():
    x = CORRELATED * [1e150, 1, 1, 1e-150]
    with pytest.raises(ValueError, match=r"too small to be divided.*standardize=True"):
        PCA(whiten=True).fit_transform(x)


@each_entry_point
@pytest.mark.parametrize(("dtype", "value"), [("f4", 1e-38), ("f4", 1e-45), ("f8", 1e-308)])
def test_a_subnormal_deviation_is_standardized(fit, dtype, value):
    column = (np.arange(200) == 3)[:, None]
    x = np.hstack([X, column * value]).astype(dtype)
    expected = PCA(standardize=True).fit_transform(np.hstack([X, column]))
    assert_allclose(fit(x, standardize=True).transform(x), expected, atol=2e-3)


@each_entry_point
def test_float32_near_overflow_is_whitened(fit):
    x = (np.tile(X[:, :3], (100, 1)) * 3e36).astype("f4")
    pca = fit(x, whiten=True)
    assert_whitened(pca.transform(x), np.ones(3))
    expected = PCA().fit(x.astype("f8")).explained_variance_
    assert_allclose(to_numpy(pca.explained_variance_), expected, 1e-6)


def test_a_stream_accepts_the_lowest_float32_value(xp):
    x = np.vstack([X, np.full((2, 4), -3.4e38)]).astype("f4")
    pca = PCA(1).partial_fit(xp.asarray(x[:200])).partial_fit(xp.asarray(x[200:]))
    assert_accuracy_guarantee(pca, x)


def test_a_stream_rejects_overflowing_rows_and_stays_readable(xp):
    pca = PCA().partial_fit(xp.asarray(X))
    for sign in 1, -1:
        with pytest.raises(ValueError, match="Divide X by a large number"):
            pca.partial_fit(xp.asarray(np.full((3, 4), sign * 1.7e308)))
    assert_accuracy_guarantee(pca, X)
    with pytest.raises(ValueError, match="overflow"):
        pca_xp.moments(np.full((3, 4), 1.7e308)) + pca_xp.moments(np.full((3, 4), -1.7e308))


def test_squares_are_widened_or_rejected():
    x = (X * 1e25).astype("f4")
    pca = PCA(2).fit(x)
    assert pca.components_.dtype == np.float32
    assert_allclose(pca.explained_variance_, PCA(2).fit(X).explained_variance_ * 1e50, 1e-4)
    assert_allclose(pca.get_precision(), PCA(2).fit(X).get_precision() * 1e-50, 1e-3, 1e-55)
    assert_allclose(pca_xp.moments(x).covariance, np.cov(x.T.astype("f8")), 1e-6)
    with pytest.raises(ValueError, match="overflows float64"):
        _ = PCA(2).fit(X * 1e200).explained_variance_


def test_an_overflowing_result_raises(xp):
    huge, rows = PCA(2).fit(xp.asarray(X * 1e60 + 1e60)), xp.asarray(X.astype("f4"))
    for method in huge.transform, huge.inverse_transform:
        with pytest.raises(ValueError, match="overflow"):
            method(rows if method == huge.transform else rows[:, :2])


def test_overflowing_float16_scores_raise(torch_xp):
    x = torch_xp.asarray((np.sign(X[:, :1]) * 3000 + RNG.random((200, 512))).astype("f2"))
    pca = PCA(2).fit(x)
    for transform in pca.transform, pca_xp.nn.PCA.from_estimator(pca):
        with pytest.raises(ValueError, match=r"overflow.*float16"):
            transform(x)


def test_a_ratio_on_the_boundary_is_exceeded(dtype):
    for seed in range(50):
        x = (np.random.default_rng(seed).standard_normal((200, 4)) * [4, 3, 2, 1]).astype(dtype)
        pca = PCA().fit(x)
        ratio = float(pca.explained_variance_ratio_.cumsum()[seed % 3])
        assert PCA(ratio).fit(x).n_components_ == seed % 3 + 2
        assert pca.truncate_components(ratio).n_components_ == seed % 3 + 2


def test_whitening_keeps_a_column_that_correlates_with_a_constant_one():
    x = np.column_stack([X[:, 3] / 4, 1e6 + X[:, 3] / 5 + 0.01, X[:, 0]]).astype("f4")
    assert (PCA(whiten=True).fit_transform(x).std(axis=0)[:2] > 0.9).all()


def test_constant_columns_do_not_depend_on_the_batches():
    totals = make_row_totals("f4") * np.float32(1e6)
    totals[0] = 1e6
    outlying = np.where(np.arange(200) == 199, 1000.003, 1000.0)
    x = np.column_stack([totals, outlying, X]).astype("f4")
    merged = sum(map(pca_xp.moments, np.split(x, [1, 199])))
    assert_allclose(
        PCA(standardize=True).fit(merged).scale_, PCA(standardize=True).fit(x).scale_, 1e-5
    )


@pytest.mark.parametrize("fit", [ENTRY_POINTS[name] for name in ("fit", "dask", "sparse")])
def test_uncentered_wide_data_at_the_limit_of_float32(fit):
    x = np.hstack([np.full((7, 6), -3.4e38), X[:7] * 1e37]).astype("f4")
    assert_accuracy_guarantee(fit(x, n_components=2, center=False), x)


@each_entry_point
def test_a_column_whose_squares_underflow_is_not_whitened_to_zero(fit):
    x = X[:, :2] * [1e-298, 1e3]
    with pytest.raises(ValueError, match="too small to be divided"):
        fit(x).hotelling_t2(x)
