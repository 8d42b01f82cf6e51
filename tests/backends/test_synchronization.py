"""Reads from the device, `eigh` calls and operations, under the cost model of a GPU."""

import dataclasses

import numpy as np
import pytest

import pca_xp
from pca_xp import PCA
from pca_xp._backends import cost_model
from pca_xp._backends.cuda.split import SplitKernels
from pca_xp._backends.registry import override_backend
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.backend_variants import create_simulated_backend
from tests.support.counters import count_operations
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
from pca_xp._backends.cuda.torch_ops import TorchHalfOps

MODELS = {model.name: model for model in (cost_model.DATA_CENTER_GPU, cost_model.SLOW_FLOAT64_GPU)}


class RoundingHalfOps(TorchHalfOps):
    """Float32 stands in for the 16-bit product, whose exact model is too slow at these sizes."""

    def multiply_batches(self, left, right):
        return left.float() @ right.float()


def simulate_gpu(model=cost_model.DATA_CENTER_GPU, **options):
    backend = create_simulated_backend(
        lambda own: SplitKernels(own, RoundingHalfOps(own)), model, **options
    )
    return override_backend(backend)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("exponent", [0.5, 1, 2])
@pytest.mark.parametrize(
    ("shape", "count", "operand"),
    [
        ((1369, 384), 3, "covariance"),
        ((2000, 700), 50, "covariance"),
        ((500, 1500), 20, "gram"),
        ((900, 700), 10, "data"),
    ],
)
def test_a_fit_makes_at_most_12_reads_and_3_eigh_calls(shape, count, operand, exponent, model):
    x = make_matrix_with_spectrum(*shape, np.arange(1, 701) ** (-exponent / 2), dtype="f4")
    pca, given = PCA(count if exponent < 2 else min(count, 10)), torch.tensor(x)
    with simulate_gpu(MODELS[model], prefers_data=operand == "data"):
        pca.fit(given)  # the first use verifies the kernels
        counts = count_operations(lambda: pca.fit(given))
    (attempt,) = pca.fit_report_.attempts
    assert (attempt.solver, attempt.operand, attempt.kernels) == (
        "subspace_iteration",
        operand,
        "split",
    )
    assert len(counts.read_sizes) <= 12
    assert counts.eigh_count <= 3
    assert operand == "data" or counts.operation_count <= 450
    # Random vectors are generated on the device; only a small rotation is uploaded.
    assert max(counts.upload_sizes) <= max(shape[1], MODELS[model].max_host_eigh_size ** 2)
    assert_accuracy_guarantee(pca, x)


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
    assert len(read_sizes) <= 5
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
