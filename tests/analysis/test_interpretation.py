import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA, load
from tests.analysis.tables import ARREST_NAMES, ARRESTS, DATA_DIRECTORY, WINE, hide_entries
from tests.support.libraries import to_numpy


def correlate_columns(left, right):
    return np.corrcoef(left.T, right.T)[: left.shape[1], left.shape[1] :]


def test_interpretation_matches_factominer(xp, dtype):
    x = xp.asarray(ARRESTS.astype(dtype))
    pca = PCA(2).fit(x)
    correlations = [
        [0.80174378, 0.99993527, 0.26803915, 0.67186548],
        [-0.14625691, -0.01002093, 0.95915150, 0.30456638],
    ]
    contributions = [
        [0.0017392504, 0.9904653990, 0.0021470014, 0.0056483493],
        [0.0020089809, 0.0034527409, 0.9542505361, 0.0402877422],
    ]
    for actual, expected in (
        (pca.correlations_.mT, correlations),
        (pca.correlate_features(x, x).mT, correlations),
        (pca.contributions_.mT, contributions),
        (pca.compute_cos2(x)[:2, :], [[0.96705058, 0.030180747], [0.92040017, 0.034541832]]),
    ):
        assert xp.owns(actual)
        assert actual.dtype == x.dtype
        assert_allclose(to_numpy(actual), expected, atol=1e-8 if dtype == "float64" else 1e-5)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("center", [True, False])
def test_correlations_match_corrcoef(center, standardize):
    weights = np.arange(178) % 3
    pca = PCA(4, center=center, standardize=standardize).fit(WINE, sample_weight=weights)
    x = np.repeat(WINE, weights, axis=0)
    assert_allclose(pca.correlations_, correlate_columns(x, pca.transform(x)), atol=1e-8)


def test_correlations_of_small_float32_columns_are_accurate():
    x = (WINE * np.logspace(0, 4, 13)).astype(np.float32)
    expected = PCA(4).fit(x.astype(np.float64)).correlations_
    assert_allclose(PCA(4).fit(x).correlations_, expected, atol=1e-3)


def test_correlations_reject_cancellation_without_centering():
    with pytest.raises(ValueError, match=r"correlate_features\(X, X\)"):
        _ = PCA(2, center=False).fit((WINE + 1e4).astype(np.float32)).correlations_


@pytest.mark.parametrize("standardize", [True, False])
def test_constant_columns_and_null_components_have_zero_correlation(standardize):
    nearly_constant = np.where(np.arange(50) % 2, 0.3, 0.1 + 0.2)
    x = np.c_[ARRESTS, np.zeros(50), nearly_constant]
    pca = PCA(standardize=standardize).fit(x)
    for correlations in pca.correlations_, pca.correlate_features(x, x):
        assert_array_equal(correlations[4:], 0)
        assert_array_equal(correlations[:, 4:], 0)
        assert_allclose(np.sum(correlations[:4] ** 2, axis=1), 1)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_integers_with_a_large_mean_are_not_constant(method, standardize, tmp_path):
    x = np.round(ARRESTS).astype(np.int64)
    expected = PCA(2, standardize=standardize).fit(x)
    pca = getattr(PCA(2, standardize=standardize), method)(x + np.array([2**60, 0, 0, 0]))
    pca.save(tmp_path / "model.safetensors")
    for actual in pca, load(tmp_path / "model.safetensors"):
        assert_allclose(actual.correlations_, expected.correlations_, atol=1e-9)
        assert_allclose(
            actual.rotate_components().loadings_, expected.rotate_components().loadings_, atol=1e-6
        )


def test_attributes_support_streams_batches_and_files(tmp_path):
    expected = PCA(2).fit(WINE[89:])
    expected.save(tmp_path / "model.safetensors")
    assert_allclose(load(tmp_path / "model.safetensors").correlations_, expected.correlations_)
    stream = PCA(2).partial_fit(WINE[89:120]).partial_fit(WINE[120:])
    assert_allclose(stream.correlations_, expected.correlations_)
    x = WINE.reshape(2, 89, 13)
    batched = PCA(2, batched=True).fit(x)
    assert_allclose(batched.correlations_[1], expected.correlations_)
    assert_allclose(batched.contributions_[1], expected.contributions_, atol=1e-12)
    assert_allclose(batched.compute_cos2(x)[1], expected.compute_cos2(x[1]), atol=1e-12)


def test_older_file_requires_refit_only_for_correlations():
    pca = load(DATA_DIRECTORY / "wine-v1.safetensors")
    assert_allclose(pca.contributions_.sum(axis=0), 1, 1e-6)
    with pytest.raises(ValueError, match="Refit"):
        _ = pca.correlations_


def test_cos2_sums_to_one_and_is_zero_at_mean():
    x = np.array([[1, 2], [3, 0], [-1, -2], [-3, 0], [0, 0]]) * 1e160
    assert_allclose(PCA(whiten=True).fit(x).compute_cos2(x).sum(axis=1), [1, 1, 1, 1, 0])


def test_supplementary_column_matches_factominer():
    active = ARRESTS[:, [0, 1, 3]]
    correlations = PCA(2, standardize=True).fit(active).correlate_features(active, ARRESTS[:, 2])
    assert_allclose(correlations, [[0.27334424, 0.36039703]], atol=1e-8)


def test_supplementary_columns_use_their_observed_rows():
    x, other = hide_entries(WINE[:, :8]), hide_entries(WINE[:, 8:], seed=1)
    pca = PCA(2, standardize=True, missing="impute").fit(x)
    for column, actual in zip(other.T, pca.correlate_features(x, other), strict=True):
        rows = ~np.isnan(column)
        assert_allclose(actual, correlate_columns(column[rows, None], pca.transform(x)[rows])[0])


def test_row_functions_accept_sparse_and_dask_input(small_blocks):
    pca = PCA(3, standardize=True).fit(WINE)
    limit = pca.compute_outlier_limits(WINE).reconstruction_error
    sparse = scipy.sparse.csr_array(WINE)
    for x in sparse, pytest.importorskip("dask.array").from_array(WINE, (70, 9)):
        assert_allclose(np.asarray(pca.compute_cos2(x)), pca.compute_cos2(WINE))
        assert_allclose(pca.correlate_features(x, sparse), pca.correlations_)
        assert_allclose(pca.compute_outlier_limits(x).reconstruction_error, limit)
        rotation = pca.rotate_components()
        assert_allclose(np.asarray(rotation.transform(x)), rotation.transform(WINE))


@pytest.mark.parametrize(
    ("other", "message"),
    [(ARRESTS[:10], "50 rows and other has 10"), (hide_entries(ARRESTS), "other contains NaN")],
)
def test_correlate_features_rejects_invalid_columns(other, message):
    with pytest.raises(ValueError, match=message):
        PCA(2).fit(ARRESTS).correlate_features(ARRESTS, other)


def test_pandas_tables_are_labeled():
    table = pytest.importorskip("pandas").DataFrame(ARRESTS, columns=ARREST_NAMES)
    pca = PCA(2).fit(table)
    for kind in "loadings", "correlations", "contributions":
        result = pca.create_feature_table(kind)
        assert (list(result.index), list(result.columns)) == (ARREST_NAMES, ["PC1", "PC2"])
        assert_array_equal(result, getattr(pca, f"{kind}_"))
    pca.set_output(transform="pandas")
    assert list(pca.correlate_features(table, table["Rape"]).index) == ["Rape"]
    with pytest.raises(ValueError, match="different indices"):
        pca.correlate_features(table, table["Rape"].sort_values())
    with pytest.raises(ValueError, match="kind must be one of"):
        pca.create_feature_table("scores")


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_other_tables_have_feature_column(library):
    pytest.importorskip(library)
    pca = PCA(2).set_output(transform=library).fit(ARRESTS)
    table = pytest.importorskip("narwhals").from_native(pca.create_feature_table())
    assert table.columns == ["feature", "PC1", "PC2"]
    assert table.row(3) == ("x3", *pca.loadings_[3])
