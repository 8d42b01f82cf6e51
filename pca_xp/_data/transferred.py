"""Data that are computed on another device than the one that holds them."""

from dataclasses import dataclass
from typing import Self

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.cost_model import TRANSFER_SECONDS_PER_BYTE
from pca_xp._backends.registry import get_backend
from pca_xp._backends.transfer import BUFFER_BYTES, create_copier
from pca_xp._data.dense import DenseSource
from pca_xp._data.partition import Partition, SourceTraits
from pca_xp._data.source import LocalSource, Source
from pca_xp._data.sparse import SparseSource
from pca_xp._data.stored import SlicedSource
from pca_xp._data.validation import validate_memory

MAX_BLOCK_BYTES = 2 * BUFFER_BYTES  # what can be copied while the block before it is multiplied
_MAX_RESIDENT_FRACTION = 0.5  # of the free memory; the fit needs the rest


class BlockUploader:
    """Moves blocks of `source` to `backend`, in their stored dtype where it has that."""

    def __init__(self, source: Source, backend: Backend) -> None:
        name = source.backend.get_dtype_name(source.stored_dtype)
        bits = source.backend.get_bits(source.dtype)
        if source.backend.get_bits(source.stored_dtype) > 64:
            raise ValueError(
                f"X has the dtype {name}, which {backend.device} lacks. Convert X to float64, or "
                "pass device=None."
            )
        is_supported = hasattr(backend.xp, name) and (bits < 64 or backend.supports_float64)
        self._dtype_name = name if is_supported else "float32"
        self.dtype = getattr(backend.xp, self._dtype_name)
        with backend.select_device():
            self.copier = create_copier(backend)

    def upload_block(self, block: Array, out: Array | None = None) -> Array:
        origin = get_backend(block)
        if self._dtype_name == "bfloat16":
            block = origin.detach(block).view(origin.xp.int16)
        return self.copier.upload_block(origin.to_host(block), self._dtype_name, out)


@dataclass
class _ResidentCopy:
    array: Array
    row_count: int = 0  # that have been uploaded


class TransferSource(LocalSource):
    """A matrix that moves to `backend` a block at a time, and stays there if it fits."""

    max_workers = 1  # the uploader serves one thread

    def __init__(self, host_source: DenseSource | SlicedSource, backend: Backend) -> None:
        self.host_source, self._uploader = host_source, BlockUploader(host_source, backend)
        super().__init__(backend, host_source.known_shape, self._uploader.dtype)
        self._resident: _ResidentCopy | None = None
        is_resident = (
            self.byte_count < _MAX_RESIDENT_FRACTION * backend.executor.get_free_memory_bytes()
        )
        if is_resident and backend.can_assign_items:
            with backend.select_device():
                array = backend.xp.empty(self.shape, dtype=self.stored_dtype, device=backend.device)
            self._resident = _ResidentCopy(array)

    @property
    def traits(self) -> SourceTraits:
        host = self.host_source.traits
        seconds = TRANSFER_SECONDS_PER_BYTE * self.byte_count / max(host.element_count, 1)
        return host._replace(
            bits=self.backend.get_bits(self.dtype),
            prefers_transposed=host.prefers_transposed
            or (self._resident is not None and host.row_count < host.feature_count),
            is_dense=True,
            is_small=False,
            is_lazy=False,
            is_plain=True,
            requires_centering=True,
            read_seconds_per_element=0
            if self._resident
            else seconds + host.read_seconds_per_element,
        )

    def attach_weights(self, weights: Array) -> Self:
        weighted, origin = super().attach_weights(weights), self.host_source.backend
        host_weights = origin.transfer_array(weights, self.backend, origin.accumulation_dtype)
        weighted.host_source = self.host_source.attach_weights(host_weights)
        return weighted

    def split_blocks(self, partition: Partition, line_length: int | None = None) -> list[slice]:
        if not (self._resident and self._resident.row_count == self.shape[0]):
            block_bytes = partition.block_bytes or self.backend.cost_model.block_bytes
            partition = partition._replace(block_bytes=min(block_bytes, MAX_BLOCK_BYTES))
        return super().split_blocks(partition, line_length)

    def read_block(self, rows: slice, columns: slice) -> Array:
        read_host_block, resident = self.host_source.read_block, self._resident
        if resident is None:
            return self._uploader.upload_block(read_host_block(rows, columns))
        step = max(MAX_BLOCK_BYTES * self.shape[0] // self.byte_count, 1)
        while resident.row_count < rows.stop:
            missing = slice(resident.row_count, min(resident.row_count + step, rows.stop))
            block = read_host_block(missing, slice(0, self.shape[1]))
            self._uploader.upload_block(block, resident.array[missing, :])
            resident.row_count = missing.stop
        return resident.array[rows, columns]

    def read_sample_rows(self) -> Array:
        return self._uploader.upload_block(self.host_source.read_sample_rows())


def can_transfer(source: Source, backend: Backend) -> bool:
    """Return whether `backend` computes `source`. Data with a derivative stay in their graph."""
    if backend is source.backend or source.is_transformed:
        return False
    if source.is_scheduled:
        raise ValueError(
            "device= cannot move a Dask array, whose chunks are computed by its workers. Pass "
            "device=None, and move the chunks with X.map_blocks(cupy.asarray)."
        )
    return True


def transfer_source(source: Source, backend: Backend) -> Source:
    """Return the data of `source` as a source on `backend`."""
    if not can_transfer(source, backend):
        return source
    if isinstance(source, SparseSource):
        return source.transfer_to(backend)
    assert isinstance(source, DenseSource | SlicedSource)
    is_matrix = len(source.known_shape) == 2
    if isinstance(source, SlicedSource) or (is_matrix and source.byte_count > MAX_BLOCK_BYTES):
        return TransferSource(source, backend)
    remedy = "Fit fewer matrices at a time."
    validate_memory(backend, source.byte_count, "A batch of matrices", remedy)
    with backend.select_device():
        return DenseSource(BlockUploader(source, backend).upload_block(source.array), backend)
