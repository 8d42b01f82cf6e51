"""The conformance suite of `BlockKernels`: every implementation against float64 NumPy."""

import numpy as np
import pytest

from pca_xp._backends.arrays import AffineTransform, Block, Preprocessing
from pca_xp._backends.kernels import get_fast_kernels, get_kernel_failures, get_portable_kernels
from tests.support.libraries import to_numpy

SHAPES = [(1100, 7), (530, 70), (70, 141)]
CASES = ["plain", "all terms", "column-major", "strided", "float16"]


def create_block(library, shape, case):
    """Return a block, its preprocessing, and the preprocessed values in float64."""
    rng = np.random.default_rng(0)
    mean = rng.standard_normal((1, shape[1])).astype("f4")
    raw = (rng.standard_normal(shape) + rng.standard_normal((shape[0], 1)) + mean).astype("f4")
    raw = raw.astype("f2") if case == "float16" and library.name != "strict" else raw
    values = library.asarray(raw)
    if case == "column-major":
        values = library.asarray(raw.T.copy()).mT
    elif case == "strided":
        values = library.asarray(raw.repeat(2, axis=1))[:, ::2]
    expected = raw.astype("f8") - mean
    if case != "all terms":
        return Block(values), Preprocessing(library.asarray(mean)), expected, np.ones(len(raw))
    mean_low, scale = mean / 64, rng.uniform(0.5, 2, mean.shape).astype("f4")
    sqrt_weights = rng.integers(0, 4, (len(raw), 1)) / 3
    block = Block(values, library.asarray(sqrt_weights))
    preprocessing = Preprocessing(*map(library.asarray, (mean, mean_low, scale)))
    return block, preprocessing, (expected - mean_low) / scale * sqrt_weights, sqrt_weights[:, 0]


def assert_conformance(library, kernels, shape, case):
    block, preprocessing, x, sqrt_weights = create_block(library, shape, case)
    rng, original = np.random.default_rng(1), to_numpy(block.values).copy()
    left, right = (rng.standard_normal((5, size)).astype("f4") for size in shape)

    def assert_near(actual, expected, relative_error):
        assert abs(to_numpy(actual) - expected).max() <= relative_error * abs(expected).max()

    def assert_within_bound(actual, expected):
        true = np.linalg.eigvalsh(expected)
        bound = kernels.get_error_bound(is_formed=True).compute_bound(expected.max(), true[-1])
        # The bound excludes errors in proportion to each eigenvalue, which rtol covers.
        assert (
            abs(np.linalg.eigvalsh(to_numpy(actual).astype("f8")) - true)
            <= bound + 1e-5 * abs(true)
        ).all()
        assert_near(actual, expected, 5e-6)

    with kernels.backend.enforce_full_precision():
        for with_gram_matrix in False, True:
            sums, second = kernels.compute_statistics(
                block, preprocessing, with_gram_matrix=with_gram_matrix
            )
            assert abs(to_numpy(sums) - sqrt_weights @ x).max() < 1e-6 * len(x)
            assert_near(second, x.T @ x if with_gram_matrix else (x**2).sum(0), 5e-6)
        assert_within_bound(second, x.T @ x)
        is_transposed = len(x) < 200
        gram_matrix = kernels.compute_gram_matrix(block, preprocessing, is_transposed=is_transposed)
        assert_within_bound(gram_matrix, x @ x.T if is_transposed else x.T @ x)
        for vectors, matrix in (right, x), (left, x.T):
            product = kernels.apply_gram_matrix(
                block, preprocessing, library.asarray(vectors), is_transposed=matrix is not x
            )
            assert_near(product, vectors @ matrix.T @ matrix, 2e-5)
        assert_near(
            kernels.multiply_left(block, preprocessing, library.asarray(left)), left @ x, 2e-5
        )
        if case != "all terms":
            matrix, factor, bias = right.T.copy(), right[:, :6].copy(), right[:1, :6].copy()
            transform = AffineTransform(
                preprocessing.mean_high, *map(library.asarray, (matrix, factor, bias))
            )
            assert_near(
                kernels.apply_affine_transform(block.values, transform),
                x @ matrix @ factor + bias,
                2e-5,
            )
            transform = transform._replace(second_factor=None, bias=transform.bias[:, :5])
            assert_near(
                kernels.apply_affine_transform(block.values, transform),
                x @ matrix + bias[:, :5],
                2e-5,
            )
    np.testing.assert_array_equal(to_numpy(block.values), original)


@pytest.mark.parametrize("case", ["all terms", "strided", "float16"])
def test_portable_kernels_conform(xp, case):
    kernels = get_portable_kernels(xp.backend, xp.backend.float32)
    assert_conformance(xp, kernels, SHAPES[2], case)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fast_kernels_conform(fast_xp, shape, case):
    (kernels,) = get_fast_kernels(fast_xp.backend)
    assert_conformance(fast_xp, kernels, shape, case)
    assert (kernels.name, get_kernel_failures(fast_xp.backend)) == (fast_xp.kernel_name, ())
