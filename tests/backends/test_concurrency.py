"""Threads, forks and interrupts."""

import _thread
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from pca_xp import PCA
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.threads import limit_blas_to_one_thread
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.matrices import make_matrix_with_spectrum

pytestmark = pytest.mark.usefixtures("small_blocks")
X = make_matrix_with_spectrum(4000, 40, dtype="f4")
ignore_fork_warning = pytest.mark.filterwarnings(
    "ignore:.*fork.*"
)  # JAX and Python 3.12 warn about any fork


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_concurrent_fits_are_accurate_and_restore_settings(sparse_xp):
    torch = pytest.importorskip("torch")
    shared_pca = PCA(3).fit(X)

    def fit_and_verify(seed):
        x = make_matrix_with_spectrum(
            1000 + 300 * seed, 60, 0.7 ** np.arange(60), dtype="f4", seed=seed
        )
        pca = PCA(3, svd_solver=["auto", "randomized"][seed % 2]).fit(sparse_xp.asarray(x))
        assert_accuracy_guarantee(pca, x, sparse_xp.asarray(x))
        assert_accuracy_guarantee(shared_pca, X, sparse_xp.asarray(X))

    original_counts, matmul_settings = get_blas_thread_counts(), torch.backends.mkldnn.matmul
    matmul_settings.fp32_precision = "bf16"
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fit_and_verify, range(16)))
            assert (
                get_blas_thread_counts() == original_counts
            )  # while the pool's threads are still alive
        assert matmul_settings.fp32_precision == "bf16"
    finally:
        matmul_settings.fp32_precision = "none"


def test_last_limit_to_exit_restores_blas_threads():
    original_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        limits = [(pool, limit_blas_to_one_thread()) for pool in (first, second)]
        for pool, limit in limits:
            pool.submit(limit.__enter__).result()
        for pool, limit in limits:
            assert pool.submit(get_blas_thread_counts).result() == [1] * len(original_counts)
            pool.submit(limit.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == original_counts


def test_fit_respects_and_preserves_user_thread_limit():
    with threadpool_limits(1):
        assert NUMPY_BACKEND.executor.reduce_blocks(
            lambda _: {threading.get_ident()}, range(9), set.union
        ) == {threading.get_ident()}
        PCA(3).fit(X)
        assert set(get_blas_thread_counts()) == {1}


def fit_in_child(_):
    return PCA(3).fit(X), get_blas_thread_counts()


@ignore_fork_warning
def test_fork_during_fit_restores_blas_threads_in_child():
    original_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as executor:
        executor.submit((limit := limit_blas_to_one_thread()).__enter__).result()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pca, child_counts = pool.apply_async(fit_in_child, [0]).get(60)
        executor.submit(limit.__exit__, None, None, None).result()
    assert_accuracy_guarantee(pca, X)
    assert child_counts == original_counts


@ignore_fork_warning
def test_fit_runs_in_data_loader_worker():
    torch = pytest.importorskip("torch")
    expected = PCA(3).fit_transform(torch.tensor(X))

    def compute_scores(batch):
        return PCA(3).fit_transform(batch[0]), PCA(3).fit_transform(batch[0].numpy())

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (results,) = torch.utils.data.DataLoader(
        [torch.tensor(X)], collate_fn=compute_scores, **options
    )
    for result in results:
        np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.usefixtures("default_sigint_handler")
def test_keyboard_interrupt_cancels_fit_and_keeps_previous_fit():
    pca, original_counts = PCA(3).fit(X), get_blas_thread_counts()
    expected = pca.transform(X)
    x_large = np.broadcast_to(X[:1], (20_000_000, 40))  # hundreds of thousands of blocks
    calls, compute_gram_matrix = [], NUMPY_BACKEND.linalg.compute_gram_matrix

    def interrupt_on_twentieth_call(block):
        calls.append(1)
        if len(calls) == 20:
            _thread.interrupt_main()
        return compute_gram_matrix(block)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NUMPY_BACKEND.linalg, "compute_gram_matrix", interrupt_on_twentieth_call)
        with pytest.raises(KeyboardInterrupt):
            pca.fit(x_large)
    assert len(calls) < 10_000
    assert_array_equal(pca.transform(X), expected)
    assert get_blas_thread_counts() == original_counts


def test_an_interrupt_in_any_call_of_partial_fit_leaves_no_lock_or_error_state():
    x, error_state = np.random.default_rng(0).standard_normal((20, 4)), np.geterr()

    def interrupt_call(pca, call_index):
        call_indices = itertools.count()

        def trace_call(frame, *_):
            if next(call_indices) == call_index:
                raise KeyboardInterrupt

        original = sys.gettrace()
        sys.settrace(trace_call)
        try:
            pca.partial_fit(x)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(original)
        return False

    pca, call_index = PCA(2).partial_fit(x), 0
    with ThreadPoolExecutor(1) as pool:
        while interrupt_call(pca, call_index):
            assert np.geterr() == error_state
            assert pool.submit(pca.partial_fit, x).result(timeout=30).n_samples_ % 20 == 0
            call_index += 1
    assert call_index > 20
