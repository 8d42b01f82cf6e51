"""Workloads, peers, timing and the recommendation."""

import re

import numpy as np
import pytest

from benchmarks.workloads import Workload
from pca_xp._bench import peers, workloads
from pca_xp._bench.devices import TimeBudget, measure_call, to_device, to_numpy
from pca_xp._bench.report import format_recommendation


def create_record(name, seconds, error=1e-7, transfer_seconds=0.0):
    times = {"seconds": seconds, "q1_seconds": 0.9 * seconds, "q3_seconds": 1.1 * seconds}
    identity = {"name": name, "library": name, "device": None}
    return identity | times | {"error": error, "transfer_seconds": transfer_seconds}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([("a", 1, 0.05), ("b", 2), ("c", 6)], r"^Use b: .* 3\.0 times the speed of c\.$"),
        ([("a", 1), ("b", 1.1)], r"^Use a: .* overlap"),
        ([("a", 1, 0, 5), ("b", 2)], r"^Use a: .* transfer from NumPy, b is faster"),
        ([("a", 1, 0.5), ("b", 2, 0.01)], r"^Use b: the smallest error"),
    ],
)
def test_recommendation_accounts_for_error_spread_and_transfer(records, expected):
    assert re.search(expected, format_recommendation([create_record(*r) for r in records]))


def test_drawn_workloads_are_repeatable_and_near_the_nominal_one():
    nominal = Workload("cells", 20_000, 2_000, "float32", 50)
    drawn = [nominal.draw_neighbor(np.random.default_rng(seed)) for seed in range(50)]
    assert len(set(drawn)) == 50
    assert drawn[0] == nominal.draw_neighbor(np.random.default_rng(0))
    ratios = np.array([[w.row_count / 20_000, w.column_count / 2_000, w.k / 50] for w in drawn])
    assert 0.76 <= ratios.min() < 0.85
    assert 1.2 < ratios.max() <= 1.3


@pytest.mark.parametrize("k", [3, 0.9, None])
@pytest.mark.parametrize("shape", [(80, 9), (9, 80)])
def test_reference_matches_the_covariance_and_keeps_the_data(shape, k):
    x = workloads.generate_data(*shape, "float64")
    original = x.copy()
    variances = workloads.compute_true_variances(x, Workload("", *shape, "float64", k))
    np.testing.assert_allclose(variances[:8], np.linalg.eigvalsh(np.cov(x.T))[::-1][:8], rtol=1e-9)
    np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize("shape", [(80, 9), (9, 80)])
@pytest.mark.parametrize("device", ["numpy-cpu", "torch-cpu"])
def test_handwritten_peers_compute_the_scores(device, shape):
    pytest.importorskip(device.partition("-")[0])
    x = workloads.generate_data(*shape, "float64")
    left_vectors, singular_values, _ = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    given = to_device(x, device)
    results = [peers.fit_plain_recipe(given, 3)]
    results += [peers._fit_lowrank(given, 3)] if device == "torch-cpu" else []
    for result in results:
        scores = to_numpy(result.transform(given))
        np.testing.assert_allclose(abs(scores), abs(left_vectors * singular_values)[:, :3], 1e-7)
        np.testing.assert_allclose(to_numpy(result.variances), scores.var(axis=0, ddof=1))


def test_large_workload_skips_only_the_slow_direct_solvers():
    workload = Workload("", 1_000_000, 2_000, "float32", 0.9)
    max_flops = peers.compute_competitive_flops(workload)
    reasons = {
        candidate.method: candidate.find_skip_reason(workload, max_flops, "numpy-cpu")
        for candidate in peers.list_candidates("numpy-cpu")
    }
    assert reasons["auto"] is reasons["covariance_eigh"] is None
    assert reasons["full"] == "too slow at this size"
    assert reasons["arpack"] == "requires an integer k below 2,000"


@pytest.mark.parametrize(("max_repeated_seconds", "round_count"), [(60.0, 3), (0.0, 1)])
def test_warm_up_is_not_a_round_and_memory_is_measured(max_repeated_seconds, round_count):
    calls = []

    def allocate_array():
        calls.append(None)
        return np.ones(5_000_000).nbytes

    budget = TimeBudget(0.0, max_repeated_seconds, 0.0)
    byte_count, round_seconds, memory = measure_call(allocate_array, "numpy-cpu", budget)
    assert len(calls) > len(round_seconds) == round_count
    assert memory is None or memory == pytest.approx(byte_count, rel=0.2)
