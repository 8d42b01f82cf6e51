"""One fit, many uses: truncation, residuals, resumable files and JAX transformations."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA, IncrementalPCA
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.libraries import open_library, to_numpy
from tests.support.matrices import make_matrix_with_spectrum

X = make_matrix_with_spectrum(200, 12, offset=100)


@pytest.mark.parametrize("n_components", [3, 8, 0.6])
def test_truncation_equals_a_smaller_fit(xp, n_components):
    x, options = xp.asarray(X), {"whiten": True, "standardize": True}
    pca = PCA(8, **options).fit(x)
    actual, expected = pca.truncate_components(n_components), PCA(n_components, **options).fit(x)
    assert (pca.n_components_, actual.get_params()) == (8, expected.get_params())
    for name in "components_", "explained_variance_ratio_", "noise_variance_":
        assert_allclose(
            to_numpy(getattr(actual, name)), to_numpy(getattr(expected, name)), atol=1e-9
        )
    assert_allclose(to_numpy(actual.transform(x)), to_numpy(expected.transform(x)), atol=1e-9)


@pytest.mark.parametrize(
    ("n_components", "message"),
    [(4, "up to 3"), (0.99, "Fit more components"), (0, "integer >= 1")],
)
def test_truncation_rejects_more_than_the_fit_has(n_components, message):
    with pytest.raises(ValueError, match=message):
        PCA(3).fit(X).truncate_components(n_components)


@pytest.mark.parametrize("options", [{}, {"standardize": True, "whiten": "zca"}], ids=str)
@pytest.mark.usefixtures("small_blocks")
def test_residuals_are_the_data_minus_their_reconstruction(xp, options):
    pca = PCA(3, **options).fit(X)
    residuals = pca.compute_residuals(xp.asarray(X.reshape(4, 50, 12)))
    assert xp.owns(residuals)
    expected = X - pca.inverse_transform(pca.transform(X))
    assert_allclose(to_numpy(residuals).reshape(X.shape), expected, atol=1e-11)


@pytest.mark.parametrize("split_index", [0, 1, 150])
def test_a_saved_stream_resumes(xp, dtype, split_index, tmp_path):
    x = X.astype(dtype)
    first, rest = xp.asarray(x[:split_index]), xp.asarray(x[split_index:])
    PCA(3, standardize=True).partial_fit(first).save(tmp_path / "stream", resumable=True)
    resumed = pca_xp.load(tmp_path / "stream", like=first).partial_fit(rest)
    assert xp.owns(resumed.components_)
    assert (resumed.n_samples_, to_numpy(resumed.components_).dtype) == (200, dtype)
    assert_accuracy_guarantee(resumed, x)


def test_saved_moments_merge(xp, tmp_path):
    x = X * 1e150
    for index, rows in enumerate(np.split(x, [0, 70])):
        pca_xp.moments(rows).save(tmp_path / str(index))
    total = sum(pca_xp.load_moments(path, like=xp.asarray(X)) for path in tmp_path.iterdir())
    assert xp.owns(total.mean)
    assert_accuracy_guarantee(PCA().fit(total), x)


def test_each_loader_rejects_the_other_format(tmp_path):
    pca_xp.moments(X).save(tmp_path / "moments")
    PCA().fit(X).save(tmp_path / "model")
    with pytest.raises(ValueError, match="not a saved PCA"):
        pca_xp.load(tmp_path / "moments")
    with pytest.raises(ValueError, match="not saved Moments"):
        pca_xp.load_moments(tmp_path / "model")
    with pytest.raises(ValueError, match="requires a stream"):
        PCA().fit(X).save(tmp_path / "stream", resumable=True)


def test_incremental_pca_continues_after_fit(xp):
    pca = IncrementalPCA(3, batch_size=10).fit(xp.asarray(X[:50])).partial_fit(xp.asarray(X[50:]))
    assert (pca.n_samples_seen_, pca.batch_size_) == (200, 10)
    assert_allclose(to_numpy(pca.var_), X.var(axis=0))
    assert_allclose(to_numpy(pca.components_), PCA(3).fit(X).components_, atol=1e-9)


@pytest.mark.parametrize("library_name", ["numpy", "jax"])
def test_a_fitted_estimator_is_a_pytree(library_name):
    jax = pytest.importorskip("jax")
    x = open_library("jax").asarray(X)
    pca = PCA(3, whiten=True, standardize=True).fit(open_library(library_name).asarray(X))
    expected, transform = to_numpy(pca.transform(x)), PCA.transform
    assert_allclose(jax.jit(transform)(pca, x), expected, atol=1e-11)
    assert_allclose(jax.vmap(pca.transform)(x), expected, atol=1e-11)
    assert_allclose(jax.device_put(pca).transform(x), expected, atol=1e-11)
    assert_allclose(jax.jit(PCA.compute_residuals)(pca, x), pca.compute_residuals(X), atol=1e-11)
    assert_allclose(jax.jit(lambda pca: pca.explained_variance_)(pca), pca.explained_variance_)
    other = PCA(3, whiten=True, standardize=True).fit(open_library(library_name).asarray(X**2))
    stacked = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), pca, other)
    assert_allclose(jax.vmap(transform, (0, None))(stacked, x)[1], other.transform(x), atol=1e-9)
    gradient = jax.grad(lambda row, pca: pca.transform(row)[0])(x[0], pca)
    assert_allclose(gradient, pca.components_[0] / pca.scale_ / pca.explained_variance_[0] ** 0.5)


def test_a_fit_does_not_import_the_compiler():
    pytest.importorskip("torch")
    program = (
        "import sys, torch, pca_xp.nn; x = torch.randn(900, 300); pca_xp.PCA(3).fit_transform(x);"
        "pca_xp.nn.PCA(300, 3).fit(x)(x); assert 'torch._dynamo' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
