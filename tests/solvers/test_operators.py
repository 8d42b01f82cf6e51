"""The conformance suite of `SymmetricOperator`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_xp._backends.kernels import get_portable_kernels
from pca_xp._data.centered import CenteredMatrix, Standardization
from pca_xp._data.dispatch import create_source
from pca_xp._data.first_pass import compute_statistics
from pca_xp._solvers.operators import create_operator
from tests.support.accuracy import center_exactly
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

VECTORS = np.random.default_rng(0).standard_normal((2, 3, 30))


@pytest.fixture(params=["covariance", "gram", "data", "transposed data"])
def case(request, xp, dtype):
    """An operator of size 30, and its exact matrix."""
    operand, is_transposed = request.param.split()[-1], request.param in ("gram", "transposed data")
    x = make_matrix_with_spectrum(*((30, 80) if is_transposed else (80, 30)), dtype=dtype)
    source, centered = create_source(xp.asarray(x)), center_exactly(x)
    centered = centered.T if is_transposed else centered
    kernels = get_portable_kernels(source.backend, source.dtype)
    with source.backend.enforce_full_precision():
        statistics = compute_statistics(
            source, kernels, with_scatter=operand == "covariance", is_per_column=False
        )
        standardization = Standardization(statistics, center=True, column_scales=None)
        matrix = CenteredMatrix(source, standardization, kernels, is_transposed)
        yield create_operator(matrix, operand), centered.T @ centered


def test_an_operator_describes_its_matrix(case):
    operator, matrix = case
    assert (operator.traits.size, operator.traits.batch_size) == (30, 1)
    assert_allclose(operator.trace, np.trace(matrix), 1e-5)
    assert operator.traits.estimate_product_seconds(8) > operator.traits.estimate_product_seconds(1)
    assert 0 < operator.max_diagonal <= operator.trace


def test_products_are_within_the_declared_rounding_error(case):
    operator, matrix = case
    identity = operator.backend.eye(30, operator.dtype)
    error = np.linalg.norm(to_numpy(operator.matmul(identity)) - matrix, 2)
    largest = np.linalg.norm(matrix, 2)
    assert error <= operator.rounding_error.compute_bound(operator.max_diagonal, largest)


def test_the_recurrence_shifts_the_matrix_and_modifies_no_argument(case):
    operator, matrix = case
    x, y = (operator.backend.from_host(vectors.copy(), operator.dtype) for vectors in VECTORS)
    compute_next_term = operator.create_recurrence(0.25, 2.0)
    expected = VECTORS[0] @ (0.25 * matrix - 2 * np.eye(30))
    atol = 100 * operator.product_eps * abs(expected).max()
    assert_allclose(to_numpy(compute_next_term(x, None)), expected, atol=atol)
    assert_allclose(to_numpy(compute_next_term(x, y)), expected - VECTORS[1], atol=atol)
    assert_allclose([to_numpy(x), to_numpy(y)], VECTORS, 1e-6)
    assert_allclose(to_numpy(operator.matmul(x)), VECTORS[0] @ matrix, atol=4 * atol)
