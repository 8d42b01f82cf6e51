"""Plans, fallbacks and the fit report."""

import dataclasses
import sys

import numpy as np
import pytest

import pca_xp
from pca_xp import PCA
from pca_xp._backends import cost_model
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._data.dispatch import create_source
from pca_xp._fit.planner import create_options, create_plan
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.matrices import make_matrix_with_spectrum

X = make_matrix_with_spectrum(60, 8)


def break_function(monkeypatch, library, name, failure):
    """Make a function of the library's `linalg` raise its own error, or return NaN."""
    backend = library.backend
    original = getattr(backend.xp.linalg, name)

    def call_broken_function(*arguments, **options):
        if failure == "raises":
            raise backend.linalg.linalg_errors[0]("no convergence")
        return [part * np.nan for part in original(*arguments, **options)]

    monkeypatch.setattr(backend.xp.linalg, name, call_broken_function)
    monkeypatch.setattr(
        backend, "cost_model", dataclasses.replace(backend.cost_model, max_host_eigh_size=0)
    )


@pytest.mark.reference_costs
@pytest.mark.parametrize(("name", "solver"), [("eigh", "auto"), ("svd", "full")])
@pytest.mark.parametrize("failure", ["raises", "returns NaN"])
def test_a_failed_solver_falls_back_to_the_next(xp, monkeypatch, name, solver, failure):
    break_function(monkeypatch, xp, name, failure)
    pca = PCA(3, svd_solver=solver).fit(xp.asarray(X))
    monkeypatch.undo()
    assert [attempt.outcome for attempt in pca.fit_report_.attempts] == ["failed", "converged"]
    assert pca.svd_solver_ == ("full" if name == "eigh" else "covariance_eigh")
    assert_accuracy_guarantee(pca, X)


@pytest.mark.reference_costs
def test_streams_and_moments_have_the_same_fallback(xp, monkeypatch):
    break_function(monkeypatch, xp, "eigh", "raises")
    for pca in PCA(3).fit(pca_xp.moments(xp.asarray(X))), PCA(3).partial_fit(xp.asarray(X)):
        assert pca.svd_solver_ == "full"
        assert_accuracy_guarantee(pca, X)


def test_the_error_names_every_solver_that_failed(monkeypatch):
    monkeypatch.setattr(np.linalg, "eigh", lambda x: (x[0] * np.nan, x))
    monkeypatch.setattr(np.linalg, "svd", lambda x, **_: (x, x[0] * np.nan, x))
    with pytest.raises(
        np.linalg.LinAlgError, match=r"All solvers failed: covariance_eigh: .*; full: "
    ):
        PCA(2).fit(X)


@pytest.mark.reference_costs
def test_the_report_lists_a_precision_promotion():
    x = make_matrix_with_spectrum(3000, 20, np.logspace(0, -5, 20), dtype="f4")
    assert [line.split() for line in repr(PCA().fit(x).fit_report_).splitlines()[:3]] == [
        ["Solver", "Operand", "Outcome", "Iterations", "Passes", "Dtype", "Kernels"],
        [
            "covariance_eigh",
            "covariance",
            "insufficient_precision",
            "0",
            "1",
            "float32",
            "portable",
        ],
        ["covariance_eigh", "covariance", "converged", "0", "1", "float64", "portable"],
    ]


@pytest.mark.reference_costs
def test_svd_solver_names_an_iteration_on_the_formed_matrix():
    pca = PCA(3).partial_fit(make_matrix_with_spectrum(700, 600))
    (attempt,) = pca.fit_report_.attempts
    assert pca.svd_solver_ == attempt.solver != "covariance_eigh"
    assert (attempt.operand, attempt.iteration_count > 0) == ("covariance", True)


@pytest.mark.parametrize(
    ("model", "shape", "count", "solver", "operand"),
    [
        (cost_model.CPU, (100_000, 64), 10, "covariance_eigh", "covariance"),
        (cost_model.CPU, (103, 207_400), 50, "gram_eigh", "gram"),
        (cost_model.CPU, (10_000, 8_000), 20, "randomized", "data"),
        (cost_model.CPU, (10_000, 8_000), None, "covariance_eigh", "covariance"),
        (cost_model.DATA_CENTER_GPU, (100_000, 768), 128, "subspace_iteration", "covariance"),
        (cost_model.DATA_CENTER_GPU, (2_000, 200_000), 50, "subspace_iteration", "gram"),
        (cost_model.SLOW_FLOAT64_GPU, (200_000, 2_000), 50, "subspace_iteration", "covariance"),
    ],
)
def test_the_plan_depends_on_the_device_and_the_shape(
    monkeypatch, model, shape, count, solver, operand
):
    monkeypatch.setattr(NUMPY_BACKEND, "cost_model", model)
    source = create_source(np.broadcast_to(np.float32(0), shape))
    first = create_plan(source, create_options(PCA(count).get_params()))[0]
    assert (first.solver.name, first.operand) == (solver, operand)


@pytest.mark.parametrize("mean", [1, 100])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_dominant_mean_does_not_repeat_an_uncentered_fit_in_float64(xp, mean, standardize):
    x = make_matrix_with_spectrum(3000, 80, np.arange(1, 81) ** -0.5, offset=0)
    x = (x / x.std() + mean).astype(np.float32)
    pca = PCA(20, center=False, standardize=standardize).fit(xp.asarray(x))
    assert [attempt.dtype for attempt in pca.fit_report_.attempts] == ["float32"]
    assert_accuracy_guarantee(pca, x, xp.asarray(x))


def test_a_small_fit_makes_few_calls():
    """Such a fit is all overhead, so each further layer would slow it."""
    PCA(2).fit(X)  # fills the caches
    pca, names, original = PCA(2), [], sys.getprofile()

    def record_call(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(pca_xp.__path__[0]):
            names.append(frame.f_code.co_qualname)

    sys.setprofile(record_call)
    try:
        pca.fit(X)
    finally:
        sys.setprofile(original)
    assert "compute_statistics" in names
    # Once PyTorch's compiler is imported, one more call leaves it.
    assert len(names) - names.count("entry_point.<locals>.run_in_context") <= 80, names
