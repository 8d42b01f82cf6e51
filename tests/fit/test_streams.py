"""Moments, `partial_fit` and memory-mapped files."""

import dataclasses
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.libraries import open_library, to_numpy
from tests.support.matrices import make_matrix_with_spectrum

X = make_matrix_with_spectrum(600, 12, np.logspace(0, -6, 12), offset=100)
WEIGHTS = np.arange(600) % 4 / 2
BATCH_INDICES = np.split(np.arange(600), [1, 1, 2, 5, 300, 310])


@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
@pytest.mark.usefixtures("small_blocks")
def test_batches_of_any_size_equal_one_fit(xp, dtype, options):
    x, pca = X.astype(dtype), PCA(**options)
    for rows in BATCH_INDICES:
        pca.partial_fit(xp.asarray(x[rows]), sample_weight=WEIGHTS[rows])
    assert xp.owns(pca.components_)
    assert to_numpy(pca.components_).dtype == dtype
    assert pca.n_samples_ == WEIGHTS.sum()
    assert_accuracy_guarantee(pca, x, xp.asarray(x), weights=WEIGHTS)


def test_partial_fit_accepts_mixed_libraries_and_dtypes(xp):
    x, pca = X.astype("f4"), PCA(4)
    converters = [np.asarray, xp.asarray, scipy.sparse.csr_array, lambda rows: rows.astype("f8")]
    for rows, convert in zip(np.array_split(x, 4), converters, strict=True):
        pca.partial_fit(convert(rows))
    assert pca.components_.dtype == np.float64
    assert_accuracy_guarantee(pca, x)


def test_partial_fit_copies_rows_from_reused_buffer():
    pca, buffer = PCA(0.999), np.empty((1, 12))
    for _ in range(3):
        for buffer[0] in X:
            pca.partial_fit(buffer)
    assert pca.n_components_ == PCA(0.999).fit(X).n_components_
    assert_accuracy_guarantee(pca, np.tile(X, (3, 1)))


def test_partial_fit_defers_decomposition_until_first_use(monkeypatch):
    calls, eigh = [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda *args: calls.append(1) or eigh(*args))
    pca = PCA(3).partial_fit(X[:1]).partial_fit(X[1:300])
    assert not calls
    first_results = pca.components_, pca.transform(X)
    assert len(calls) == 1
    assert_accuracy_guarantee(pca.partial_fit(X[300:]), X)
    assert_array_equal(first_results[0], PCA(3).partial_fit(X[:300]).components_)


@pytest.mark.parametrize(
    ("batch", "message"),
    [(X[:9] * np.nan, "NaN at row 0"), (X[:9, :5], "5 features"), (X[0], "Reshape")],
)
def test_invalid_batch_leaves_stream_unchanged(xp, batch, message):
    pca = PCA(3).partial_fit(xp.asarray(X[:100]))
    with pytest.raises(ValueError, match=message):
        pca.partial_fit(xp.asarray(batch))
    assert_accuracy_guarantee(pca.partial_fit(xp.asarray(X[100:])), X)


def test_stream_resumes_after_pickling(xp):
    pca = PCA(3).fit(pca_xp.moments(xp.asarray(X[:100]))).partial_fit(xp.asarray(X[100:110]))
    resumed = pickle.loads(pickle.dumps(pca)).partial_fit(xp.asarray(X[110:]))
    assert_accuracy_guarantee(resumed, X)


@pytest.mark.reference_costs
def test_partial_fit_rejects_covariance_larger_than_memory():
    with pytest.raises(MemoryError, match=r"1,000,000 × 1,000,000.* GB.*memory-mapped"):
        PCA(2).partial_fit(np.zeros((2, 1_000_000), "f4"))


def test_partial_fit_rejects_model_from_fit():
    with pytest.raises(ValueError, match="cannot add to this model"):
        PCA(2).fit(X).partial_fit(X)


def test_partial_fit_rejects_solver_that_requires_data():
    with pytest.raises(ValueError, match="svd_solver='full' requires the data"):
        PCA(2, svd_solver="full").partial_fit(X)


def test_partial_fit_rejects_batched_option():
    with pytest.raises(ValueError, match="batched=True cannot apply"):
        PCA(2, batched=True).partial_fit(X)


def test_partial_fit_rejects_n_components_above_feature_count():
    with pytest.raises(ValueError, match="n_components=13 exceeds n_features=12"):
        PCA(13).partial_fit(X)


def test_transform_rejects_stream_with_too_few_rows():
    with pytest.raises(ValueError, match="n_samples=2"):
        PCA(3).partial_fit(X[:2]).transform(X)


def test_moments_merge_rejects_different_feature_counts():
    with pytest.raises(ValueError, match="12 and of 5 features"):
        pca_xp.moments(X) + pca_xp.moments(X[:, :5])


def test_merged_moments_equal_statistics_of_all_rows(xp):
    parts = [pca_xp.moments(xp.asarray(X[rows]), WEIGHTS[rows] * 2) for rows in BATCH_INDICES]
    merged, repeated = sum(reversed(parts)), np.repeat(X, (WEIGHTS * 2).astype(int), axis=0)
    assert merged.count == len(repeated)
    assert xp.owns(merged.mean)
    assert xp.owns(merged.covariance)
    assert_allclose(to_numpy(merged.mean), repeated.mean(axis=0))
    assert_allclose(to_numpy(merged.covariance), np.cov(repeated.T), atol=1e-13)
    with pytest.raises(dataclasses.FrozenInstanceError):
        merged.count = 3


@pytest.mark.reference_costs
@pytest.mark.parametrize("stored_dtype", ["u1", "i4", "f2", "f4", ">f8"])
@pytest.mark.parametrize("shape", [(60_000, 60), (60, 60_000)])
def test_memory_mapped_file_is_read_in_blocks(set_block_bytes, tmp_path, shape, stored_dtype):
    set_block_bytes(1 << 16)
    np.save(
        tmp_path / "x.npy",
        (make_matrix_with_spectrum(*shape, offset=0) * 20 + 100).astype(stored_dtype),
    )
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    with threadpool_limits(2):
        tracemalloc.start()
        pca = PCA(2).fit(x)
        pca.transform(x)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 3 * x.size
    assert_accuracy_guarantee(pca, x)


@pytest.mark.usefixtures("small_blocks")
def test_progress_bar_appears_only_inside_context(capsys):
    pytest.importorskip("tqdm")
    x = np.tile(X, (10, 1))
    PCA(2).fit(x)
    assert not capsys.readouterr().err
    with pca_xp.progress(delay=0, leave=True):
        PCA(2).fit(x)
    assert "100%" in capsys.readouterr().err


@pytest.mark.reference_costs
@pytest.mark.parametrize("library_name", ["numpy", "torch"])
def test_a_long_stream_multiplies_in_float32_while_that_is_accurate(library_name):
    library = open_library(pytest.importorskip(library_name).__name__)
    x = make_matrix_with_spectrum(2000, 400, offset=1e3, dtype="f4")
    two_valued = np.where(x > x.mean(axis=0), 0.7, 0.1).astype("f4")
    graded = x * np.r_[1e4, np.ones(399)].astype("f4")
    for batch, dtype in (x, "float32"), (two_valued, "float32"), (graded, "float64"):
        pca = PCA(10)
        for _ in range(8):
            pca.partial_fit(library.asarray(batch))
        assert pca.fit_report_.attempts[-1].dtype == dtype
        assert_accuracy_guarantee(pca, batch, weights=np.full(2000, 8))


TINY_COMPONENT = make_matrix_with_spectrum(900, 3, [1, 1e-4, 1e-8], offset=0.01)


def assert_tiny_component(pca, x=TINY_COMPONENT):
    assert_allclose(to_numpy(pca.singular_values_), PCA().fit(x).singular_values_, rtol=1e-6)
    scores = to_numpy(pca.set_params(whiten=True).transform(x))
    assert_allclose(scores.std(axis=0, ddof=1), 1, rtol=1e-5)


@pytest.mark.usefixtures("small_blocks")
def test_a_float64_stream_keeps_a_tiny_component(xp):
    batches = [xp.asarray(batch) for batch in np.split(TINY_COMPONENT, [1, 3, 450])]
    assert_tiny_component(PCA().fit(batches))
    assert_tiny_component(PCA().fit(sum(map(pca_xp.moments, batches))))
    assert_tiny_component(pca_xp.IncrementalPCA().fit(xp.asarray(TINY_COMPONENT)))


def test_a_stored_stream_keeps_a_tiny_component(tmp_path):
    first, second = np.split(TINY_COMPONENT, 2)
    stream, moments = PCA(1).partial_fit(first), pca_xp.moments(first)
    stream.save(tmp_path / "stream", resumable=True), moments.save(tmp_path / "moments")
    for loaded in pca_xp.load(tmp_path / "stream"), pickle.loads(pickle.dumps(stream)):
        assert_tiny_component(loaded.set_params(n_components=None).partial_fit(second))
    for loaded in pca_xp.load_moments(tmp_path / "moments"), pickle.loads(pickle.dumps(moments)):
        assert_allclose(loaded.covariance, np.cov(first.T), rtol=1e-12)
        assert_tiny_component(PCA().fit(loaded + pca_xp.moments(second)))


def test_later_rows_that_dominate_do_not_erase_earlier_components():
    rng = np.random.default_rng(0)
    x = np.r_[rng.standard_normal((300, 3)), 1e8 * rng.standard_normal((300, 1)) * [1, 2, 3]]
    assert_tiny_component(PCA().fit(pca_xp.moments(x[:300]) + pca_xp.moments(x[300:])), x)
    pca = PCA().partial_fit(x[:300])
    assert pca.n_samples_ == 300
    assert_tiny_component(pca.partial_fit(x[300:]), x)


@pytest.mark.reference_costs
@pytest.mark.usefixtures("small_blocks")
def test_an_ordinary_stream_needs_no_qr_and_few_tests():
    x = np.c_[make_matrix_with_spectrum(20_000, 30) * np.logspace(0, 9, 30), np.ones(20_000)]
    with (
        mock.patch.object(np.linalg, "qr", side_effect=AssertionError),
        mock.patch.object(np.linalg, "cholesky", wraps=np.linalg.cholesky) as cholesky,
    ):
        pca = PCA(3, svd_solver="covariance_eigh").fit(np.split(x, 200))
    assert 1 <= cholesky.call_count <= 3
    assert_accuracy_guarantee(pca, x)


def test_a_pickle_of_few_rows_does_not_contain_them():
    x = np.r_[X[:3] - X[:3].mean(axis=0), np.zeros((1, 12))]
    stored = pickle.loads(pickle.dumps(PCA(2).partial_fit(x))).__getstate__()
    factor = stored["fit"]["stream"]["statistics"]["factor"]
    assert_array_equal(factor, np.triu(factor))
