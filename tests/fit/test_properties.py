"""Property-based tests. PCA_XP_EXAMPLES sets the number of examples for each test."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import SOLVERS, TOLERANCES, assert_accuracy_guarantee
from tests.support.libraries import FAST_KERNEL_LIBRARIES, open_library, to_numpy
from tests.support.matrices import make_matrix_with_spectrum

pytest.importorskip("hypothesis")
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

property_settings = settings(
    max_examples=int(os.environ.get("PCA_XP_EXAMPLES", 120)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
seeds = st.integers(0, 2**32 - 1)
sizes = st.integers(2, 12) | st.integers(40, 160)


@st.composite
def matrices(draw):
    row_count, feature_count, seed = draw(sizes), draw(sizes | st.just(1)), draw(seeds)
    rng, dtype = np.random.default_rng(seed), draw(st.sampled_from(["float32", "float64"]))
    indices = np.arange(min(row_count, feature_count))
    spectrum = {
        "power": (indices + 1.0) ** -rng.uniform(0, 3),
        "geometric": 10.0 ** -(indices * 10 ** rng.uniform(-3, 0.5)).clip(0, 30),
        "plateaus": np.sort(rng.choice(10.0 ** rng.uniform(-9, 0, 3), len(indices)))[::-1],
        "near ties": 1 + np.sort(rng.random(len(indices)))[::-1] * 10 ** rng.uniform(-9, -1),
        "low rank": rng.random(len(indices))[: rng.integers(1, 6)],
    }[draw(st.sampled_from(["power", "geometric", "plateaus", "near ties", "low rank"]))]
    x = make_matrix_with_spectrum(row_count, feature_count, spectrum, offset=0, seed=seed)
    match draw(st.sampled_from(["plain", "graded", "counts", "constant", "repeated rows"])):
        case "graded":
            x *= 10 ** rng.uniform(-4, 4, feature_count)
        case "counts":
            x = (x / np.abs(x).max() * 3).round().clip(0)
        case "constant":
            x[:, rng.random(feature_count) < 0.3] = 0.1
        case "repeated rows":
            x = x[np.sort(rng.integers(0, max(row_count // 4, 2), row_count))]
    x += draw(st.sampled_from([0, 0, 1, 1e3, 1e6])) * rng.standard_normal(feature_count)
    return (x * 10.0 ** draw(st.sampled_from([0, 0, 0, -18, -6, 6, 18]))).astype(dtype)


@st.composite
def problems(draw, solvers=SOLVERS):
    x = draw(matrices())
    component_counts = st.integers(1, min(x.shape)) | st.integers(1, min(*x.shape, 12))
    options = {
        "n_components": draw(component_counts | st.none() | st.sampled_from([0.5, 0.99, 0.999999])),
        "center": draw(st.sampled_from([True, True, True, False])),
        "standardize": draw(st.booleans()),
        "svd_solver": draw(st.sampled_from(solvers)),
    }
    return x, options


@property_settings
@given(problems())
def test_accuracy_guarantee_holds(problem):
    x, options = problem
    assert_accuracy_guarantee(PCA(**options).fit(x), x, x)


@property_settings
@given(problems(), seeds, st.integers(-20, 20))
def test_fit_is_invariant_to_row_order_and_scale(problem, seed, exponent):
    x, options = problem
    scaled = x * x.dtype.type(2.0**exponent)  # a power of two scales exactly
    assert_accuracy_guarantee(
        PCA(**options).fit(np.random.default_rng(seed).permutation(scaled)), scaled
    )


@property_settings
@given(problems(), st.integers(0, 2**22))
def test_fit_is_shift_invariant(problem, shift):
    x, options = problem
    integer_valued = (
        x / (np.abs(x).max() or 1) * 1000
    ).round()  # so that adding the shift is exact
    assert_accuracy_guarantee(
        PCA(**{**options, "center": True}).fit(integer_valued + shift), integer_valued
    )


@property_settings
@given(problems(["auto"]), st.lists(st.integers(0, 160), max_size=6), st.booleans())
def test_any_split_of_a_stream_equals_one_fit(problem, split_indices, use_moments):
    x, options = problem
    pca, batches = PCA(**options), np.split(x, sorted(split_indices))[::-1]
    if use_moments:
        pca.fit(sum(map(pca_xp.moments, batches)))
    else:
        for batch in batches:
            pca.partial_fit(batch)
    assert_accuracy_guarantee(pca, x, x)


@property_settings
@given(problems(), seeds)
def test_integer_weights_equal_repeated_rows(problem, seed):
    x, options = problem
    weights = np.random.default_rng(seed).integers(0, 4, len(x))
    weights[:2] = 1
    if isinstance(options["n_components"], int):
        options["n_components"] = min(options["n_components"], np.count_nonzero(weights))
    assert_accuracy_guarantee(
        PCA(**options).fit(x, sample_weight=weights), np.repeat(x, weights, axis=0)
    )


@property_settings
@given(problems(), seeds, st.sampled_from([0.03, 0.3, 1]))
def test_sparse_fit_equals_dense_fit(problem, seed, density):
    x, options = problem
    x = x * (np.random.default_rng(seed).random(x.shape) < density)
    x_backend = scipy.sparse.csr_array(x)
    assert_accuracy_guarantee(PCA(**options).fit(x_backend), x, x_backend)


@property_settings
@given(problems(), st.sampled_from(["torch", "strict"]))
def test_solvers_and_backends_agree(problem, library_name):
    pytest.importorskip({"strict": "array_api_strict"}.get(library_name, library_name))
    x, options = problem
    x_backend = open_library(library_name).asarray(x)
    pca = PCA(**options).fit(x_backend)
    assert_accuracy_guarantee(pca, x, x_backend)
    options.update(n_components=pca.n_components_, svd_solver="full")
    expected = PCA(**options).fit(x).singular_values_
    rtol, floor = TOLERANCES[x.dtype.name]
    assert_allclose(to_numpy(pca.singular_values_), expected, 2 * rtol, 2 * floor * expected[0])


@property_settings
@given(problems(["auto"]), st.sampled_from([False, True, "zca"]))
def test_save_and_load_round_trip_exactly(problem, whiten):
    x, options = problem
    pca = PCA(whiten=whiten, **options).fit(x)
    with tempfile.TemporaryDirectory() as directory:
        pca.save(Path(directory, "model"))
        loaded = pca_xp.load(Path(directory, "model"))
    assert loaded.get_params() == pca.get_params()
    for name in "components_", "singular_values_", "mean_", "scale_", "explained_variance_ratio_":
        assert_array_equal(getattr(loaded, name), getattr(pca, name))
    assert_array_equal(loaded.transform(x), pca.transform(x))


@pytest.mark.reference_costs
@pytest.mark.parametrize("name", FAST_KERNEL_LIBRARIES)
@settings(property_settings, max_examples=property_settings.max_examples // 2)
@given(problems(["auto", "subspace_iteration", "randomized"]), st.booleans())
def test_the_cuda_path_keeps_the_guarantee(name, problem, is_stream):
    try:
        library = open_library(name)
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"{name}: {error}")
    x, options = problem
    x = x.astype(np.float32)
    with library.activate():
        if is_stream:
            pca = PCA(**{**options, "svd_solver": "auto"}).partial_fit(library.asarray(x))
        else:
            pca = PCA(**options).fit(library.asarray(x))
        assert_accuracy_guarantee(pca, x, library.asarray(x))
    assert pca.fit_report_.kernel_failures == ()
