"""Device placement, and devices without float64."""

import numpy as np
import pytest

import pca_xp
from pca_xp import PCA
from pca_xp._backends.cost_model import DATA_CENTER_GPU
from pca_xp._backends.registry import get_backend
from tests.support.accuracy import SOLVERS, assert_accuracy_guarantee
from tests.support.counters import count_operations
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

STEEP = np.logspace(0, -8, 60)


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_portable_transform_never_reads(torch_xp, whiten, monkeypatch):
    monkeypatch.setattr(torch_xp.backend, "cost_model", DATA_CENTER_GPU)
    x = torch_xp.asarray(make_matrix_with_spectrum(200, 20, offset=1e4, dtype="f4"))
    pca = PCA(4, whiten=whiten, standardize=True).fit(x)
    assert count_operations(lambda: pca.inverse_transform(pca.transform(x))).read_sizes == []
    layer = pca_xp.nn.PCA.from_estimator(pca)
    assert count_operations(lambda: layer.inverse(layer(x))).read_sizes == []


@pytest.mark.parametrize("offset", [0, 1e4])
def test_fake_tensors_find_no_mixed_devices(offset):
    torch = pytest.importorskip("torch")
    from torch._subclasses import FakeTensorMode

    pca = PCA(4, whiten=True, standardize=True).fit(
        make_matrix_with_spectrum(200, 20, offset=offset, dtype="f4")
    )
    with FakeTensorMode():
        x = torch.empty(200_000, 20, device="meta")
        for result in pca.inverse_transform(pca.transform(x)), pca.hotelling_t2(x):
            assert result.device.type == "meta"


def test_the_model_follows_data_to_another_device():
    strict = pytest.importorskip("array_api_strict")
    x = make_matrix_with_spectrum(50, 5)
    pca = PCA(2).fit(strict.asarray(x, device=strict.Device("device1")))
    scores = pca.transform(strict.asarray(x, device=strict.Device("device2")))
    assert scores.device == strict.Device("device2")
    np.testing.assert_allclose(to_numpy(scores), pca.transform(x))


@pytest.fixture(params=["strict", "jax", "torch as on MPS"])
def float32_only_asarray(request, monkeypatch):
    if request.param == "strict":
        strict = pytest.importorskip("array_api_strict")
        yield lambda x: strict.asarray(x, device=strict.Device("no_float64"))
    elif request.param == "jax":
        jax = pytest.importorskip("jax")
        with jax.enable_x64(False):
            yield jax.numpy.asarray
    else:
        torch = pytest.importorskip("torch")
        backend = get_backend(torch.empty(0))
        monkeypatch.setattr(backend, "supports_float64", False)
        monkeypatch.setattr(backend.linalg, "requires_host_linalg", True)
        yield torch.tensor


@pytest.mark.parametrize("solver", SOLVERS[1:])
@pytest.mark.parametrize("shape", [(300, 60), (60, 300)])
def test_fit_keeps_the_guarantee_without_float64(float32_only_asarray, shape, solver):
    x = make_matrix_with_spectrum(*shape, STEEP, offset=0.01, dtype="f4")
    x_backend = float32_only_asarray(x)
    assert_accuracy_guarantee(PCA(30, svd_solver=solver).fit(x_backend), x, x_backend)


def test_a_stream_keeps_the_guarantee_without_float64(float32_only_asarray):
    x = make_matrix_with_spectrum(300, 60, STEEP, offset=0.01, dtype="f4")
    parts = [pca_xp.moments(float32_only_asarray(part)) for part in np.split(x, [1, 100])]
    pca = PCA().fit(sum(parts))
    assert get_backend(pca.components_) is get_backend(float32_only_asarray(x))
    assert_accuracy_guarantee(pca, x)


def test_cupy_works_on_the_device_of_the_array(xp):
    if xp.name != "cupy":
        pytest.skip("CuPy only")
    import cupy

    x, last = make_matrix_with_spectrum(300, 20), cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        x_backend = cupy.asarray(x)
    with cupy.cuda.Device(0):
        pca = PCA(3).fit(x_backend)
        assert pca.transform(x_backend).device.id == pca.mean_.device.id == last
    assert_accuracy_guarantee(pca, x)
