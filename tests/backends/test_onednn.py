"""PyTorch's oneDNN products, force-enabled on any processor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
from pca_xp._backends.registry import get_backend


@pytest.fixture(autouse=True)
def onednn_calls(monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this PyTorch has no oneDNN")
    recorded_calls, linear = [], torch.ops.mkldnn._linear_pointwise

    def record_call(*args):
        recorded_calls.append(1)
        return linear(*args)

    monkeypatch.setattr("pca_xp._backends.torch_linalg.is_onednn_preferred", lambda: True)
    monkeypatch.setattr("pca_xp._backends.torch_linalg.MIN_ONEDNN_ELEMENTS", 1000)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", record_call)
    return recorded_calls


@pytest.mark.parametrize("layout", ["row-major", "column-major", "strided"])
def test_products_match_float64_reference(onednn_calls, layout):
    base = torch.randn(2100, 800, generator=torch.Generator().manual_seed(0))
    x = base[:, ::2]
    x = {"row-major": x.contiguous(), "column-major": x.mT.contiguous().mT, "strided": x}[layout]
    backend, x_float64 = get_backend(x), x.double()
    for actual, expected in [
        (backend.linalg.matmul(x, x[:9].mT), x_float64 @ x_float64[:9].mT),
        (
            backend.linalg.multiply_add(x, x[:9].mT, x[:1, :9]),
            x_float64 @ x_float64[:9].mT + x_float64[:1, :9],
        ),
        (backend.linalg.apply_gram_matrix(x, x[:9]), x_float64[:9] @ x_float64.mT @ x_float64),
        (backend.linalg.compute_gram_matrix(x), x_float64.mT @ x_float64),
    ]:
        assert_allclose(actual, expected, atol=2e-6 * expected.abs().max().item())
    assert len(onednn_calls) > 4


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram_eigh", "randomized"])
@pytest.mark.parametrize("is_two_valued", [False, True])
@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_accuracy_guarantee_holds_with_bfloat16_enabled(
    onednn_calls, solver, is_two_valued, precision
):
    x = make_matrix_with_spectrum(1100, 400, offset=0.1, dtype="f4")
    x = np.where(x > 0, 0.7, 0.1).astype("f4") if is_two_valued else x
    tensor, original_precision = torch.tensor(x), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast("cpu"):
            assert_accuracy_guarantee(PCA(12, svd_solver=solver).fit(tensor), x, tensor)
    finally:
        torch.set_float32_matmul_precision(original_precision)
    assert bool(onednn_calls) == (precision == "highest")  # it would round its operands


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")  # from PyTorch's forward mode
def test_layer_supports_autodiff_and_vmap():
    x = torch.tensor(make_matrix_with_spectrum(300, 20, offset=0, dtype="f4"))
    layer, forward_ad = pca_xp.nn.PCA(20, 5).fit(x), torch.autograd.forward_ad
    scores, expected_tangent = layer(x), torch.ones_like(x) @ layer.components.mT
    assert_allclose(torch.vmap(layer)(torch.stack([x, x]))[1], scores, atol=1e-5)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    assert_allclose(tangent, expected_tangent, atol=1e-5)
    layer(x.requires_grad_()).sum().backward()
    assert_allclose(x.grad[0], layer.components.sum(0), atol=1e-5)
