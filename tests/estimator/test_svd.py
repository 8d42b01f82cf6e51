"""`pca_xp.svd` against a float64 SVD, on every library and container."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import pca_xp
from tests.support.accuracy import TOLERANCES, compute_clause_ratios
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

A = make_matrix_with_spectrum(120, 30)


def assert_svd(result, matrix, k, dtype):
    """Check the guarantee for S and Vh, that U is orthonormal, and that AV = US."""
    assert [to_numpy(part).dtype for part in result] == [np.dtype(dtype)] * 3
    left, values, right = (to_numpy(part).astype(np.float64) for part in result)
    assert (left.shape, values.shape) == ((len(matrix), k), (k,))
    rtol, floor = TOLERANCES["float32" if matrix.dtype == np.float32 else dtype]
    unit = float(abs(matrix).max()) or 1.0
    matrix, values = matrix.astype(np.float64) / unit, values / unit
    spectrum = np.linalg.svd(matrix, compute_uv=False)
    ratios = compute_clause_ratios(matrix, spectrum, values, right, rtol, floor)
    assert max(ratios.values()) <= 1, ratios
    assert abs(left.T @ left - np.eye(k)).max() <= rtol
    errors = np.linalg.norm(matrix @ right.T - left * values, axis=0)
    assert (errors <= 10 * (rtol * values + floor * spectrum[0])).all()


@pytest.mark.parametrize("rank", [30, 3])
def test_results_are_in_the_library_of_the_input(xp, rank):
    matrix = make_matrix_with_spectrum(120, 30, 1 / np.arange(1, rank + 1), dtype="f4")
    result = pca_xp.svd(xp.asarray(matrix), 6)
    assert all(map(xp.owns, result))
    assert_svd(result, matrix, 6, "float32")


SPECTRA = {
    "slow": np.arange(1, 41) ** -0.1,
    "tied": np.ones(40),
    "decaying to 1e-3": np.logspace(0, -3, 40),
    "decaying to 1e-16": np.logspace(0, -16, 40),
    "rank 2": [1.0, 0.5],
    "zero": [0.0],
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(300, 40), (40, 300), (40, 40)], ids=str)
@pytest.mark.parametrize("k", [5, 40])
def test_u_is_orthonormal_for_any_spectrum(spectrum, shape, k, dtype):
    matrix = make_matrix_with_spectrum(*shape, SPECTRA[spectrum], offset=0, dtype=dtype)
    assert_svd(pca_xp.svd(matrix, k), matrix, k, dtype)


@pytest.mark.parametrize("shape", [(1, 7), (7, 1), (1, 1), (2, 2)], ids=str)
def test_a_single_row_or_column(shape):
    matrix = A[: shape[0], : shape[1]]
    assert_svd(pca_xp.svd(matrix, min(shape)), matrix, min(shape), "float64")


@pytest.mark.parametrize(
    ("scale", "input_dtype", "result_dtype"),
    [
        *((scale, "float32", "float32") for scale in (1e-25, 1e25)),
        *((scale, "float32", "float64") for scale in (1e-35, 1e37)),
        *((scale, "float64", "float64") for scale in (1e-300, 1e300)),
        (1e4, "float16", "float32"),
        (100, "int16", "float32"),
        (100, "int64", "float64"),
    ],
)
def test_all_results_have_one_dtype(scale, input_dtype, result_dtype):
    matrix = (A * scale).astype(input_dtype)
    assert_svd(pca_xp.svd(matrix, 4), matrix, 4, result_dtype)


def test_bfloat16_parameters_under_autocast(torch_xp):
    import torch

    weight = torch.nn.Parameter(torch_xp.asarray(A).bfloat16())
    with torch.autocast(weight.device.type):
        result = pca_xp.svd(weight, 4)
    assert_svd(result, to_numpy(weight), 4, "float32")


def test_fast_kernels(fast_xp):
    assert_svd(pca_xp.svd(fast_xp.asarray(A.astype("f4")), 4), A.astype("f4"), 4, "float32")


def test_sparse_input(sparse_xp, dtype):
    matrix = scipy.sparse.random_array((200, 60), density=0.1, dtype=dtype, rng=0).tocsr()
    result = pca_xp.svd(sparse_xp.to_sparse(matrix), 5)
    assert all(map(sparse_xp.owns, result))
    assert_svd(result, matrix.toarray(), 5, dtype)


@pytest.mark.parametrize("container", ["memmap", "list", "pandas", "dask", "zarr"])
def test_containers_give_numpy_arrays(container, tmp_path, small_blocks):
    np.save(tmp_path / "a.npy", A)
    given = {
        "memmap": lambda: np.load(tmp_path / "a.npy", mmap_mode="r"),
        "list": A.tolist,
        "pandas": lambda: pytest.importorskip("pandas").DataFrame(A),
        "dask": lambda: pytest.importorskip("dask.array").from_array(A, chunks=(50, 20)),
        "zarr": lambda: pytest.importorskip("zarr").array(A, chunks=(50, 20)),
    }[container]()
    result = pickle.loads(pickle.dumps(pca_xp.svd(given, 4)))
    assert [type(part) for part in result] == [np.ndarray] * 3
    assert_svd(result, A, 4, "float64")


@pytest.mark.parametrize("rank", [8, 1])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_leading_axes_are_a_batch(require_library, library, rank):
    matrices = A[:, :8].reshape(2, 3, 20, 8).copy()
    matrices[1, 1, :, rank:] = 0
    result = pca_xp.svd(require_library(library).asarray(matrices), 3)
    for index in np.ndindex(2, 3):
        assert_svd([part[index] for part in result], matrices[index], 3, "float64")


def test_device_computes_elsewhere_and_returns_the_library_of_the_input(require_library):
    matrix = make_matrix_with_spectrum(2000, 40, dtype="f2")
    result = pca_xp.svd(require_library("torch").asarray(matrix), 4, device="cpu")
    assert all(map(require_library("torch").owns, result))
    assert_svd(result, matrix, 4, "float32")
    result = pca_xp.svd(matrix, 4, device=require_library("torch").backend)
    assert all(map(require_library("numpy").owns, result))
    assert_svd(result, matrix, 4, "float32")


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (2, 5, 3), (1, 3)], ids=str)
def test_gradients_match_finite_differences(shape):
    torch = pytest.importorskip("torch")
    x = torch.tensor(np.random.default_rng(0).standard_normal(shape), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: pca_xp.svd(x, min(2, shape[-2])), x)


def test_the_approximation_has_a_gradient_at_ties_and_beyond_the_rank():
    torch = pytest.importorskip("torch")

    def approximate(x, k=2):
        left, values, right = pca_xp.svd(x, k)
        return left * values @ right

    tied = torch.tensor(make_matrix_with_spectrum(6, 4, [2, 2, 1], offset=0), requires_grad=True)
    assert torch.autograd.gradcheck(approximate, tied)
    (gradient,) = torch.autograd.grad(approximate(tied, 4).square().sum(), tied)
    assert_allclose(gradient, 2 * tied.detach(), atol=1e-9)


@pytest.mark.parametrize(
    ("matrix", "k", "error", "message"),
    [
        *((A, k, ValueError, "k must be an integer >= 1") for k in (0, 0.9, None, "mle")),
        (A, 31, ValueError, r"k=31 .* 120 rows and 30 columns. Pass k <= 30"),
        (A[:0], 1, ValueError, "0 rows"),
        (A[0], 1, ValueError, r"shape \(30,\)"),
        (A * 1j, 1, ValueError, "(?i)complex"),
        (np.diag([1, np.nan, 1]), 1, ValueError, r"A contains NaN at the index \(1, 1\)"),
        ([A, A], 1, TypeError, "iterable of matrices"),
    ],
)
def test_invalid_input_raises(matrix, k, error, message):
    with pytest.raises(error, match=message):
        pca_xp.svd(matrix, k)
