"""`FastICA` on simulated sources, whose mixing matrix is known."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pca_xp
from pca_xp import FastICA
from pca_xp._backends.registry import override_backend
from pca_xp._wine import load_wine
from tests.support.backend_variants import create_rounding_backend
from tests.support.counters import count_operations
from tests.support.libraries import to_numpy
from tests.support.mixtures import compute_amari_distance, simulate_mixture

X, MIXING = simulate_mixture(10_000, 4)
MAX_AMARI_DISTANCE = 0.02  # the sampling error is about n^(−1/2)


@pytest.mark.parametrize("fun", ["logcosh", "exp", "cube"])
@pytest.mark.parametrize("kind", ["sub", "super", "both"])
@pytest.mark.parametrize("mean", [0, 1e5])
def test_sources_are_recovered(fun, kind, dtype, mean):
    x, mixing = simulate_mixture(20_000, 6, kind)
    ica = FastICA(fun=fun).fit((x + mean).astype(dtype))
    assert compute_amari_distance(ica.components_ @ mixing) < MAX_AMARI_DISTANCE


def test_every_library_gives_the_same_fit(xp, dtype):
    x, expected = xp.asarray(X.astype(dtype)), FastICA().fit(X)
    ica = FastICA().fit(x)
    sources = ica.transform(x)
    for name in "components_", "mixing_", "whitening_", "mean_":
        values = getattr(ica, name)
        assert xp.owns(values)
        assert values.dtype == x.dtype
        assert_allclose(to_numpy(values), getattr(expected, name), atol=1e-4)
    assert_allclose(to_numpy(sources), expected.transform(X), atol=1e-3)
    assert_allclose(to_numpy(ica.inverse_transform(sources)), X, atol=1e-4)


@pytest.mark.parametrize("fun", ["logcosh", "exp", "cube"])
def test_the_fixed_point_is_that_of_sklearn(fun):
    peer_class = pytest.importorskip("sklearn.decomposition").FastICA
    peer = peer_class(fun=fun, tol=1e-14, random_state=0).fit(X)
    assert (
        compute_amari_distance(FastICA(fun=fun, tol=1e-14).fit(X).components_ @ peer.mixing_) < 1e-5
    )


def test_sources_are_white_ordered_and_oriented():
    x = X @ np.random.default_rng(0).standard_normal((4, 7)) + 5
    ica = FastICA().fit(x)
    sources, components = ica.transform(x), ica.components_
    assert ica.n_components_ == 4  # the rank
    assert_allclose(np.cov(sources.T), np.eye(4), atol=1e-9)
    assert_allclose(sources, (x - ica.mean_) @ components.T, atol=1e-9)
    assert_allclose(ica.mixing_, np.linalg.pinv(components), atol=1e-9)
    assert (np.diff(np.linalg.norm(ica.mixing_, axis=0)) < 0).all()
    assert (components.max(axis=1) > -components.min(axis=1)).all()
    assert_array_equal(FastICA().fit(x).components_, components)
    first, second = (FastICA(tol=1e-14, random_state=seed).fit(x) for seed in (1, 2))
    assert_allclose(first.components_, second.components_, atol=1e-5)


@pytest.mark.parametrize("source_count", [2, 3])
def test_a_saddle_point_is_not_convergence(source_count):
    x, mixing = simulate_mixture(5000, source_count, "sub")
    for seed in range(200):
        unmixing = FastICA(random_state=seed).fit(x).components_
        assert compute_amari_distance(unmixing @ mixing) < 0.05


def test_graded_columns_are_separated(dtype):
    scales = np.logspace(-6, 6, 4)
    ica = FastICA().fit(x := (X * scales).astype(dtype))
    assert compute_amari_distance(ica.components_ * scales @ MIXING) < MAX_AMARI_DISTANCE
    assert_allclose(np.cov(ica.transform(x).T), np.eye(4), atol=1e-3)


def test_the_iteration_converges_beside_gaussian_sources():
    x = np.c_[X, np.random.default_rng(1).standard_normal((len(X), 6))]
    correlations = np.corrcoef(FastICA().fit_transform(x).T, np.linalg.solve(MIXING, X.T))
    assert abs(correlations[:10, 10:]).max(axis=0).min() > 0.99
    assert FastICA().fit(load_wine().data).n_iter_ < 100


def test_a_sample_saves_passes_without_changing_the_result(monkeypatch):
    x, _ = simulate_mixture(60_000, 4)
    ica = FastICA(tol=1e-12).fit(x)
    assert ica.fit_report_.attempts[-2].solver == "fastica_sample"
    monkeypatch.setattr("pca_xp._fit.ica._MIN_SAMPLE_ROWS", len(x))
    expected = FastICA(tol=1e-12).fit(x)
    assert ica.n_iter_ < expected.n_iter_
    assert_allclose(ica.components_, expected.components_, atol=1e-6)


@pytest.mark.parametrize("copy_count", [1, 8])  # the larger fit starts on a sample
def test_weights_and_batches_give_the_same_fit(copy_count):
    x = np.tile(X, (copy_count, 1))
    weights = np.arange(len(x)) % 3
    repeated, x[weights == 0] = np.repeat(x, weights, axis=0), 1e120
    expected = FastICA(fun="cube", tol=1e-14).fit(repeated).components_
    for data, sample_weight in (x, weights), ([x[:0], *np.array_split(repeated, 7)], None):
        ica = FastICA(fun="cube", tol=1e-14).fit(data, sample_weight=sample_weight)
        assert_allclose(ica.components_, expected, atol=1e-6)


def test_the_scale_of_the_weights_does_not_change_the_separation():
    x, _ = simulate_mixture(60_000, 4)
    weighted = FastICA(tol=1e-14).fit(x, sample_weight=np.full(len(x), 2 / len(x)))
    assert compute_amari_distance(weighted.components_ @ FastICA(tol=1e-14).fit(x).mixing_) < 1e-6


def test_the_scores_are_the_only_large_temporary(set_block_bytes):
    set_block_bytes(1 << 18)
    x, _ = simulate_mixture(400_000, 8)
    FastICA().fit(x[:1000])  # which imports modules
    tracemalloc.start()
    try:
        FastICA().fit(x)
        assert tracemalloc.get_traced_memory()[1] < 1.4 * x.nbytes
    finally:
        tracemalloc.stop()


def test_an_iteration_reads_from_a_gpu_once(set_block_bytes):
    x = pytest.importorskip("torch").tensor(X).float()

    def count_reads(max_iter):
        def fit_model():
            with pytest.raises(np.linalg.LinAlgError):
                FastICA(tol=0, max_iter=max_iter).fit(x.split(3000))

        return len(count_operations(fit_model).read_sizes)

    with override_backend(create_rounding_backend()):
        count_reads(1)  # the first use verifies the kernels
        assert count_reads(21) - count_reads(1) == 20


class ShrinkingBatches:
    row_count = 1000

    def __iter__(self):
        self.row_count -= 1
        yield X[: self.row_count]


@pytest.mark.parametrize(
    ("x", "parameters", "message"),
    [
        (np.c_[X, X[:, 0] - X[:, 1]], {"n_components": 5}, "rank 4.*n_components <= 4"),
        (np.c_[X, X[:, 0] / 3].astype("f4"), {"n_components": 5}, "rank 4"),
        (np.ones((9, 3)), {}, "rank 0"),
        (X, {"n_components": 5}, "exceeds n_features=4"),
        (X, {"n_components": 0.5}, "n_components must be an integer"),
        (X, {"fun": "tanh"}, "one of logcosh, exp, cube; got 'tanh'"),
        (X, {"tol": -1}, "tol must be"),
        (X, {"max_iter": 0}, "max_iter must be"),
        (X, {"max_iter": 1}, "did not converge in max_iter=1.*Increase max_iter"),
        (pca_xp.moments(X), {}, "Pass the rows"),
        (iter([X]), {}, r"Pass list\(X\)"),
        (ShrinkingBatches(), {}, "must not change"),
    ],
)
def test_invalid_input_raises_and_keeps_the_earlier_fit(x, parameters, message):
    ica = FastICA().fit(X[:500, :2])
    with pytest.raises(ValueError, match=message):
        ica.set_params(**parameters).fit(x)
    assert ica.components_.shape == (2, 2)
