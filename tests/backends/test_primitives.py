"""Each override of a primitive equals the portable default."""

import operator
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_xp._backends.base import Backend
from pca_xp._backends.registry import get_backend
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum


def get_native_and_portable_backends(x):
    native = get_backend(x)
    return native, Backend(native.xp, native.device)


@pytest.mark.parametrize("shape", [(9000, 7), (333, 500), (3, 300, 40)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_block_operations_match_numpy(xp, shape, order):
    data = np.random.default_rng(0).standard_normal(shape)
    x = xp.asarray(data) if order == "C" else xp.asarray(data.mT.copy()).mT
    vectors = x[..., :5, :]
    expected = {
        "compute_column_sums": ((x,), data.sum(-2)),
        "compute_squared_norms": ((x,), (data**2).sum(-1)),
        "compute_gram_matrix": ((x,), data.mT @ data),
        "apply_gram_matrix": ((x, vectors), data[..., :5, :] @ data.mT @ data),
        "matmul": ((x, vectors.mT), data @ data[..., :5, :].mT),
        "multiply_add": (
            (x, vectors.mT, x[..., :1, :5]),
            data @ data[..., :5, :].mT + data[..., :1, :5],
        ),
    }
    for backend in get_native_and_portable_backends(x):
        assert_allclose(to_numpy(backend.subtract(x, x[..., :1, :])), data - data[..., :1, :])
        for name, (arguments, value) in expected.items():
            assert_allclose(
                to_numpy(getattr(backend.linalg, name)(*arguments)), value, atol=1e-9, err_msg=name
            )


@pytest.mark.parametrize("component_count", [1, 40, 300])
def test_eigh_and_r_factor_match_numpy(xp, component_count):
    data = make_matrix_with_spectrum(400, 300, offset=0)
    gram_matrix, x = data.T @ data, xp.asarray(data)
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    for backend in get_native_and_portable_backends(x):
        actual_eigenvalues, actual_eigenvectors = backend.linalg.eigh(
            xp.asarray(gram_matrix), lambda _: component_count
        )
        assert_allclose(actual_eigenvalues, eigenvalues[::-1])
        assert_allclose(
            abs(to_numpy(actual_eigenvectors) @ eigenvectors[:, ::-1]),
            np.eye(300)[:component_count],
            atol=1e-9,
        )
        r_factor = to_numpy(backend.linalg.compute_r_factor(x))
        assert_allclose(r_factor.T @ r_factor, gram_matrix, atol=1e-9)


@pytest.mark.parametrize("size", [256, 300])  # 256 is padded
@pytest.mark.parametrize("rank", [0, 40, 400])
def test_float32_eigh_is_accurate_at_any_rank(xp, size, rank):
    data = np.random.default_rng(0).standard_normal((rank, size))
    gram_matrix = data.T @ data
    x = xp.asarray(gram_matrix.astype("f4"))
    for backend in get_native_and_portable_backends(x):
        eigenvalues, actual_eigenvectors = backend.linalg.eigh(x)
        actual_eigenvectors, tolerance = to_numpy(actual_eigenvectors), 1e-5 * eigenvalues[0]
        assert_allclose(eigenvalues, np.linalg.eigvalsh(gram_matrix)[::-1], atol=tolerance)
        assert_allclose(
            actual_eigenvectors @ gram_matrix @ actual_eigenvectors.T,
            np.diag(eigenvalues),
            atol=tolerance,
        )
        assert_allclose(actual_eigenvectors @ actual_eigenvectors.T, np.eye(size), atol=1e-5)


@pytest.mark.parametrize("shape", [(2800, 96), (2100, 131), (1500, 200), (2, 700, 383), (500, 400)])
def test_a_gram_matrix_from_panels_matches_numpy(torch_xp, dtype, shape):
    data = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    expected = data.mT.astype(np.float64) @ data
    actual = to_numpy(torch_xp.backend.linalg.compute_gram_matrix(torch_xp.asarray(data)))
    assert_allclose(actual, expected, rtol=0, atol=64 * np.finfo(dtype).eps * expected.max())


def test_blocks_are_merged_in_order(xp):
    backend = get_backend(xp.asarray(np.zeros(1)))
    assert backend.executor.reduce_blocks(lambda i: [i], range(101), operator.iadd) == list(
        range(101)
    )


def test_exception_in_any_block_propagates(xp):
    with pytest.raises(ZeroDivisionError):
        get_backend(xp.asarray(np.zeros(1))).executor.reduce_blocks(
            lambda i: 1 / (i - 90), range(100), max
        )


def test_importing_and_fitting_import_no_other_library():
    optional_modules = "torch cupy jax dask pandas sklearn scipy matplotlib"
    code = (
        "import sys, pca_xp; pca_xp.PCA().fit_transform([[1, 2], [3, 5]]);"
        f"assert not sys.modules.keys() & {optional_modules.split()}"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
