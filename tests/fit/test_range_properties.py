"""Seeded properties over the whole range of each dtype. PCA_XP_EXAMPLES sets the case count."""

import os
import pickle
import re

import numpy as np
import pytest

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import (
    RESOLUTIONS,
    TOLERANCES,
    assert_accuracy_guarantee,
    center_exactly,
)
from tests.support.entry_points import ENTRY_POINTS
from tests.support.libraries import open_library, to_numpy

torch = pytest.importorskip("torch")
CASE_COUNT = int(os.environ.get("PCA_XP_EXAMPLES", 120))
RANGE_MESSAGE = "overflow|outside the range|too small to be divided"
ENTRY_POINT_NAMES = [name for name in ENTRY_POINTS if name != "command"]


def draw_matrix(rng, dtype, max_exponent=None):
    """Return finite data whose columns have scales and offsets anywhere in the dtype's range."""
    row_count, feature_count = rng.choice([7, 60, 200]), rng.integers(1, 10)
    mixing = np.eye(feature_count) + 0.3 * rng.standard_normal((feature_count, feature_count))
    x = (rng.standard_normal((row_count, feature_count)) @ mixing).astype(np.longdouble)
    is_float = np.dtype(dtype).kind == "f"
    limits = np.finfo(dtype) if is_float else np.iinfo(dtype)
    low, high = np.log10([float(limits.smallest_subnormal) if is_float else 1, float(limits.max)])
    if max_exponent:
        low, high = max(low, -max_exponent), min(high - 2, max_exponent)
    center = rng.choice(
        [low + rng.random() * 3, high - rng.random() * 3, *rng.uniform(low, high, 2), 0]
    )
    spread = rng.choice([0, 3, 12, high - low])
    exponents = (center + spread * rng.uniform(-1, 1, feature_count)).clip(low, high)
    digits = rng.choice([0, 3, limits.precision + 2 if is_float else 18])
    x += rng.standard_normal(feature_count) * 10 ** (digits * rng.random(feature_count))
    x[:, rng.random(feature_count) < 0.1] = 0.7
    x *= np.longdouble(10) ** exponents
    return x.clip(limits.min, limits.max).astype(dtype)


def draw_options(rng, x):
    return {
        "n_components": rng.choice([None, int(rng.integers(1, min(x.shape) + 1))]),
        "standardize": bool(rng.random() < 0.4),
        "whiten": bool(rng.random() < 0.5),
        "center": bool(rng.random() < 0.85),
    }


def count_separable_columns(x, center):
    """Return the rank, if it is clear-cut once the constant columns are removed; otherwise None."""
    deviations = np.sqrt(np.mean(center_exactly(x, dtype=np.longdouble) ** 2, axis=0))
    rounding = RESOLUTIONS.get(x.dtype.name, 0) * abs(x.astype(np.longdouble).mean(axis=0))
    if center and ((deviations > 0) & (deviations < 100 * rounding)).any():
        return None
    rows = center_exactly(x, center=center, dtype=np.longdouble)
    rows = rows[:, rows.any(axis=0)]
    if not rows.size:
        return 0
    values = np.linalg.svd((rows / abs(rows).max(axis=0)).astype(np.float64), compute_uv=False)
    return rows.shape[1] if len(x) > rows.shape[1] and values[-1] > 0.01 * values[0] else None


def is_beyond_documented_range(x, options):
    """Return whether docs/accuracy.md permits an error for these data."""
    if x.dtype.kind != "f":
        return False
    largest = abs(x.astype(np.longdouble)).max()
    if x.itemsize < 8:  # the model may be float64, so only a score can overflow
        return 2 * x.shape[1] ** 0.5 * largest > np.finfo(x.dtype).max
    rows = center_exactly(x, dtype=np.longdouble)
    rows = rows if options["center"] or options["standardize"] else x.astype(np.longdouble)
    deviations = np.sqrt(np.mean(rows**2, axis=0))
    smallest = deviations.min(where=deviations > 0, initial=1)
    is_too_graded = options["whiten"] and largest > 1e138 * smallest
    return 2 * x.size**0.5 * largest > 1e305 or smallest < 1e-303 or is_too_graded


def assert_scores_correct(pca, x, x_backend):
    scores = to_numpy(pca.transform(x_backend))
    assert np.isfinite(scores).all()
    is_rounded = x.itemsize == 2 or abs(scores).max() < np.finfo(scores.dtype).tiny * 1e3
    if not to_numpy(
        pca.singular_values_
    ).any():  # the tolerance of the scores of equal rows would be 0
        is_rounded = True
        assert float(abs(scores).max()) < 1e-9
    assert_accuracy_guarantee(pca, x, None if pca.whiten or is_rounded else x_backend)
    if pca.whiten and (rank := count_separable_columns(x, pca.center)) is not None:
        expected = np.diag(np.arange(pca.n_components_) < rank)
        covariance = scores.astype(np.float64).T @ scores / (len(x) - 1)
        np.testing.assert_allclose(covariance, expected, atol=1e-2)
    for name in (
        "components_",
        "singular_values_",
        "explained_variance_ratio_",
        "mean_",
        "loadings_",
    ):
        assert np.isfinite(to_numpy(getattr(pca, name))).all(), name


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
def test_finite_input_gives_a_correct_result_or_a_range_error(dtype):
    error_messages = []
    for seed in range(CASE_COUNT):
        rng = np.random.default_rng(seed)
        x = draw_matrix(rng, dtype)
        options, name = draw_options(rng, x), rng.choice([*ENTRY_POINT_NAMES, "torch"])
        if name == "sparse" and dtype == "float16":  # which SciPy does not store
            continue
        x_backend = open_library("torch").asarray(x) if name == "torch" else x
        try:
            pca = ENTRY_POINTS.get(name, ENTRY_POINTS["fit"])(x_backend, **options)
            assert_scores_correct(pca, x, x_backend)
        except ValueError as error:
            if not (
                re.search(RANGE_MESSAGE, str(error)) and is_beyond_documented_range(x, options)
            ):
                error_messages.append(f"seed={seed}: {error}")
        except AssertionError as error:
            error.add_note(f"seed={seed}, entry point {name}, {options}")
            raise
    assert error_messages == []


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rejected_call_leaves_the_state_unchanged(dtype):
    rejection_count = 0
    for seed in range(CASE_COUNT):
        rng = np.random.default_rng(seed)
        x = draw_matrix(rng, dtype)
        pca = PCA(**draw_options(rng, x))
        pca.partial_fit(rng.standard_normal((20, x.shape[1])).astype(dtype))
        for method in pca.partial_fit, pca.fit_transform:
            state = pickle.dumps(pca)
            try:
                method(x)
                assert np.isfinite(pca.singular_values_).all()
            except ValueError:
                rejection_count += 1
                assert pickle.dumps(pca) == state, seed
    assert rejection_count


def compute_scores_through_each_entry_point(x, options, rng, path):
    batches, tensor = np.split(x, np.sort(rng.integers(0, len(x), 3))), torch.tensor(x)
    stream, layer = PCA(**options), pca_xp.nn.PCA(x.shape[1], **options)
    for batch in batches:
        stream.partial_fit(batch)
        layer.partial_fit(torch.tensor(batch))
    stream.save(path)
    torch.compiler.reset()
    compiled = torch.compile(layer.finalize(), fullgraph=True, backend="eager")
    return {
        "stream": stream.transform(x),
        "moments": PCA(**options).fit(sum(map(pca_xp.moments, batches))).transform(x),
        "layer": layer(tensor),
        "compiled layer": compiled(tensor) if rng.random() < 0.25 else layer(tensor),
        "loaded": pca_xp.load(path).transform(x),
    }


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_entry_points_give_the_same_scores(dtype, tmp_path):
    rtol, floor = TOLERANCES["float32" if dtype == "float32" else "float64"]
    floor, comparison_count = max(floor, 1e-7), 0
    for seed in range(CASE_COUNT // 4):
        rng = np.random.default_rng(seed)
        x = draw_matrix(rng, dtype, max_exponent=12 if dtype == "float32" else 60)
        options = {**draw_options(rng, x), "n_components": min(x.shape)}
        if count_separable_columns(x, options["center"]) != x.shape[1]:
            continue
        pca = PCA(**options).fit(x)
        expected, values = pca.transform(x), pca.singular_values_.astype(np.float64)
        # Nearly tied components are determined only as a subspace.
        gaps = 1 - values[1:] / values[:-1]
        tolerance = (
            10
            * max(rtol, floor)
            / gaps.min(initial=1)
            * np.linalg.norm(expected.astype("f8"), axis=1).max()
        )
        results = compute_scores_through_each_entry_point(x, options, rng, tmp_path / "model")
        for name, scores in results.items():
            assert abs(to_numpy(scores) - expected).max() <= tolerance, (seed, name, options)
        comparison_count += 1
    assert comparison_count >= CASE_COUNT // 20
