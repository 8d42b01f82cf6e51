"""Start blocks, the limits of size and memory, and the processor."""

import numpy as np
import pytest
import scipy.sparse

from pca_xp import PCA
from pca_xp._backends.cost_model import Processor, create_cpu_cost_model, detect_processor
from pca_xp._backends.executor import get_host_memory_bytes
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._data.dispatch import create_source
from pca_xp._fit.planner import create_options, create_plan
from tests.support.accuracy import assert_accuracy_guarantee


@pytest.mark.parametrize("solver", ["randomized", "subspace_iteration"])
def test_an_axis_orthogonal_to_the_default_random_block_is_found(solver):
    rng, size = np.random.default_rng(1), 400
    block = NUMPY_BACKEND.sample_normal((96, size), np.float64, NUMPY_BACKEND.create_generator(0))
    axes = np.linalg.qr(np.vstack([block, rng.standard_normal((size - 96, size))]).T)[0].T[::-1]
    scores = rng.standard_normal((600, size))
    scores = np.linalg.qr(scores - scores.mean(axis=0))[0]
    x = (scores * np.r_[2, 1, 0.5, np.full(size - 3, 1e-3)]) @ axes
    assert_accuracy_guarantee(PCA(1, svd_solver=solver).fit(x), x)


@pytest.mark.reference_costs
def test_an_eigh_beyond_the_32_bit_workspace_is_avoided_or_refused(monkeypatch):
    monkeypatch.setattr(NUMPY_BACKEND.executor, "get_total_memory_bytes", lambda: 1e13)
    x = scipy.sparse.diags_array(np.arange(1, 47_001) ** -2.0).tocsr()
    for pca in PCA(), PCA(2, svd_solver="covariance_eigh"), PCA(2, svd_solver="full"):
        with pytest.raises(MemoryError, match="32-bit index"):
            pca.fit(x)
    np.testing.assert_allclose(PCA(2).fit(x).singular_values_, [1, 0.25], 1e-3)


@pytest.mark.parametrize(
    ("membership", "limit_path"),
    [
        ("0::/a/b", "a/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/a", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_container_is_the_memory_size(tmp_path, membership, limit_path):
    files = {"proc/self/cgroup": membership, "sys/fs/cgroup/a/b/memory.max": "max"}
    for name, text in {**files, f"sys/fs/cgroup/{limit_path}": "123456789"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert get_host_memory_bytes(tmp_path) == 123456789


@pytest.mark.parametrize(
    ("processor", "operand"),
    [
        (Processor(2, 512, True), "covariance"),
        (Processor(32, 512, False), "covariance"),
        (Processor(2, 128, False), "data"),
    ],
)
def test_the_plan_follows_the_processor(processor, operand, monkeypatch):
    monkeypatch.setattr(NUMPY_BACKEND, "cost_model", create_cpu_cost_model(processor))
    source = create_source(np.broadcast_to(np.float32(0), (15_000, 1500)))
    assert create_plan(source, create_options(PCA(40).get_params()))[0].operand == operand
    assert detect_processor().core_count >= 1
