"""The accuracy guarantee holds with reduced precision in the data or in a library's settings."""

import itertools
import re

import numpy as np
import pytest

import pca_xp
from pca_xp import PCA
from tests.support.accuracy import SOLVERS, assert_accuracy_guarantee
from tests.support.libraries import FAST_KERNEL_LIBRARIES, open_library, to_numpy
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode

X = make_matrix_with_spectrum(400, 100, 0.8 ** np.arange(100), dtype="float32")
MATMUL_SETTINGS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


def get_fp32_precisions():
    return [settings.fp32_precision for settings in (torch.backends, *MATMUL_SETTINGS)]


@pytest.fixture(params=["legacy", "new", "inherited"])
def reduced_precision_mode(request):
    if request.param == "legacy":
        torch.set_float32_matmul_precision("medium")
    elif request.param == "new":
        MATMUL_SETTINGS[0].fp32_precision, MATMUL_SETTINGS[1].fp32_precision = "tf32", "bf16"
    else:
        torch.backends.fp32_precision = "tf32"
    yield request.param
    torch.set_float32_matmul_precision("highest")
    for settings in torch.backends, *MATMUL_SETTINGS:
        settings.fp32_precision = "none"


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("solver", SOLVERS)
def test_accuracy_guarantee_holds_for_half_precision_input(torch_xp, half_dtype, solver):
    x = torch_xp.asarray(X * 300).to(half_dtype)
    pca = PCA(5, svd_solver=solver).fit(x)
    assert_accuracy_guarantee(pca, to_numpy(x), x.float())
    assert torch.equal(pca.transform(x), pca.transform(x.float()).to(half_dtype))


@pytest.mark.parametrize("solver", SOLVERS)
def test_accuracy_guarantee_holds_under_autocast(torch_xp, solver):
    x = torch_xp.asarray(X)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_accuracy_guarantee(PCA(5, svd_solver=solver).fit(x), X, x)
        assert_accuracy_guarantee(PCA(5).partial_fit(x), X, x)
        assert torch.is_autocast_enabled(x.device.type)


class Float32ProductRecorder(TorchDispatchMode):
    """Records each product that the switches would let round, and any change of the switches."""

    def __init__(self):
        super().__init__()
        self.rounded_products, self.precisions = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.precisions.add(tuple(get_fp32_precisions()))
        is_product = re.search(r"mm\b|matmul|linear|triangular|linalg_inv", function.__name__)
        if is_product and all(x.dtype == torch.float32 for x in args if torch.is_tensor(x)):
            self.rounded_products.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("library_name", ["torch", "torch-cuda", *FAST_KERNEL_LIBRARIES[:3]])
@pytest.mark.usefixtures("reduced_precision_mode")
def test_tf32_stays_enabled_and_no_product_uses_it(library_name):
    try:
        library = open_library(library_name)
    except RuntimeError as error:
        pytest.skip(str(error))
    expected_precisions = {tuple(get_fp32_precisions())}
    for solver, data in itertools.product(SOLVERS, [X, X[:60]]):
        x = library.asarray(data)
        with library.activate(), Float32ProductRecorder() as recorder:
            pca = PCA(5, svd_solver=solver).fit(x)
            pca.inverse_transform(pca.transform(x)), pca.score(x), pca.get_precision()
            layer = pca_xp.nn.PCA(100, 5, whiten="zca").fit([x])
            layer.inverse(layer(x)), layer.compute_residuals(x), layer.to_linear()
        assert recorder.precisions == expected_precisions
        assert recorder.rounded_products == []
        assert_accuracy_guarantee(pca, data, x)


def test_accuracy_guarantee_holds_with_cupy_tf32():
    core = pytest.importorskip("cupy")._core
    x, original = open_library("cupy").asarray(X), core.get_compute_type(np.float32)
    core.set_compute_type(np.float32, 7)  # what CUPY_TF32=1 selects
    try:
        for solver in SOLVERS:
            assert_accuracy_guarantee(PCA(5, svd_solver=solver).fit(x), X, x)
            assert_accuracy_guarantee(PCA(5, svd_solver=solver).fit(x[:60]), X[:60], x[:60])
    finally:
        core.set_compute_type(np.float32, original)


@pytest.mark.usefixtures("reduced_precision_mode")
def test_compiled_layer_ignores_autocast_and_tf32(torch_xp):
    x = torch_xp.asarray(X)
    layer = pca_xp.nn.PCA(100, 5).fit(x)
    torch.compiler.reset()
    with torch.autocast(x.device.type, torch.bfloat16):
        scores = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(scores, layer(x), atol=1e-5, rtol=0)


def test_jax_multiplies_at_full_precision():
    jax = pytest.importorskip("jax")
    x = open_library("jax").asarray(X)
    with jax.default_matmul_precision("bfloat16"):
        pca = PCA(5).fit(x)
        assert "HIGHEST" in str(jax.make_jaxpr(pca.transform)(x))
        assert jax.config.jax_default_matmul_precision == "bfloat16"
    assert_accuracy_guarantee(pca, X, x)
    np.testing.assert_allclose(jax.jit(pca.transform)(x), pca.transform(x), atol=1e-5)
