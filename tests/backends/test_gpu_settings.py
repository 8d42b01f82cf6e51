"""Settings, views, dtypes and streams under which the CUDA path must keep working."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from pca_xp._backends import cost_model
from pca_xp._backends.registry import get_backend
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
X = make_matrix_with_spectrum(1500, 40, dtype="f4")


@pytest.fixture
def tensor_xp(fast_xp):
    if fast_xp.name == "cupy":
        pytest.skip("PyTorch only")
    return fast_xp


@pytest.fixture(params=["torch-cuda"])
def cuda_xp(request, require_library):
    return require_library(request.param)


def test_float16_accumulation_disables_kernels_only_while_it_is_set(tensor_xp):
    x_backend = tensor_xp.asarray(X)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        pca = PCA(3).fit(x_backend)
        assert_accuracy_guarantee(pca, X, x_backend)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert pca.fit_report_.attempts[-1].kernels != "split"
    report = PCA(3).fit(x_backend).fit_report_
    assert (report.attempts[-1].kernels, report.kernel_failures) == (tensor_xp.kernel_name, ())


def test_a_negative_view_has_its_own_sign(tensor_xp):
    x_backend = torch.complex(*[tensor_xp.asarray(-X)] * 2).conj().imag
    assert x_backend.is_neg()
    pca = PCA(3).fit(x_backend)
    assert_allclose(to_numpy(pca.mean_), X.mean(0), atol=1e-5)
    assert_accuracy_guarantee(pca, X, x_backend)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_input_keeps_the_guarantee(tensor_xp, dtype):
    x_backend = tensor_xp.asarray(X).to(dtype)
    pca = PCA(3).fit(x_backend)
    assert pca.fit_report_.kernel_failures == ()
    assert_accuracy_guarantee(pca, to_numpy(x_backend.float()), x_backend.float())


def test_a_sparse_fit_is_repeatable_in_deterministic_mode(torch_xp):
    x = np.where(X > 1, X, 0)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (PCA(3).fit(torch_xp.asarray(x).to_sparse()) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first.mean_, second.mean_)
    assert_accuracy_guarantee(first, x)


@pytest.mark.filterwarnings("ignore:.*(MAGMA|preferred_linalg_library)")
def test_the_svd_works_when_magma_is_preferred(cuda_xp):
    if not torch.cuda.has_magma:
        pytest.skip("this build has no MAGMA")
    torch.backends.cuda.preferred_linalg_library("magma")
    try:
        pca = PCA(3, svd_solver="full").fit(cuda_xp.asarray(X))
    finally:
        torch.backends.cuda.preferred_linalg_library("default")
    assert pca.svd_solver_ == "full"
    assert_accuracy_guarantee(pca, X)


@pytest.mark.parametrize("name", ["torch-cuda", "cupy"])
def test_the_guarantee_holds_with_nvidia_tf32_override(name, require_library):
    require_library(name)
    code = f"""
from pca_xp import PCA
from tests.support import accuracy, libraries, matrices
x = matrices.make_matrix_with_spectrum(600, 700, dtype="f4")
given = libraries.open_library({name!r}).asarray(x)
accuracy.assert_accuracy_guarantee(PCA(20, svd_solver="randomized").fit(given), x, given)"""
    environment = {**os.environ, "NVIDIA_TF32_OVERRIDE": "1"}
    subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment, check=True
    )


def test_a_cached_transform_is_ready_for_another_stream(cuda_xp):
    x_backend = cuda_xp.asarray(X)
    expected = PCA(5, whiten=True).fit_transform(x_backend)
    pca, first, second = (
        PCA(5, whiten=True).fit(x_backend),
        torch.cuda.Stream(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(200_000_000)
        pca.transform(x_backend)
    with torch.cuda.stream(second):
        scores = pca.transform(x_backend)
    torch.cuda.synchronize()
    torch.testing.assert_close(scores, expected)


def test_a_first_transform_during_a_capture_caches_nothing(cuda_xp):
    x_backend = cuda_xp.asarray(X)
    expected = PCA(5, whiten=True).fit_transform(x_backend)
    pca, graph = PCA(5, whiten=True).fit(x_backend), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = pca.transform(x_backend)
    torch.testing.assert_close(pca.transform(x_backend), expected)
    graph.replay()
    torch.testing.assert_close(captured, expected)


def test_a_fit_works_on_a_side_stream(fast_xp):
    if fast_xp.name == "torch":
        pytest.skip("it requires a GPU")
    is_cupy = fast_xp.name == "cupy"
    cuda = sys.modules["cupy"].cuda if is_cupy else torch.cuda
    with cuda.Stream(non_blocking=True) if is_cupy else cuda.stream(cuda.Stream()):
        x_backend = fast_xp.asarray(X)
        assert_accuracy_guarantee(PCA(3).fit(x_backend), X, x_backend)


def test_negative_strides_keep_the_guarantee(fast_xp):
    if fast_xp.name != "cupy":
        pytest.skip("a tensor has none")
    x_backend = fast_xp.asarray(X)[::-1, ::-1]
    assert_accuracy_guarantee(PCA(3).fit(x_backend), X[::-1, ::-1], x_backend)


def test_a_large_batch_needs_less_than_2_gb(cuda_xp):
    x = torch.randn(10_000, 64, 16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    PCA(3, batched=True).fit(x)
    assert torch.cuda.max_memory_allocated() - baseline < 2e9


@pytest.mark.parametrize(
    ("capability", "is_amd", "is_fast"),
    [((9, 0), False, True), ((8, 9), False, False), ((9, 4), True, True), ((10, 0), True, False)],
)
def test_the_cost_model_follows_the_float64_rate(capability, is_amd, is_fast):
    model = cost_model.select_cuda_cost_model(capability, is_amd=is_amd)
    assert (model is cost_model.DATA_CENTER_GPU) == is_fast


@pytest.mark.parametrize("library", ["cusolver", "hipsolver"])
def test_an_error_of_the_solver_library_selects_the_next_solver(library):
    error = RuntimeError(f"{library} error: {library.upper()}_STATUS_INTERNAL_ERROR")
    with mock.patch.object(get_backend(torch.empty(0)).xp.linalg, "eigh", side_effect=error):
        pca = PCA(3).fit(torch.tensor(X))
    assert [attempt.outcome for attempt in pca.fit_report_.attempts] == ["failed", "converged"]
    assert_accuracy_guarantee(pca, X)


def test_a_small_forward_pass_follows_the_settings_of_each_call(torch_xp):
    x_backend = torch_xp.asarray(X[:4])
    pca = PCA(5).fit(torch_xp.asarray(X))
    for function in pca.transform, pca_xp.nn.PCA.from_estimator(pca):
        expected = function(x_backend)
        with torch.autocast(x_backend.device.type, torch.bfloat16):
            torch.testing.assert_close(function(x_backend), expected)
