"""The conformance suite of `Solver`: the guarantee for each solver, backend, dtype and shape."""

import itertools

import numpy as np
import pytest

from pca_xp import PCA
from tests.support.accuracy import (
    SOLVERS,
    assert_accuracy_guarantee,
    center_exactly,
    compute_error_ratios,
)
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

ITERATIVE_SOLVERS = ["randomized", "subspace_iteration"]
SPECTRA = {
    "decaying": None,
    "steep": np.logspace(0, -14, 120),
    "low rank": [3, 2, 1],
    "dominant": np.r_[1e5, np.arange(1, 120) ** -0.5],
    "repeated": np.r_[np.ones(25), 0.3 * np.arange(1, 96) ** -0.5],
    "flat": np.linspace(1, 0.999, 120),
}


@pytest.mark.reference_costs
@pytest.mark.parametrize("solver", SOLVERS[1:])
@pytest.mark.parametrize("shape", [(300, 120), (120, 300)], ids=["tall", "wide"])
def test_each_solver_keeps_the_guarantee_on_each_backend(xp, dtype, shape, solver):
    x = make_matrix_with_spectrum(*shape, 0.6 ** np.arange(120), dtype=dtype)
    x_backend = xp.asarray(x)
    pca = PCA(5, svd_solver=solver).fit(x_backend)
    assert pca.svd_solver_ == solver
    assert_accuracy_guarantee(pca, x, x_backend)
    assert xp.owns(pca.components_)
    assert xp.owns(pca.transform(x_backend))
    assert to_numpy(pca.components_).dtype == dtype
    np.testing.assert_array_equal(to_numpy(x_backend), x)


@pytest.mark.parametrize("shape", [(300, 120), (120, 300)], ids=["tall", "wide"])
@pytest.mark.parametrize("count", [40, None])
def test_refinement_recovers_small_components(xp, dtype, shape, count):
    x = make_matrix_with_spectrum(*shape, SPECTRA["steep"], dtype=dtype)
    assert_accuracy_guarantee(PCA(count).fit(xp.asarray(x)), x, xp.asarray(x))


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(500, 400), (300, 500)], ids=["tall", "wide"])
def test_each_solver_keeps_the_guarantee_on_each_spectrum(dtype, shape, spectrum):
    x = make_matrix_with_spectrum(*shape, SPECTRA[spectrum], dtype=dtype)
    for solver, count in itertools.product(SOLVERS[1:], [1, 30, 0.95, None]):
        assert_accuracy_guarantee(PCA(count, svd_solver=solver).fit(x), x, x)


@pytest.mark.parametrize("solver", SOLVERS[1:])
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("shape", [(300, 120), (120, 300)], ids=["tall", "wide"])
@pytest.mark.usefixtures("small_blocks")
def test_options_apply_across_many_blocks(sparse_xp, dtype, shape, solver, center, standardize):
    x = (
        make_matrix_with_spectrum(*shape, 0.8 ** np.arange(120)) * np.linspace(1, 9, shape[1])
    ).astype(dtype)
    weights = np.random.default_rng(0).integers(0, 4, len(x)) / 2
    pca = PCA(4, svd_solver=solver, center=center, standardize=standardize)
    pca.fit(sparse_xp.asarray(x), sample_weight=weights)
    assert_accuracy_guarantee(pca, x, sparse_xp.asarray(x), weights=weights)


@pytest.mark.usefixtures("small_blocks")
def test_many_blocks_keep_the_guarantee_on_each_backend(xp):
    x = make_matrix_with_spectrum(400, 30, dtype="float32")
    weights = np.arange(400) % 3
    pca = PCA(4, standardize=True).fit(xp.asarray(x), sample_weight=xp.asarray(weights))
    assert_accuracy_guarantee(pca, x, xp.asarray(x), weights=weights)


@pytest.mark.parametrize("name", ["load_digits", "load_breast_cancer", "load_diabetes"])
@pytest.mark.parametrize("count", [10, None])
def test_real_data_keep_the_guarantee(xp, dtype, name, count):
    x = getattr(pytest.importorskip("sklearn.datasets"), name)().data.astype(dtype)
    assert_accuracy_guarantee(PCA(count).fit(xp.asarray(x)), x, xp.asarray(x))


@pytest.mark.reference_costs
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("ratio", [0.3, 0.9, 0.999])
def test_a_variance_ratio_keeps_the_fewest_components_that_exceed_it(solver, ratio):
    x = make_matrix_with_spectrum(400, 300, 0.85 ** np.arange(300))
    variances = np.linalg.svd(center_exactly(x), compute_uv=False) ** 2
    expected = np.searchsorted(np.cumsum(variances) / variances.sum(), ratio) + 1
    pca = PCA(ratio, svd_solver=solver).fit(x)
    assert pca.n_components_ == expected
    assert solver in ("auto", pca.svd_solver_)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("rank", [2, 7, 15])
def test_mle_agrees_with_scikit_learn(solver, rank):
    decomposition = pytest.importorskip("sklearn.decomposition")
    x = make_matrix_with_spectrum(300, 30, np.linspace(3, 0.25, rank), seed=rank)
    x += 0.3 * np.random.default_rng(1).standard_normal(x.shape)
    expected = decomposition.PCA("mle").fit(x).n_components_
    assert PCA("mle", svd_solver=solver).fit(x).n_components_ == expected


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tiny_noise_variance_is_accurate(dtype, solver):
    x = make_matrix_with_spectrum(300, 100, np.r_[1, 0.5, np.full(98, 2e-5)], offset=0, dtype=dtype)
    discarded = np.linalg.svd(center_exactly(x), compute_uv=False)[2:]
    expected = (discarded**2).sum() / 299 / 98
    assert PCA(2, svd_solver=solver).fit(x).noise_variance_ == pytest.approx(expected, rel=1e-3)


@pytest.mark.reference_costs
@pytest.mark.parametrize("solver", ITERATIVE_SOLVERS)
def test_an_iteration_converges_on_a_flat_spectrum(solver):
    x = np.random.default_rng(0).standard_normal((1200, 1000))
    pca = PCA(6, svd_solver=solver).fit(x)
    (attempt,) = pca.fit_report_.attempts
    assert attempt.solver == solver
    assert attempt.iteration_count > 24  # after which Lanczos restarts
    assert_accuracy_guarantee(pca, x)


@pytest.mark.reference_costs
@pytest.mark.parametrize("solver", ITERATIVE_SOLVERS)
def test_tol_stops_an_iteration_earlier(solver):
    x = make_matrix_with_spectrum(600, 500)
    exact, loose = (PCA(5, svd_solver=solver, tol=tol).fit(x) for tol in (0, 1e-2))
    exact_count, loose_count = (p.fit_report_.attempts[0].iteration_count for p in (exact, loose))
    assert loose_count < exact_count
    np.testing.assert_allclose(loose.singular_values_, exact.singular_values_, rtol=1e-2)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("solver", ITERATIVE_SOLVERS)
def test_a_tight_cluster_wider_than_the_block_is_resolved(seed, solver):
    rng = np.random.default_rng(seed)
    spectrum = np.r_[1 + rng.random(30) * 10 ** (-3.5 + seed / 12), np.full(200, 0.02)]
    x = make_matrix_with_spectrum(500, 400, spectrum, dtype="float32", seed=seed)
    assert_accuracy_guarantee(PCA(4, svd_solver=solver).fit(x), x)


@pytest.mark.parametrize("solver", ["covariance_eigh", *ITERATIVE_SOLVERS])
@pytest.mark.parametrize("spike", [18, 24, 30, 33])
def test_a_plateau_at_the_resolution_limit_of_float32_keeps_a_margin(spike, solver):
    spectrum = np.r_[np.full(3, spike), np.linspace(1.02, 1, 390)]
    x = make_matrix_with_spectrum(560, 395, spectrum, dtype="float32", seed=spike)
    error_ratios = compute_error_ratios(PCA(26, svd_solver=solver).fit(x), x)
    assert max(error_ratios.values()) < 0.6  # a margin for the rounding of other processors


@pytest.mark.reference_costs
@pytest.mark.parametrize("n_components", [250, 0.995, None])
@pytest.mark.parametrize("shape", [(1500, 300), (300, 1500)], ids=["tall", "wide"])
def test_rayleigh_ritz_refinement_avoids_float64_refit(shape, n_components):
    x = make_matrix_with_spectrum(*shape, np.arange(1, 301) ** -0.65, dtype="float32")
    pca = PCA(n_components).fit(x)
    assert {attempt.dtype for attempt in pca.fit_report_.attempts} == {"float32"}
    assert_accuracy_guarantee(pca, x, x)
    if n_components == 0.995:
        ratios = np.cumsum(pca.explained_variance_ratio_)
        assert ratios[-2] <= n_components < ratios[-1]
