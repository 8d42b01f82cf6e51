"""`device=`: data that are computed on another device than the one that holds them."""

import functools
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import pca_xp
from pca_xp import PCA
from pca_xp._backends.registry import override_backend
from pca_xp._data import transferred
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.libraries import open_library, to_numpy
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
from tests.support.backend_variants import create_rounding_backend

X = make_matrix_with_spectrum(2000, 40, offset=100, dtype="f4")


class DeferredStream:
    """A stream that copies only when something waits for it, which exposes a missing wait."""

    def __init__(self):
        self.pending = []

    def wait_event(self, event):
        event.synchronize()

    def synchronize(self):
        while self.pending:
            self.pending.pop(0)()


class DeferredStreamOps:
    create_stream = get_current_stream = DeferredStream

    def record_event(self, stream):
        return stream

    def allocate_pinned(self, byte_count):
        return np.full(byte_count, 255, np.uint8)

    def copy_to_device(self, target, pinned, stream):
        stream.pending.append(lambda: target.copy_(torch.from_numpy(pinned)))

    def copy_to_host(self, pinned, source):
        pinned[:] = source.numpy()


@pytest.fixture(params=["simulated", "torch-cuda", "cupy"])
def device(request, monkeypatch):
    """A value of `device`, with blocks so small that `X` takes many."""
    monkeypatch.setattr(transferred, "MAX_BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(transferred, "BUFFER_BYTES", 1 << 14)
    monkeypatch.setattr(transferred, "_MIN_BYTES_PER_THREAD", 1 << 12)
    if request.param == "simulated":
        backend = create_rounding_backend()
        backend.executor.create_stream_ops = DeferredStreamOps
        with override_backend(backend):
            yield backend
        return
    request.getfixturevalue("require_library")(request.param)
    yield "cuda" if request.param == "torch-cuda" else open_library("cupy").backend


@pytest.fixture(params=["resident", "exceeds the memory"])
def uploaded_sizes(request, monkeypatch):
    """The element count of each upload of a block."""
    if request.param != "resident":
        monkeypatch.setattr(transferred, "_MAX_RESIDENT_FRACTION", 0)
    sizes, upload_block = [], transferred.BlockUploader.upload_block

    def record_upload(self, block, out=None):
        sizes.append(int(np.prod(block.shape)))
        return upload_block(self, block, out)

    monkeypatch.setattr(transferred.BlockUploader, "upload_block", record_upload)
    return sizes


def create_container(name, x, directory):
    if name == "memory map":
        np.save(directory / "x.npy", x)
        return np.load(directory / "x.npy", mmap_mode="r")
    if name == "zarr":
        return pytest.importorskip("zarr").array(x, chunks=(300, 16))
    if name == "hdf5":
        return pytest.importorskip("h5py").File(directory / "x.h5", "w").create_dataset("x", data=x)
    return {"array": x, "column-major": np.asfortranarray(x), "big-endian": x.astype(">f4")}[name]


@pytest.mark.parametrize("is_wide", [False, True], ids=["tall", "wide"])
@pytest.mark.parametrize(
    "container", ["array", "column-major", "big-endian", "memory map", "zarr", "hdf5"]
)
def test_host_data_keep_the_guarantee_and_the_library(
    device, uploaded_sizes, container, is_wide, tmp_path, monkeypatch
):
    monkeypatch.setattr("pca_xp._data.stored._MAX_LOADED_BYTES", 0)
    x = X.T.copy() if is_wide else X
    x_backend = create_container(container, x, tmp_path)
    pca = PCA(4, device=device).fit(x_backend)
    assert sum(uploaded_sizes) >= x.size
    for result in pca.components_, pca.mean_, pca.transform(x_backend), pca.hotelling_t2(x_backend):
        assert (type(result), result.dtype) == (np.ndarray, np.float32)
    assert_accuracy_guarantee(pca, x, x_backend)


@pytest.mark.reference_costs
def test_data_that_fit_are_uploaded_once_for_all_passes(device, uploaded_sizes):
    x = make_matrix_with_spectrum(9000, 40, np.logspace(0, -9, 40))
    pca = PCA(device=device).fit(x)
    (attempt,) = pca.fit_report_.attempts
    assert attempt.pass_count > 1
    is_resident = bool(transferred._MAX_RESIDENT_FRACTION)
    assert sum(uploaded_sizes) // x.size == (1 if is_resident else attempt.pass_count)
    assert max(uploaded_sizes) < x.size / 10
    assert_accuracy_guarantee(pca, x, x)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "uint16", "uint32", "int64", "uint64", "float16", "float64"]
)
def test_each_dtype_gives_the_result_of_the_host(device, dtype):
    offset = 2**60 if dtype in ("int64", "uint64") else 0
    x = X > 100 if dtype == "bool" else (X - X.min(0)).round().astype(dtype) + offset
    x = x.astype(dtype)
    pca, expected = PCA(2, device=device).fit(x), PCA(2).fit(x)
    assert pca.components_.dtype == expected.components_.dtype
    assert_allclose(pca.singular_values_, expected.singular_values_, rtol=2e-4)
    scores, expected_scores = pca.transform(x), pca.set_params(device=None).transform(x)
    assert scores.dtype == expected_scores.dtype
    assert_allclose(scores, expected_scores, atol=5e-3 if dtype == "float16" else 2e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_tensor_gets_cpu_tensors(device, dtype):
    if not isinstance(device, str) and device.xp.__name__.endswith("torch"):
        device = create_rounding_backend()  # another backend than that of the tensor
        device.executor.create_stream_ops = DeferredStreamOps
    x = torch.tensor(X - 100).to(dtype)
    pca = PCA(3, device=device).fit(x)
    scores = pca.transform(x)
    assert (scores.device.type, scores.dtype, pca.mean_.device.type) == ("cpu", dtype, "cpu")
    assert_accuracy_guarantee(pca, to_numpy(x), x.float())


@pytest.mark.parametrize("options", [{"standardize": True}, {"center": False}], ids=str)
def test_weights_and_options_apply(device, uploaded_sizes, options):
    weights = np.arange(len(X)) % 3
    pca = PCA(3, device=device, **options).fit(X, sample_weight=weights)
    assert_accuracy_guarantee(pca, X, X, weights=weights)


def test_other_inputs_give_the_result_of_the_host(device):
    incomplete = np.where(np.arange(X.size).reshape(X.shape) % 31, X, np.nan)
    for x, options in [
        (scipy.sparse.csr_array(np.where(X > 100, X, 0)), {}),
        (X.reshape(4, 500, 40), {"batched": True}),
        (incomplete, {"missing": "impute"}),
    ]:
        pca, expected = PCA(2, device=device, **options).fit(x), PCA(2, **options).fit(x)
        assert_allclose(pca.singular_values_, expected.singular_values_, rtol=3e-4)
        scores = pca.transform(x)
        assert_allclose(scores, pca.set_params(device=None).transform(x), atol=2e-3)


def test_a_stream_stays_on_the_host_in_results_and_in_pickles(device, tmp_path):
    pca = PCA(3, device=device).fit(np.array_split(X[:1500], 7))
    assert type(pca.components_) is np.ndarray
    pca.save(tmp_path / "model", resumable=True)
    pickled = pickle.dumps(pca.set_params(device=None))
    assert b"torch" not in pickled
    assert b"cupy" not in pickled
    for resumed in pca, pickle.loads(pickled), pca_xp.load(tmp_path / "model"):
        resumed.set_params(device=device).partial_fit(X[1500:])
        assert type(resumed.components_) is np.ndarray
        assert_accuracy_guarantee(resumed, X, X)


def test_a_saved_model_does_not_need_the_device(device, tmp_path):
    PCA(3, device=device).fit(X).save(tmp_path / "model")
    loaded = pca_xp.load(tmp_path / "model")
    assert loaded.device is None
    assert_accuracy_guarantee(loaded, X, X)


def test_scores_go_into_a_memory_map(device, tmp_path):
    pca = PCA(3, device=device).fit(X)
    out = np.lib.format.open_memmap(tmp_path / "scores.npy", "w+", np.float32, (len(X), 3))
    assert pca.transform(X, out=out) is out
    assert_array_equal(out, pca.transform(X))
    assert_allclose(pca.inverse_transform(np.tile(out, (20, 1)))[:50], X[:50], atol=3)


def test_nan_is_located_as_on_the_host(device, uploaded_sizes):
    x, pca = X.copy(), PCA(3, device=device).fit(X)
    x[1777, 7] = np.nan
    for method in pca.transform, pca.fit:
        with pytest.raises(ValueError, match="NaN at row 1777, column 7"):
            method(x)


def test_gradients_reach_a_cpu_tensor(device):
    gradients = []
    for value in device, None:
        x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
        PCA(2, device=value).fit_transform(x).square().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.reference_costs
def test_data_on_the_gpu_stay_in_their_library(fast_xp):
    if fast_xp.name == "torch":
        pytest.skip("it requires a GPU")
    for device in "cuda", "cuda:0", "cpu":
        pca = PCA(3, device=device).fit(x_backend := fast_xp.asarray(X))
        assert fast_xp.owns(pca.components_)
        assert fast_xp.owns(pca.transform(x_backend))
        assert (pca.fit_report_.attempts[-1].kernels == "portable") == (device == "cpu")
        assert_accuracy_guarantee(pca, X, x_backend)


@pytest.mark.reference_costs
def test_an_absent_device_says_what_to_install():
    with pytest.raises(ValueError, match=r"'cuda:99' is not available \(.*torch: .*Install"):
        PCA(2, device="cuda:99").fit(X)
    with (
        mock.patch.dict(sys.modules, torch=None, cupy=None),
        pytest.raises(ValueError, match=r"torch is not installed.*\[cupy-cuda13\]"),
    ):
        PCA(2, device="cuda").partial_fit(X)


@pytest.mark.parametrize("device", ["gpu", "meta", 0, ""])
def test_an_invalid_device_is_rejected(device):
    with pytest.raises(ValueError, match="device must be None, 'cuda'"):
        PCA(2, device=device).fit(X)


def test_unmovable_data_are_rejected():
    fit = PCA(2, device=create_rounding_backend()).fit
    with pytest.raises(ValueError, match="Convert X to float64"):
        fit(X.astype(np.longdouble))
    with pytest.raises(ValueError, match="cannot move a Dask array"):
        fit(pytest.importorskip("dask.array").from_array(X))


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")], ids=repr)
def test_the_cpu_is_a_device(device):
    for x in X, torch.tensor(X):
        fit = functools.partial(PCA.fit, X=x)
        assert_array_equal(fit(PCA(2, device=device)).components_, fit(PCA(2)).components_)
