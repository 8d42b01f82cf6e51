"""The conformance suite of `Source`."""

import operator

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp._backends.arrays import Preprocessing
from pca_xp._backends.kernels import get_portable_kernels
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._data.dense import RowSubsetSource
from pca_xp._data.dispatch import create_source
from pca_xp._data.first_pass import compute_statistics
from pca_xp._data.source import Partition
from pca_xp._data.stored import SlicedSource
from pca_xp._data.transferred import TransferSource

pytestmark = pytest.mark.usefixtures("small_blocks")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((300, 200)) * (RNG.random((300, 200)) < 0.3)
WEIGHTS, MEAN = np.arange(300) % 3 * 1.0, RNG.standard_normal((1, 200))
CENTERED = (X - MEAN) * WEIGHTS[:, None] ** 0.5
KERNELS = get_portable_kernels(NUMPY_BACKEND, X.dtype)


def create_dask_array():
    return pytest.importorskip("dask.array").from_array(X, (70, 90))


CONSTRUCTORS = {
    "dense": lambda: create_source(X),
    "transferred": lambda: TransferSource(create_source(X), NUMPY_BACKEND),
    "masked": lambda: RowSubsetSource(X.repeat(2, axis=0), np.arange(0, 600, 2), NUMPY_BACKEND),
    "sliced": lambda: SlicedSource(lambda rows, columns: X[rows, columns], X.shape, (7, 9)),
    "sparse": lambda: create_source(scipy.sparse.csr_array(X)),
    "dask": lambda: create_source(create_dask_array()),
    "sparse dask": lambda: create_source(create_dask_array().map_blocks(scipy.sparse.csr_array)),
}


@pytest.fixture(params=CONSTRUCTORS)
def source(request):
    return CONSTRUCTORS[request.param]()


def test_a_source_describes_its_data(source):
    assert source.known_shape == (source.traits.row_count, source.traits.feature_count) == X.shape
    assert (source.backend, source.dtype, source.stored_dtype) == (NUMPY_BACKEND, X.dtype, X.dtype)
    assert source.is_lazy == source.traits.is_lazy
    assert source.detach_gradients() is source


@pytest.mark.parametrize("by_columns", [False, True])
def test_blocks_cover_the_data_in_order(source, by_columns):
    partition = Partition(by_columns)
    with source.limit_blas_threads(partition):
        blocks = source.reduce_chunks(
            lambda chunk: chunk.reduce_blocks(lambda b: [b.values], operator.iadd, partition),
            operator.iadd,
            by_columns=by_columns,
        )
    assert len(blocks) > 1
    assert_array_equal(np.concatenate(blocks, axis=int(by_columns)), X)


def test_map_chunks_keeps_the_row_order(source):
    result = source.map_chunks(lambda c: c.map_blocks(lambda rows: rows[:, :3], 3, 1), 3, X.dtype)
    assert_array_equal(result, X[:, :3])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_products_apply_the_preprocessing_and_the_weights(source, is_transposed):
    matrix = CENTERED.T if is_transposed else CENTERED
    vectors = np.random.default_rng(1).standard_normal((4, matrix.shape[1]))
    product = source.attach_weights(WEIGHTS).reduce_chunks(
        lambda c: c.apply_gram_matrix(
            KERNELS, Preprocessing(MEAN), vectors, is_transposed=is_transposed
        ),
        operator.add,
        by_columns=is_transposed,
    )
    assert_allclose(product, vectors @ matrix.T @ matrix, atol=1e-9)


@pytest.mark.parametrize("with_scatter", [False, True])
def test_weights_apply_to_a_copy_of_the_source(source, with_scatter):
    for own, x in (source.attach_weights(WEIGHTS), X.repeat(WEIGHTS.astype(int), 0)), (source, X):
        statistics = compute_statistics(own, KERNELS, with_scatter=with_scatter, is_per_column=True)
        assert_allclose(statistics.mean_high + statistics.mean_low, x.mean(0), atol=1e-14)
        assert_allclose(statistics.standard_deviations, x.std(0, ddof=1))
