import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA
from tests.support.accuracy import SOLVERS, assert_accuracy_guarantee
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum


def make_word_counts(row_count, feature_count, dtype="f8"):
    """Return word counts from four topics, with a few frequent words and one zero column."""
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.2, 20, (4, feature_count)) / np.arange(1, feature_count + 1)
    rates[:, 7] = 0
    return scipy.sparse.csr_array(rng.poisson(rates[rng.integers(0, 4, row_count)]).astype(dtype))


@pytest.mark.reference_costs
@pytest.mark.parametrize("solver", SOLVERS[1:])
@pytest.mark.parametrize("shape", [(400, 250), (250, 400)])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
def test_sparse_fit_equals_dense_fit(sparse_xp, set_block_bytes, dtype, shape, solver, options):
    set_block_bytes(1 << 15)
    x, weights = make_word_counts(*shape, dtype), np.arange(shape[0]) % 3
    x_sparse = sparse_xp.to_sparse(x)
    pca = PCA(3, svd_solver=solver, **options).fit(x_sparse, sample_weight=weights)
    assert pca.svd_solver_ == solver
    assert sparse_xp.owns(pca.transform(x_sparse))
    assert_accuracy_guarantee(pca, x.toarray(), x_sparse, weights=weights)


@pytest.mark.parametrize("container", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil"])
@pytest.mark.parametrize("stored_dtype", ["f4", "i8", "u1", "bool"])
def test_fit_accepts_each_scipy_format(container, layout, stored_dtype):
    x = getattr(scipy.sparse, f"{layout}_{container}")(make_word_counts(90, 60, stored_dtype))
    assert_accuracy_guarantee(PCA(3).fit(x), x.toarray(), x)


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")
@pytest.mark.parametrize("layout", ["to_sparse_csr", "to_sparse_csc", "to_sparse_coo"])
def test_fit_accepts_each_torch_layout_without_gradients(torch_xp, layout):
    x = make_word_counts(90, 60, "f4").toarray()
    x_sparse = getattr(torch_xp.asarray(x), layout)()
    assert_accuracy_guarantee(PCA(3).fit(x_sparse), x, x_sparse)
    with pytest.raises(ValueError, match="only dense input is differentiable"):
        PCA(3).fit(x_sparse.requires_grad_())


def test_duplicate_entries_are_summed_without_modifying_input():
    x = scipy.sparse.csr_array(([1.0, 2, 3, 4, 5], [1, 1, 0, 2, 0], [0, 3, 4, 5]))
    assert_accuracy_guarantee(PCA(2, standardize=True, svd_solver="gram_eigh").fit(x), x.toarray())
    assert_array_equal(x.data, [1, 2, 3, 4, 5])


def test_each_method_accepts_sparse_rows(sparse_xp):
    x = make_word_counts(90, 60)
    pca = PCA(3, whiten="zca").fit(x)
    for method in pca.transform, pca.score_samples, pca.hotelling_t2, pca.reconstruction_error:
        assert_allclose(to_numpy(method(sparse_xp.to_sparse(x))), method(x.toarray()), atol=1e-10)


def test_error_locates_nan(sparse_xp):
    x = make_word_counts(90, 60).toarray()
    x[33, 5] = np.nan
    with pytest.raises(ValueError, match="NaN at row 33, column 5"):
        PCA(3, svd_solver="randomized").fit(sparse_xp.to_sparse(scipy.sparse.csr_array(x)))


@pytest.mark.reference_costs
def test_fit_does_not_densify_large_matrix():
    rng = np.random.default_rng(0)
    size, nonzero_count = 100_000, 300_000
    coordinates = (
        rng.integers(0, size, nonzero_count),
        (rng.pareto(0.5, nonzero_count) % size).astype(int),
    )
    x = scipy.sparse.coo_array(
        (rng.random(nonzero_count, dtype="f4"), coordinates), shape=(size, size)
    )
    tracemalloc.start()
    pca = PCA(3)
    scores = pca.fit_transform(x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6
    assert_allclose(scores.var(axis=0, ddof=1, dtype="f8"), pca.explained_variance_, rtol=2e-4)


def test_accuracy_guarantee_holds_for_long_rows_of_repeated_values():
    rng = np.random.default_rng(0)
    x = ((rng.random((40, 1)) < 0.3) * rng.choice([0.1, 0.7, 1.3], 40_000)).astype("f4")
    x_sparse = scipy.sparse.csr_array(x)
    assert_accuracy_guarantee(PCA(3).fit(x_sparse), x, x_sparse)


def test_accuracy_guarantee_holds_for_null_component_with_large_mean():
    x = make_matrix_with_spectrum(300, 200, [3, 2, 1], offset=0, dtype="f4")
    x[:, 0] = 1000 + (x[:, 0] > 0) * 6e-4
    pca = PCA(8, standardize=True, svd_solver="randomized")
    assert_accuracy_guarantee(pca.fit(scipy.sparse.csr_array(x)), x)


@pytest.mark.reference_costs
def test_noise_in_few_columns_is_not_iterated_on():
    x = scipy.sparse.random_array((10_000, 1000), density=0.09, dtype="f4", rng=0)
    attempts = PCA(50, standardize=True).fit(x).fit_report_.attempts
    assert {attempt.operand for attempt in attempts} == {"covariance"}
