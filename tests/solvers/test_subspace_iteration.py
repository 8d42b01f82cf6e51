"""Subspace iteration on each operand, and its fallbacks."""

import dataclasses

import numpy as np
import pytest

from pca_xp import PCA
from pca_xp._backends import cost_model
from pca_xp._backends.numpy import NUMPY_BACKEND
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.matrices import make_matrix_with_spectrum


def summarize_attempts(pca):
    return [(attempt.solver, attempt.outcome) for attempt in pca.fit_report_.attempts]


@pytest.fixture(
    params=[cost_model.DATA_CENTER_GPU, cost_model.SLOW_FLOAT64_GPU], ids=lambda m: m.name
)
def gpu_cost_model(request, monkeypatch):
    model = dataclasses.replace(request.param, max_small_input_elements=0)
    monkeypatch.setattr(NUMPY_BACKEND, "cost_model", model)


@pytest.mark.reference_costs
@pytest.mark.parametrize("shape", [(300, 200), (200, 300)], ids=["tall", "wide"])
def test_it_iterates_on_the_data_where_products_are_limited_by_arithmetic(
    monkeypatch, dtype, shape
):
    model = dataclasses.replace(
        cost_model.CPU, flop_rates={32: 1e7, 64: 1e7}, min_symmetric_size=10**6
    )
    monkeypatch.setattr(NUMPY_BACKEND, "cost_model", model)
    x = np.tile(make_matrix_with_spectrum(*shape, 0.9 ** np.arange(200), dtype=dtype), (3, 3))
    pca = PCA(2, svd_solver="subspace_iteration").fit(x)
    (attempt,) = pca.fit_report_.attempts
    assert (attempt.solver, attempt.operand) == ("subspace_iteration", "data")
    assert_accuracy_guarantee(pca, x)


@pytest.mark.reference_costs
@pytest.mark.usefixtures("gpu_cost_model")
def test_a_gpu_plan_iterates_on_a_whole_batch(dtype):
    spectra = [np.arange(1, 101) ** -exponent for exponent in np.linspace(0.3, 1.5, 12)]
    x = np.stack(
        [
            make_matrix_with_spectrum(150, 100, s, dtype=dtype) * 10.0**i
            for i, s in enumerate(spectra)
        ]
    )
    pca = PCA(3, batched=True).fit(x)
    assert summarize_attempts(pca) == [("subspace_iteration", "converged")]
    for index, matrix in enumerate(x):
        assert_accuracy_guarantee(pca, matrix, index=index)


@pytest.mark.reference_costs
@pytest.mark.usefixtures("gpu_cost_model")
def test_ties_beyond_the_block_fall_back_to_eigh():
    x = make_matrix_with_spectrum(500, 400, np.linspace(1, 0.999, 400))
    pca = PCA(5).fit(x)
    assert summarize_attempts(pca) == [
        ("subspace_iteration", "budget_exceeded"),
        ("covariance_eigh", "converged"),
    ]
    assert [attempt.pass_count for attempt in pca.fit_report_.attempts] == [1, 0]
    assert_accuracy_guarantee(pca, x)


@pytest.mark.reference_costs
@pytest.mark.usefixtures("gpu_cost_model")
@pytest.mark.parametrize("rank", [1, 2, 7])
def test_a_rank_below_the_block_size_falls_back(dtype, rank):
    x = np.zeros((500, 400), dtype)
    x[:, :rank] = np.random.default_rng(0).standard_normal((500, rank))
    pca = PCA(5).fit(x)
    assert summarize_attempts(pca)[0] == ("subspace_iteration", "rank_deficient")
    assert pca.svd_solver_ != "subspace_iteration"
    assert_accuracy_guarantee(pca, x)


@pytest.mark.reference_costs
def test_the_cpu_plan_uses_it_on_a_formed_matrix_where_it_is_fastest():
    x = make_matrix_with_spectrum(4000, 500, dtype="f4")
    pca = PCA(12).fit(x)
    assert summarize_attempts(pca) == [("subspace_iteration", "converged")]
    assert_accuracy_guarantee(pca, x)
