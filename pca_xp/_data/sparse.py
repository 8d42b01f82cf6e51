"""Sparse data, centered implicitly: (S − 1μᵀ)v = Sv − (μ·v)1."""

import functools
import itertools
import math
import operator
from collections.abc import Callable

from pca_xp._backends.arrays import Array, DType, Preprocessing, split_range_evenly
from pca_xp._backends.base import Backend
from pca_xp._backends.cost_model import SPARSE_ENTRY_COST, SPARSE_PAIR_COST
from pca_xp._backends.csr import Csr
from pca_xp._backends.kernels import BlockKernels
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._core.errors import NonFiniteError
from pca_xp._data.centered import can_center_implicitly
from pca_xp._data.source import ColumnSums, LocalSource, SourceTraits, TransformProvider

_PANEL_COUNT = 4


class _RowPartitionedCsr:
    """A CSR matrix in ranges of rows, which threads can multiply concurrently."""

    def __init__(self, matrix: Csr) -> None:
        self._backend = backend = matrix.backend
        # Sparse products add their terms sequentially, which loses precision in float32. SciPy
        # converts each part when it multiplies it, so it needs no copy of the whole matrix.
        if backend is not NUMPY_BACKEND:
            matrix = matrix.astype(backend.accumulation_dtype)
        # Each part may produce a result with one row for each column.
        part_entry_count = max(backend.cost_model.block_bytes // 8, 16 * matrix.shape[1])
        part_count = matrix.values.shape[0] // part_entry_count
        part_count = part_count - part_count % 2 if backend.cost_model.can_thread_blocks else 1
        slices = split_range_evenly(matrix.shape[0], part_count)
        self.parts = [
            (rows, matrix if len(slices) == 1 else matrix.select_rows(rows)) for rows in slices
        ]

    def multiply_dense(self, dense: Array) -> Array:
        dense = self._backend.to_contiguous(dense)
        products = self._backend.executor.reduce_blocks(
            lambda part: [part[1].multiply_dense(dense)], self.parts, operator.iadd
        )
        return products[0] if len(products) == 1 else self._backend.xp.concat(products)

    def multiply_transposed(self, dense: Array) -> Array:
        dense = self._backend.to_contiguous(dense)
        return self._backend.executor.reduce_blocks(
            lambda part: part[1].multiply_transposed(dense[part[0]]), self.parts, operator.iadd
        )


class SparseSource(LocalSource):
    """Products stay sparse. A pass that requires dense blocks converts one at a time.

    It has no sample rows: zero is a better first estimate of the mean, as it keeps products sparse.
    """

    is_sparse = True

    def __init__(self, matrix: Csr) -> None:
        super().__init__(matrix.backend, matrix.shape, matrix.values.dtype)
        # 64-bit integers would round, so they are centered exactly in dense blocks.
        is_long_integer = self.backend.describe_dtype(self.stored_dtype) == ("int", 64)
        self._matrix = matrix if is_long_integer else matrix.astype(self.dtype)

    @functools.cached_property
    def _transposed(self) -> Csr:
        return self._matrix.transpose()

    @functools.cached_property
    def _partitioned(self) -> _RowPartitionedCsr:
        return _RowPartitionedCsr(self._matrix)

    @property
    def traits(self) -> SourceTraits:
        entry_count = self._matrix.values.shape[0]
        return super().traits._replace(
            element_count=SPARSE_ENTRY_COST * entry_count + sum(self.shape),
            requires_centering=False,
            sparse_gram_flop_count=SPARSE_PAIR_COST * entry_count**2 / max(self.shape[0], 1),
        )

    def read_block(self, rows: slice, columns: slice) -> Array:
        if columns.stop - columns.start < self.shape[1]:
            return self._transposed.select_rows(columns).to_dense().mT
        return self._matrix.select_rows(rows).to_dense()

    def select_rows(self, rows: slice) -> "SparseSource":
        return SparseSource(self._matrix.select_rows(rows))

    def transfer_to(self, backend: Backend, upload_block: Callable[[Array], Array]) -> LocalSource:
        with backend.enforce_full_precision():
            return SparseSource(self._matrix.transfer_to(backend))

    def find_nonfinite_value(self) -> NonFiniteError | None:
        xp = self.backend.xp
        return None if xp.all(xp.isfinite(self._matrix.values)) else super().find_nonfinite_value()

    def sum_columns(
        self, kernels: BlockKernels, preprocessing: Preprocessing, *, with_gram_matrix: bool
    ) -> ColumnSums:
        if preprocessing.requires_integer_split or (
            with_gram_matrix and not self._can_form_sparsely(preprocessing)
        ):
            return super().sum_columns(kernels, preprocessing, with_gram_matrix=with_gram_matrix)
        backend, xp = self.backend, self.backend.xp
        mean = backend.cast(preprocessing.mean_high, backend.accumulation_dtype)[0]
        scale = xp.ones_like(mean) if preprocessing.scale is None else preprocessing.scale[0]

        def sum_stored_entries(part: tuple[slice, Csr]) -> Array:
            rows, matrix = part
            entries = matrix.values - mean[matrix.column_indices]
            if preprocessing.scale is not None:
                entries /= scale[matrix.column_indices]
            weights = is_counted = xp.ones_like(entries)
            if self.weights is not None:
                weights = matrix.broadcast_to_entries(self.weights[rows])
                is_counted = backend.cast(weights > 0, entries.dtype)
            terms = is_counted, weights, weights * entries, weights * entries * entries
            return xp.stack([matrix.sum_by_column(term) for term in terms])

        totals = backend.executor.reduce_blocks(
            sum_stored_entries, self._partitioned.parts, operator.iadd
        )
        entry_counts, entry_weights, sums, squares = totals
        has_zeros = entry_counts < self.positive_weight_row_count
        zero_weights = xp.where(has_zeros, float(self.weight_sum) - entry_weights, 0.0)
        centered_zero = -mean / scale
        return ColumnSums(
            sums=sums + zero_weights * centered_zero,
            sums_of_squares=squares + zero_weights * centered_zero * centered_zero,
            gram_matrix=self._compute_uncentered_gram_matrix(kernels.dtype)
            if with_gram_matrix
            else None,
        )

    def _can_form_sparsely(self, preprocessing: Preprocessing) -> bool:
        # The first pass subtracts nothing, and is the only one unless a column's mean is large.
        is_cheaper = self.traits.sparse_gram_flop_count < math.prod(self.shape) * self.shape[1]
        is_identity = preprocessing.scale is None
        return is_cheaper and is_identity and not self.backend.xp.any(preprocessing.mean_high != 0)

    def _compute_uncentered_gram_matrix(self, dtype: DType) -> Array:
        """Return the weighted SᵀS, from sparse products of one triangle of panels."""
        backend, size = self.backend, self.shape[1]
        matrix = self._matrix.astype(backend.accumulation_dtype)
        if self.sqrt_weights is not None:
            factors = matrix.broadcast_to_entries(self.sqrt_weights[:, 0])
            matrix = matrix.replace_values(matrix.values * factors)
        transposed, slices = matrix.transpose(), split_range_evenly(size, _PANEL_COUNT)
        left_panels = [transposed.select_rows(columns) for columns in slices]
        right_panels = [panel.transpose() for panel in left_panels]
        gram_matrix = backend.zeros((size, size), dtype)

        def multiply_panels(pair: tuple[int, int]) -> None:
            i, j = pair
            tile = left_panels[i].multiply_sparse(right_panels[j])
            gram_matrix[slices[i], slices[j]], gram_matrix[slices[j], slices[i]] = tile, tile.mT

        pairs = list(itertools.combinations_with_replacement(range(len(slices)), 2))
        backend.executor.reduce_blocks(multiply_panels, pairs, lambda *_: None)
        return gram_matrix

    def apply_gram_matrix(
        self,
        kernels: BlockKernels,
        preprocessing: Preprocessing,
        vectors: Array,
        *,
        is_transposed: bool,
    ) -> Array:
        implicit = self._create_implicit_preprocessing(preprocessing)
        if implicit is None:
            return super().apply_gram_matrix(
                kernels, preprocessing, vectors, is_transposed=is_transposed
            )
        steps = self._multiply_columns, self._multiply_transposed
        product = self.backend.cast(vectors.mT, implicit.mean_high.dtype)
        for step in reversed(steps) if is_transposed else steps:
            product = step(implicit, product)
        return self.backend.cast(product.mT, vectors.dtype)

    def multiply_left(
        self, kernels: BlockKernels, preprocessing: Preprocessing, vectors: Array
    ) -> Array:
        implicit = self._create_implicit_preprocessing(preprocessing)
        if implicit is None:
            return super().multiply_left(kernels, preprocessing, vectors)
        columns = self.backend.cast(vectors.mT, implicit.mean_high.dtype)
        return self.backend.cast(self._multiply_transposed(implicit, columns).mT, vectors.dtype)

    def apply_affine_transform(self, get_transform: TransformProvider, dtype: DType) -> Array:
        transform = get_transform(self.backend, self.backend.accumulation_dtype).portable
        if transform.mean is not None:
            return super().apply_affine_transform(get_transform, dtype)
        product = self._partitioned.multiply_dense(transform.matrix)
        if transform.second_factor is not None:
            product = product @ transform.second_factor
        product += transform.bias
        return self.backend.cast(product, dtype)

    def _create_implicit_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing | None:
        """Return `preprocessing` with the whole mean in `mean_high`; None if it is too large."""
        if not can_center_implicitly(self.backend, preprocessing, self.dtype):
            return None
        local = preprocessing.select_columns(slice(self.origin[1], self.origin[1] + self.shape[1]))
        mean = self.backend.cast(local.mean_high, self.backend.accumulation_dtype)
        return Preprocessing(
            mean if local.mean_low is None else mean + local.mean_low,
            scale=local.scale,
        )

    def _multiply_columns(self, implicit: Preprocessing, columns: Array) -> Array:
        """Return `X @ columns`."""
        if implicit.scale is not None:
            columns = columns / implicit.scale.mT
        product = self._partitioned.multiply_dense(columns)
        product -= implicit.mean_high @ columns
        if self.sqrt_weights is not None:
            product *= self.sqrt_weights
        return product

    def _multiply_transposed(self, implicit: Preprocessing, columns: Array) -> Array:
        """Return `Xᵀ @ columns`."""
        if self.sqrt_weights is not None:
            columns = columns * self.sqrt_weights
        product = self._partitioned.multiply_transposed(columns)
        product -= implicit.mean_high.mT * self.backend.linalg.compute_column_sums(columns)
        if implicit.scale is not None:
            product /= implicit.scale.mT
        return product
