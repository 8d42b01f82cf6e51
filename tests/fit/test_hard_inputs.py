"""Numerically difficult inputs, on every backend and through every entry point."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA
from tests.support.accuracy import SOLVERS, assert_accuracy_guarantee
from tests.support.entry_points import ENTRY_POINTS
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum, make_six_column_matrix

BASE = make_six_column_matrix()
RNG = np.random.default_rng(0)
F32 = np.float32


def replace_first_row(x, value):
    x = x.copy()
    x[0] = value
    return x


def make_hard_inputs(base):
    """Return variants of `base`, whose deviations are of order 1."""
    (n, d), rng = base.shape, np.random.default_rng(0)
    return {
        **{f"mean {mean:g}": (base + mean).astype(F32) for mean in (1e3, 1e4, 1e6)},
        "latitude and longitude": (base * 1e-3 + np.resize([48.8566, 2.3522], d)).astype(F32),
        "unix timestamps": np.c_[base, 1.7e9 + np.arange(n) * 0.01],
        "nanoseconds": (base * 1e4).astype(np.int64) + 1_700_000_000_000_000_000,
        "constant column": np.c_[base, np.full(n, 2024.1)].astype(F32),
        "zeros": np.zeros((n, d), F32),
        "equal rows": np.tile(base[:1] + 0.1, (n, 1)).astype(F32),
        "one large column": (base * np.r_[np.ones(d - 1), 1e4]).astype(F32),
        "sorted": base[np.argsort(base[:, 0])].astype(F32),
        "drifting": (base + np.linspace(0, 1e4, n)[:, None]).astype(F32),
        "outlier in first row": replace_first_row(base, 1e7).astype(F32),
        "huge": (base * 1e20).astype(F32),
        "tiny": (base * 1e-20).astype(F32),
        "huge float64": base * 1e200,
        "tiny float64": base * 1e-200,
        "huge and tiny columns": (base * np.r_[1e25, 1e-25, np.ones(d - 2)]).astype(F32),
        "one-hot": np.eye(d, dtype=F32)[np.sort(rng.geometric(3 / d, n) % d)],
        "uint8": (base * 10 + 128).clip(0, 255).astype(np.uint8),
        "int8": (base * 10).clip(-128, 127).astype(np.int8),
        "bool": base > 0,
    }


HARD = make_hard_inputs(BASE)
# Its rank exceeds the block of an iterative solver.
FULL_RANK = make_hard_inputs(make_matrix_with_spectrum(240, 96, 9 * 0.9 ** np.arange(96), offset=0))
# Subspace iteration requires a block of independent vectors, and falls back without one.
NUMERICALLY_LOW_RANK = {"zeros", "equal rows", "outlier in first row"}


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", HARD)
def test_accuracy_guarantee_holds_on_each_backend(xp, name, standardize):
    x_backend = xp.asarray(HARD[name])
    assert_accuracy_guarantee(PCA(standardize=standardize).fit(x_backend), HARD[name], x_backend)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", HARD)
def test_accuracy_guarantee_holds_for_each_entry_point(name, entry_point, standardize):
    x = HARD[name]
    assert_accuracy_guarantee(
        ENTRY_POINTS[entry_point](x, standardize=standardize),
        x,
        x,
    )


@pytest.mark.reference_costs
@pytest.mark.parametrize("solver", SOLVERS[1:])
@pytest.mark.parametrize("entry_point", ["fit", "sparse", "dask", "batched"])
@pytest.mark.parametrize("name", HARD)
def test_accuracy_guarantee_holds_for_each_solver(name, entry_point, solver):
    x = FULL_RANK[name]
    pca = ENTRY_POINTS[entry_point](x, n_components=5, svd_solver=solver)
    assert_accuracy_guarantee(pca, x, x)
    if name == "huge and tiny columns":  # which only the Jacobi SVD resolves
        assert pca.svd_solver_ == "full"
    elif solver != "subspace_iteration" or name not in NUMERICALLY_LOW_RANK:
        assert pca.svd_solver_ == solver


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", ["zeros", "equal rows", "constant column"])
def test_constant_columns_have_no_variance(entry_point, name):
    pca = ENTRY_POINTS[entry_point](HARD[name], standardize=True)
    assert to_numpy(pca.explained_variance_)[-1] == pytest.approx(0, abs=1e-12)
    assert to_numpy(pca.explained_variance_ratio_)[-1] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_float32_mean_is_accurate_for_a_million_rows(entry_point):
    x = (make_six_column_matrix(1_000_000)[:, :3] * 0.1 + 100.1).astype(F32)
    pca = ENTRY_POINTS[entry_point](x)
    assert_allclose(to_numpy(pca.mean_), x.mean(axis=0, dtype=np.float64), rtol=1e-7)
    assert_accuracy_guarantee(pca, x)


def test_fit_of_white_noise_is_accurate_and_deterministic(xp):
    x = RNG.standard_normal((2000, 600)).astype(F32)
    x_backend, random_state = xp.asarray(x), np.random.get_state()[1].copy()
    first, second = PCA(10), PCA(10).fit(x_backend)
    assert_array_equal(
        to_numpy(first.fit_transform(x_backend)), to_numpy(second.transform(x_backend))
    )
    assert_accuracy_guarantee(first, x, x_backend)
    assert_array_equal(np.random.get_state()[1], random_state)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("factor", [1e20, 1e-20])
def test_variance_ratios_are_scale_invariant(entry_point, factor):
    ratios = to_numpy(
        ENTRY_POINTS[entry_point](
            (BASE * factor).astype(F32), n_components=3
        ).explained_variance_ratio_
    )
    assert_allclose(ratios, PCA(3).fit(BASE).explained_variance_ratio_, rtol=1e-4)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_null_components_whiten_to_zero(entry_point, dtype):
    x = (BASE[:, :3] @ RNG.standard_normal((3, 6))).astype(dtype)
    scores = ENTRY_POINTS[entry_point](x, whiten=True).transform(x)
    assert_array_equal(scores[:, 3:], 0)
    assert_allclose(scores[:, :3].std(axis=0, ddof=1), 1, rtol=1e-4)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_small_magnitude_data_whiten_to_unit_variance(entry_point):
    x = (BASE * 1e-9).astype(F32)
    assert_allclose(
        ENTRY_POINTS[entry_point](x, whiten=True).transform(x).std(axis=0, ddof=1), 1, rtol=1e-4
    )


def test_mle_finds_rank_with_tied_eigenvalues(xp):
    x = make_matrix_with_spectrum(500, 10, [3, 3, 3, *[1] * 7])
    assert PCA("mle").fit(xp.asarray(x)).n_components_ == 3


def test_score_rejects_only_singular_covariance(xp):
    x = xp.asarray(HARD["constant column"])
    assert np.isfinite(PCA(3).fit(x).score(x))
    for component_count in 6, 7:
        with pytest.raises(ValueError, match=r"only 6 of their 7 dimensions.*constant"):
            PCA(component_count).fit(x).score(x)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_signs_are_deterministic_for_tied_loadings(entry_point, dtype):
    for seed in range(5):
        x = np.random.default_rng(seed).permutation(BASE[:, :2]).astype(dtype)
        assert (
            to_numpy(ENTRY_POINTS[entry_point](x, standardize=True).components_)[:, 0] > 0
        ).all()


def test_fit_discards_previous_state():
    pca = PCA(0.9).partial_fit(BASE)
    assert pca.fit(BASE).n_components_ == 3
    assert pca.fit(BASE * [1e3, 1, 1, 1, 1, 1]).n_components_ == 1
    assert (pca.n_components, pca.n_samples_) == (0.9, 2000)


def make_read_only_copy(x):
    x = x.copy()
    x.flags.writeable = False
    return x


LAYOUTS = {
    "read-only": make_read_only_copy,
    "strided": lambda x: np.repeat(x, 2, axis=1)[::2, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "Fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "float16": lambda x: x.astype(np.float16),
    "uint8": lambda x: (x * 20 + 100).astype(np.uint8),
    "matrix": lambda x: x.view(np.matrix),
    "unmasked": np.ma.masked_array,
}


@pytest.mark.reference_costs
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "solver"),
    [((40_000, 50), "auto"), ((50, 40_000), "auto"), ((2000, 2000), "randomized")],
)
def test_fit_does_not_copy_any_memory_layout(set_block_bytes, layout, shape, solver):
    set_block_bytes(1 << 15)
    x = RNG.standard_normal((shape[0], 5)) @ RNG.standard_normal((5, shape[1])) / 3
    x = LAYOUTS[layout](x.astype(F32))
    PCA(2, svd_solver=solver).fit(x)  # keeps lazy imports out of the measurement
    with pytest.importorskip("threadpoolctl").threadpool_limits(2):
        tracemalloc.start()
        pca = PCA(2, svd_solver=solver).fit(x)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 4 * x.size
    assert pca.transform(x).dtype == (np.float16 if layout == "float16" else F32)
    if solver == "auto":
        assert_accuracy_guarantee(pca, x)


def test_fit_accepts_nested_lists():
    assert_accuracy_guarantee(PCA().fit(BASE.tolist()), BASE, BASE.tolist())


@pytest.mark.reference_costs
def test_very_wide_data_select_gram_eigh():
    x = RNG.standard_normal((103, 207_400), dtype=F32)
    pca = PCA(5).fit(x)
    assert pca.svd_solver_ == "gram_eigh"
    assert_accuracy_guarantee(pca, x)


def test_element_count_may_exceed_int32_range():
    # Sliding windows over one signal give more than 2³¹ elements in 70 MB.
    signal = np.tile(RNG.integers(0, 256, 1000, dtype=np.uint8), 68_000)
    x = np.lib.stride_tricks.sliding_window_view(signal, 32)[:67_200_000]
    assert x.size > 2**31
    weights = np.full(1000, len(x) / 1000)
    assert_accuracy_guarantee(PCA(3).fit(x), x[:1000], weights=weights)
