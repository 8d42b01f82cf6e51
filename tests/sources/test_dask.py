import os
import signal

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import SOLVERS, assert_accuracy_guarantee
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

da = pytest.importorskip("dask.array")
TALL = make_matrix_with_spectrum(900, 40, offset=100)
WIDE = make_matrix_with_spectrum(200, 5000, 0.7 ** np.arange(200))


def make_read_counting_array(x, chunks):
    """Return `x` as a Dask array, and a list that gains one item for each chunk read."""
    reads = []
    return da.from_array(x, chunks).map_blocks(
        lambda chunk: reads.append(1) or chunk, meta=x[:0]
    ), reads


@pytest.mark.parametrize("chunks", [(100, 40), (77, 13), (900, 9), ((0, 1, 0, 899), (40,))])
@pytest.mark.parametrize("solver", SOLVERS)
def test_accuracy_guarantee_holds_for_any_chunking(dtype, chunks, solver):
    x, weights = TALL.astype(dtype), np.arange(900) % 3
    x_dask = da.from_array(x, chunks)
    pca = PCA(3, standardize=True, svd_solver=solver).fit(x_dask, sample_weight=da.asarray(weights))
    assert type(pca.components_) is np.ndarray
    assert_accuracy_guarantee(pca, x, x_dask, weights=weights)


@pytest.mark.parametrize("n_components", [3, None])
def test_tall_data_are_read_once_even_with_unknown_sizes(dtype, n_components):
    x = TALL.astype(dtype)
    x_dask, reads = make_read_counting_array(x, (100, 40))
    row_mask = x[:, 0] > x[0, 0]
    filtered = x_dask[x_dask[:, 0] > x[0, 0]]
    pca = PCA(n_components).fit(filtered)
    scores = pca.transform(filtered)
    assert len(reads) == 9
    assert isinstance(scores, da.Array)
    assert np.isnan(filtered.shape[0])
    assert_accuracy_guarantee(pca, x[row_mask], filtered)


def test_ill_conditioned_fit_is_accurate_and_reads_float32_once():
    x = make_matrix_with_spectrum(900, 40, np.logspace(0, -13, 40))
    assert_accuracy_guarantee(PCA().fit(da.from_array(x, (100, 40))), x)
    x_dask, reads = make_read_counting_array(x.astype("f4"), (100, 40))
    assert_accuracy_guarantee(PCA().fit(x_dask), x.astype("f4"))
    assert len(reads) == 9


@pytest.mark.reference_costs
@pytest.mark.parametrize(
    ("chunks", "operand"), [((50, 5000), "data"), ((200, 1000), "gram"), ((70, 2000), "data")]
)
def test_wide_data_are_read_along_their_chunks(chunks, operand):
    pca = PCA(3).fit(da.from_array(WIDE, chunks))
    assert {attempt.operand for attempt in pca.fit_report_.attempts} == {operand}
    assert_accuracy_guarantee(pca, WIDE)


def test_fit_computes_all_components_of_wide_data_with_unknown_sizes():
    x_dask = da.from_array(WIDE, (50, 5000))
    assert_accuracy_guarantee(PCA().fit(x_dask[x_dask[:, 0] < 1e9]), WIDE)


@pytest.mark.parametrize("solver", ["auto", "randomized", "gram_eigh"])
@pytest.mark.parametrize("chunks", [(100, 40), (300, 15)])
def test_fit_accepts_sparse_chunks(solver, chunks):
    x = np.where(TALL.mean(0) + 0.3 < TALL, TALL, 0)
    x_dask = da.from_array(x, chunks).map_blocks(scipy.sparse.csr_array)
    assert_accuracy_guarantee(PCA(3, svd_solver=solver).fit(x_dask), x, x_dask)


def test_components_have_library_of_chunks(sparse_xp):
    if sparse_xp.name.startswith("torch"):
        pytest.skip("Dask does not support tensor chunks")
    pca = PCA(3).fit(da.from_array(sparse_xp.asarray(TALL), (100, 40)))
    assert sparse_xp.owns(pca.components_)
    assert_accuracy_guarantee(pca, TALL)


def test_each_method_accepts_dask_arrays():
    x_dask, pca = da.from_array(TALL, (100, 17)), PCA(3, whiten=True).fit(TALL)
    for method in pca.score_samples, pca.score, pca.hotelling_t2, pca.reconstruction_error:
        assert_allclose(to_numpy(method(x_dask)), method(TALL))
    reconstructed = pca.inverse_transform(pca.transform(x_dask))
    assert_allclose(reconstructed.compute(), pca.inverse_transform(pca.transform(TALL)))
    assert_allclose(pca_xp.moments(x_dask).covariance, np.cov(TALL.T))
    assert_accuracy_guarantee(PCA(3).partial_fit(x_dask[:450]).partial_fit(x_dask[450:]), TALL)


@pytest.fixture
def x_with_nan():
    x = TALL.copy()
    x[555, 21] = np.nan
    return da.from_array(x, (100, 17))


def test_fit_reports_global_index_of_nan(x_with_nan):
    with pytest.raises(ValueError, match="NaN at row 555, column 21"):
        PCA(3).fit(x_with_nan)


def test_transform_reports_global_row_of_nan(x_with_nan):
    with pytest.raises(ValueError, match="NaN at row 555"):
        PCA(3).fit(TALL).transform(x_with_nan).compute()


def test_fit_rejects_empty_selection(x_with_nan):
    with pytest.raises(ValueError, match="0 sample"):
        PCA(3).fit(x_with_nan[x_with_nan[:, 0] > 1e9])


def test_batched_fit_rejects_dask_array(x_with_nan):
    with pytest.raises(ValueError, match="two dimensions"):
        PCA(3, batched=True).fit(x_with_nan.reshape(9, 100, 40))


def kill_worker_once(chunk, marker_path, block_id=None):
    if block_id == (5, 0) and not marker_path.exists():
        marker_path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return chunk


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_cluster_fit_recovers_from_worker_failure(tmp_path):
    distributed = pytest.importorskip("distributed")
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "local_directory": tmp_path,
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster,
        distributed.Client(cluster),
    ):
        x_dask = da.from_array(TALL, (100, 40))
        assert_accuracy_guarantee(PCA(3).fit(x_dask), TALL, x_dask)
        assert_accuracy_guarantee(PCA(3).fit(da.from_array(WIDE, (50, 5000))), WIDE)
        x_killing_worker = x_dask.map_blocks(kill_worker_once, tmp_path / "killed", meta=TALL[:0])
        assert_accuracy_guarantee(PCA(3).fit(x_killing_worker), TALL)
        assert (tmp_path / "killed").exists()
