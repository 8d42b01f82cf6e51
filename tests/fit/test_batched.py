import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import SOLVERS, assert_accuracy_guarantee
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum


def make_mixed_scale_batch(row_count, feature_count, dtype):
    matrices = [
        make_matrix_with_spectrum(row_count, feature_count, 0.7 ** np.arange(60), seed=seed)
        for seed in range(3)
    ]
    matrices += [matrices[0] + 1e4, matrices[1] * 1e-15, matrices[2] * 1e15]
    return np.reshape(matrices, (2, 3, row_count, feature_count)).astype(dtype)


@pytest.mark.parametrize("solver", SOLVERS[1:])
@pytest.mark.parametrize("shape", [(90, 70), (70, 90)])
def test_accuracy_guarantee_holds_for_each_matrix(xp, dtype, shape, solver):
    x = make_mixed_scale_batch(*shape, dtype)
    pca = PCA(3, batched=True, svd_solver=solver).fit(xp.asarray(x))
    assert xp.owns(pca.components_)
    for index in np.ndindex(2, 3):
        assert_accuracy_guarantee(pca, x[index], xp.asarray(x), index=index)


@pytest.mark.parametrize("shape", [(30, 12), (12, 30)])
@pytest.mark.usefixtures("small_blocks")
def test_batched_fit_handles_matrices_of_different_rank(sparse_xp, dtype, shape):
    spectra = [None, [1, 1], np.logspace(0, -13, 12), [0]] * 2
    x = np.stack([make_matrix_with_spectrum(*shape, spectrum, dtype=dtype) for spectrum in spectra])
    pca = PCA(batched=True).fit(sparse_xp.asarray(x))
    for index, matrix in enumerate(x):
        assert_accuracy_guarantee(pca, matrix, sparse_xp.asarray(x), index=index)


def test_batched_results_equal_separate_fits(xp):
    x, weights = make_mixed_scale_batch(40, 6, "f8")[0], np.arange(40) % 3
    options = {"n_components": 2, "standardize": True, "whiten": True}
    x_backend = xp.asarray(x)
    pca = PCA(batched=True, **options).fit(x_backend, sample_weight=weights)
    for index, matrix in enumerate(x):
        reference = PCA(**options).fit(matrix, sample_weight=weights)
        for name in "transform", "score_samples", "score", "hotelling_t2", "reconstruction_error":
            assert_allclose(
                to_numpy(getattr(pca, name)(x_backend))[index], getattr(reference, name)(matrix)
            )
        for name in "mean_", "scale_", "loadings_", "noise_variance_", "explained_variance_ratio_":
            assert_allclose(to_numpy(getattr(pca, name))[index], getattr(reference, name))
        assert_allclose(to_numpy(pca.get_precision())[index], reference.get_precision())
        reconstructed = to_numpy(pca.inverse_transform(pca.transform(x_backend)))[index]
        assert_allclose(reconstructed, reference.inverse_transform(reference.transform(matrix)))


def test_batch_size_may_exceed_batched_solver_limit(xp):
    x = np.random.default_rng(0).standard_normal((40_000, 5, 2))
    expected = np.linalg.svd(x - x.mean(1, keepdims=True), compute_uv=False)
    assert_allclose(to_numpy(PCA(batched=True).fit(xp.asarray(x)).singular_values_), expected)


@pytest.fixture
def batch(small_blocks):
    return make_mixed_scale_batch(40, 30, "f8")


@pytest.mark.parametrize("n_components", [0.9, "mle"])
def test_batched_fit_rejects_data_dependent_n_components(batch, n_components):
    with pytest.raises(ValueError, match="different number of components"):
        PCA(n_components, batched=True).fit(batch)


def test_batched_transform_rejects_other_batch_shape(batch):
    with pytest.raises(ValueError, match="same leading axes"):
        PCA(2, batched=True).fit(batch).transform(batch[0])


def test_batched_fit_rejects_sparse_input(batch):
    with pytest.raises(ValueError, match="dense array"):
        PCA(2, batched=True).fit(scipy.sparse.csr_array(batch[0, 0]))


@pytest.mark.parametrize("shape", [(30, 6), (8, 20)])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.usefixtures("small_blocks")
def test_each_matrix_has_its_own_weights_and_padding(xp, dtype, shape, standardize, tmp_path):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((2, 5, *shape)) + 1e3).astype(dtype)
    lengths = rng.integers(4, shape[0] + 1, (2, 5, 1))
    weights = (np.arange(shape[0])[::-1] < lengths) * rng.integers(1, 4, x.shape[:-1])
    padded = np.where(weights[..., None] > 0, x, np.nan)
    pca = PCA(3, batched=True, standardize=standardize)
    scores = pca.fit_transform(xp.asarray(padded), sample_weight=xp.asarray(weights))
    assert np.isfinite(to_numpy(scores)).all()
    pca.save(tmp_path / "model")
    for fitted in pca, pca_xp.load(tmp_path / "model"):
        np.testing.assert_array_equal(fitted.n_samples_, weights.sum(axis=-1))
        for index in np.ndindex(2, 5):
            rows = np.repeat(x[index], weights[index], axis=0)
            assert_accuracy_guarantee(fitted, rows, index=index)
            expected = PCA(3, standardize=standardize).fit(rows).explained_variance_
            np.testing.assert_allclose(to_numpy(fitted.explained_variance_)[index], expected, 1e-3)


def test_batched_fit_rejects_invalid_weights(batch):
    weights = np.ones((2, 3, 40))
    with pytest.raises(ValueError, match=r"shape \(40,\) or \(2, 3, 40\)"):
        PCA(2, batched=True).fit(batch, sample_weight=weights[0])
    weights[1, 2] = 0
    with pytest.raises(ValueError, match=r"sample_weight\[1, 2\] sums to 0"):
        PCA(2, batched=True).fit(batch, sample_weight=weights)


def test_summary_rejects_batched_fit(batch):
    with pytest.raises(ValueError, match="batched"):
        PCA(2, batched=True).fit(batch).summary()


def test_nan_error_includes_batch_index(batch):
    batch[1, 2, 5, 7] = np.nan
    with pytest.raises(ValueError, match=r"row 5, column 7 of matrix \[1, 2\]"):
        PCA(2, batched=True).fit(batch)
