"""Reads from the device, `eigh` calls and operations, under the cost model of a GPU."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import pca_xp
from pca_xp import PCA
from pca_xp._backends import cost_model
from pca_xp._backends.registry import override_backend
from pca_xp._data.centered import CenteredMatrix
from pca_xp._fit import pipeline
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.backend_variants import create_rounding_backend
from tests.support.counters import count_operations
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
MODELS = {model.name: model for model in (cost_model.DATA_CENTER_GPU, cost_model.SLOW_FLOAT64_GPU)}


def simulate_gpu(model=cost_model.DATA_CENTER_GPU, **options):
    return override_backend(create_rounding_backend(model, **options))


def count_fit(shape, count, exponent, model, **options):
    """Return the attempt of a fit, its counts, and its operations outside passes over the data."""
    x = make_matrix_with_spectrum(*shape, np.arange(1, 801) ** (-exponent / 2), dtype="f4")
    pca, x_backend, pass_counts = PCA(count), torch.tensor(x), []

    def count_pass(function):
        def run_pass(*arguments, **keywords):
            results = []
            counts = count_operations(lambda: results.append(function(*arguments, **keywords)))
            pass_counts.append(len(counts.operations))
            return results[0]

        return run_pass

    with simulate_gpu(model, **options):
        pca.fit(x_backend)  # the first use verifies the kernels
        counts = count_operations(lambda: pca.fit(x_backend))
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in (pipeline, "compute_statistics"), (CenteredMatrix, "_reduce_chunks"):
                patch.setattr(owner, name, count_pass(getattr(owner, name)))
            pca.fit(x_backend)
    assert_accuracy_guarantee(pca, x)
    (attempt,) = pca.fit_report_.attempts
    assert (attempt.solver, attempt.kernels) == ("subspace_iteration", "split")
    return attempt, counts, len(counts.operations) - sum(pass_counts)


@pytest.mark.parametrize(
    ("shape", "count", "exponent", "operand"),
    [
        *(((1369, 384), 3, exponent, "covariance") for exponent in (0.5, 1, 2)),
        *(((6000, 768), 128, exponent, "covariance") for exponent in (0.5, 1)),
        ((2000, 700), 50, 1, "covariance"),
        ((2000, 700), 10, 2, "covariance"),
        ((500, 1500), 20, 1, "gram"),
        ((500, 1500), 5, 2, "gram"),
    ],
)
def test_a_formed_fit_makes_4_reads_2_uploads_and_70_operations(shape, count, exponent, operand):
    attempt, counts, operation_count = count_fit(shape, count, exponent, cost_model.DATA_CENTER_GPU)
    assert attempt.operand == operand
    assert len(counts.read_sizes) <= 4
    assert len(counts.upload_sizes) <= 2
    assert counts.eigh_count == 1
    assert operation_count <= 70


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("exponent", [0.5, 1, 2])
@pytest.mark.parametrize(
    ("shape", "count", "operand"),
    [((2000, 700), 50, "covariance"), ((500, 1500), 10, "gram"), ((900, 700), 10, "data")],
)
def test_any_fit_makes_at_most_6_reads_and_3_eigh_calls(shape, count, operand, exponent, model):
    count = count if exponent < 2 else min(count, 10)
    attempt, counts, _ = count_fit(
        shape, count, exponent, MODELS[model], prefers_data=operand == "data"
    )
    assert attempt.operand == operand
    assert len(counts.read_sizes) <= 6
    assert counts.eigh_count <= 3
    # Random vectors are generated on the device; only the model and a rotation are uploaded.
    assert max(counts.upload_sizes) <= max(3 * shape[1], MODELS[model].max_host_eigh_size ** 2)


@pytest.mark.parametrize("shape", [(1, 40), (8, 40), (2, 4, 40)], ids=str)
@pytest.mark.parametrize(("offset", "operation_count"), [(0, 1), (1e4, 2)])
@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_a_small_transform_is_one_or_two_operations(shape, offset, operation_count, whiten):
    x = torch.tensor(make_matrix_with_spectrum(500, 40, offset=offset, dtype="f4"))
    rows = x[: np.prod(shape[:-1])].reshape(shape)
    with simulate_gpu():
        pca = PCA(20, whiten=whiten).fit(x)
        expected = pca.transform(x)[: np.prod(shape[:-1])]
        for function, count in (
            (pca.transform, operation_count),
            (pca_xp.nn.PCA.from_estimator(pca), 2),
        ):
            assert len(count_operations(partial(function, rows)).operations) == count
            torch.testing.assert_close(function(rows).flatten(0, -2), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("solver", ["auto", "full"])
@pytest.mark.parametrize("options", [{}, {"standardize": True}], ids=str)
def test_reads_do_not_depend_on_the_row_count(solver, options):
    model = dataclasses.replace(
        cost_model.DATA_CENTER_GPU, block_bytes=1 << 13, max_block_bytes=1 << 13
    )
    pca = PCA(4, svd_solver=solver, **options)
    short, long = (torch.tensor(make_matrix_with_spectrum(n, 20, dtype="f4")) for n in (500, 5000))
    with simulate_gpu(model):
        pca.fit(short)
        read_sizes = count_operations(lambda: pca.fit(short)).read_sizes
        assert count_operations(lambda: pca.fit(long)).read_sizes == read_sizes
    assert len(read_sizes) <= 4
    assert max(read_sizes) <= 20 * 20


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_transform_never_reads_after_the_first_use(fast_xp, whiten):
    if fast_xp.name == "cupy":
        pytest.skip("the counter observes tensors")
    x = fast_xp.asarray(make_matrix_with_spectrum(200, 20, offset=1e4, dtype="f4"))
    pca = PCA(4, whiten=whiten, standardize=True).fit(x)
    layer = pca_xp.nn.PCA.from_estimator(pca)
    pca.inverse_transform(pca.transform(x))
    assert count_operations(lambda: pca.inverse_transform(pca.transform(x))).read_sizes == []
    assert count_operations(lambda: layer.inverse(layer(x))).read_sizes == []
