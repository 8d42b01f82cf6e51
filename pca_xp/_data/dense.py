"""Arrays in memory as a source."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

from pca_xp._backends.arrays import AffineTransform, Array, DType, divide_rounding_up
from pca_xp._backends.base import Backend
from pca_xp._backends.csr import get_sparse_adapter
from pca_xp._backends.kernels import BlockKernels, select_fast_transform_kernels
from pca_xp._backends.registry import find_dense_backend, get_backend
from pca_xp._data.source import LocalSource, SourceTraits, TransformVariants
from pca_xp._data.sparse import SparseSource
from pca_xp._data.validation import (
    convert_to_dense,
    validate_memory,
    validate_real_dtype,
    validate_shape,
)


class DenseSource(LocalSource):
    """An array that can be sliced: in memory, on a device or mapped from a file."""

    def __init__(self, array: Array, backend: Backend) -> None:
        validate_shape(shape := tuple(array.shape))
        validate_real_dtype(backend, array.dtype, "X")
        super().__init__(backend, shape, array.dtype)
        self.array: Array = array

    @property
    def is_small(self) -> bool:
        is_tall = self.shape[-1] < self.shape[-2]
        max_element_count = self.backend.cost_model.max_small_input_elements
        return is_tall and self.weights is None and math.prod(self.shape) <= max_element_count

    @property
    def traits(self) -> SourceTraits:
        *batch_shape, row_count, feature_count = self.shape
        model, bits = self.backend.cost_model, self.backend.get_bits(self.dtype)
        element_count, is_small = math.prod(self.shape), self.is_small
        return SourceTraits(
            batch_size=math.prod(batch_shape),
            row_count=row_count,
            feature_count=feature_count,
            bits=bits,
            element_count=element_count,
            prefers_transposed=row_count < feature_count,
            is_dense=True,
            is_plain=not is_small and self.backend.executor.can_use_fast_kernels(self.array),
            is_small=is_small,
            requires_centering=element_count * bits > 8 * model.block_bytes,
        )

    def read_block(self, rows: slice, columns: slice) -> Array:
        if (rows.stop - rows.start, columns.stop - columns.start) == self.shape[-2:]:
            return self.array
        return self.array[..., rows, columns]

    def select_rows(self, rows: slice) -> "DenseSource":
        return DenseSource(self.array[rows, :], self.backend)

    def transfer_to(self, backend: Backend, upload_block: Callable[[Array], Array]) -> LocalSource:
        validate_memory(backend, self.byte_count, "A batch of matrices", "Fit fewer at a time.")
        return DenseSource(upload_block(self.array), backend)

    def read_sample_rows(self) -> Array:
        backend, step = self.backend, self._compute_sample_step()
        if self.weights is None or self.weights.ndim > 1:  # see `attach_weights`
            return self.array[..., ::step, :]
        return backend.take_rows(self.array, backend.xp.nonzero(self.weights > 0)[0][::step])

    def _compute_sample_step(self) -> int:
        model, row_length = self.backend.cost_model, math.prod(self.shape) // self.shape[-2]
        sample_size = min(
            max(model.block_bytes // (2 * row_length), 1), model.mean_sample_row_count
        )
        row_count = self.positive_weight_row_count if len(self.shape) == 2 else self.shape[-2]
        return divide_rounding_up(row_count, sample_size)

    def map_blocks(
        self,
        function: Callable[[Array], Array],
        output_size: int,
        min_block_length: int,
        block_bytes: int | None = None,
    ) -> Array:
        if not self.backend.executor.can_slice_rows(self.array):
            return function(self.array)
        return super().map_blocks(function, output_size, min_block_length, block_bytes)

    def map_transform(
        self, kernels: BlockKernels, transform: AffineTransform, dtype: DType
    ) -> Array:
        mean, matrix, second_factor, bias, _ = transform
        is_product = mean is None and second_factor is None and self.array.ndim == matrix.ndim == 2
        if (
            is_product
            and self.stored_dtype == matrix.dtype == dtype
            and not kernels.requires_scaling
        ):
            return self.backend.linalg.multiply_add_large(self.array, matrix, bias)
        return super().map_transform(kernels, transform, dtype)

    def select_transform_kernels(
        self, variants: TransformVariants
    ) -> tuple[BlockKernels, AffineTransform]:
        transform, is_folded = variants.split, variants.portable.mean is None
        if transform is not None:
            fast = select_fast_transform_kernels(
                self.backend, self.array, transform, is_mean_folded=is_folded
            )
            if fast is not None:
                return fast, transform
        return super().select_transform_kernels(variants)

    def detach_gradients(self) -> Self:
        array = self.backend.detach(self.array)
        return self if array is self.array else self.replace_array(array)

    def attach_weights(self, weights: Array) -> Self:
        """Where each matrix has its own weights, replace rows of weight zero by a valid row."""
        if weights.ndim == 1:
            return super().attach_weights(weights)
        xp, array = self.backend.xp, self.array
        indices = xp.argmax(weights, axis=-1)[..., None, None]
        indices = xp.broadcast_to(indices, (*self.shape[:-2], 1, self.shape[-1]))
        valid_rows = xp.take_along_axis(self.backend.detach(array), indices, axis=-2)
        return (
            super()
            .attach_weights(weights)
            .replace_array(xp.where(weights[..., None] > 0, array, valid_rows))
        )

    def replace_array(self, array: Array) -> Self:
        """Return a source of other values for the same rows, with their weights."""
        other = copy.copy(self)
        other.array = array
        other.shape = other.known_shape = tuple(array.shape)
        return other


class RowSubsetSource(LocalSource):
    """The rows `indices` of a dense matrix, gathered a block at a time."""

    def __init__(self, array: Array, indices: Array, backend: Backend) -> None:
        super().__init__(backend, (indices.shape[0], array.shape[1]), array.dtype)
        self._array, self._indices = array, indices

    @property
    def traits(self) -> SourceTraits:
        traits = DenseSource(self._array[: self.shape[0]], self.backend).traits
        return traits._replace(
            is_small=False, is_plain=self.backend.executor.can_use_fast_kernels(self._array)
        )

    def read_block(self, rows: slice, columns: slice) -> Array:
        return self.backend.take_rows(self._array[:, columns], self._indices[rows])

    def read_sample_rows(self) -> Array:
        indices = self._indices if self.weights is None else self._indices[self.weights > 0]
        step = divide_rounding_up(indices.shape[0], self.backend.cost_model.mean_sample_row_count)
        return self.backend.take_rows(self._array, indices[::step])


def create_local_source(x: Any) -> LocalSource:
    """Wrap an array, a sparse matrix or nested lists."""
    if backend := find_dense_backend(x):
        return DenseSource(x, backend)
    if hasattr(x, "to_scipy_sparse"):  # pydata/sparse, the usual sparse chunk of Dask
        x = x.to_scipy_sparse()
    if adapter := get_sparse_adapter(x):
        csr_class, backend = adapter
        validate_shape(x.shape, "A sparse matrix")
        validate_real_dtype(backend, x.dtype, "X")
        with backend.enforce_full_precision():
            return SparseSource(csr_class.from_sparse(x))
    x = convert_to_dense(x, "X")
    return DenseSource(x, get_backend(x))
