"""Data that move a block at a time: to the device that computes, or into the caller's array."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pca_xp._backends.arrays import Array, split_range
from pca_xp._backends.base import Backend
from pca_xp._backends.cost_model import TRANSFER_SECONDS_PER_BYTE
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend, is_array, select_compute_backend
from pca_xp._backends.transfer import BUFFER_BYTES, create_copier
from pca_xp._data.source import LocalSource, Partition, Source, SourceTraits

_CPU_BLOCKS_PER_CALL = 8  # enough for every thread, and little memory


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
        with backend.enforce_full_precision():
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

    def __init__(self, host_source: Source, backend: Backend) -> None:
        self.host_source, self._uploader = host_source, BlockUploader(host_source, backend)
        super().__init__(backend, host_source.known_shape, self._uploader.dtype)
        self._resident: _ResidentCopy | None = None
        is_resident = (
            self.byte_count < _MAX_RESIDENT_FRACTION * backend.executor.get_free_memory_bytes()
        )
        if is_resident and backend.can_assign_items:
            with backend.enforce_full_precision():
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


def select_backend(device: Any, source: Source) -> Backend:
    return select_compute_backend(device, source.backend, source.stored_dtype)


def transfer_source(source: Source, device: Any) -> Source:
    """Return the data of `source` as a source on the backend that `device` selects."""
    if not can_transfer(source, backend := select_backend(device, source)):
        return source
    is_matrix = source.array is not None and len(source.known_shape) == 2
    if source.is_lazy or (is_matrix and source.byte_count > MAX_BLOCK_BYTES):
        return TransferSource(source, backend)
    with backend.enforce_full_precision():
        return source.transfer_to(backend, BlockUploader(source, backend).upload_block)


def apply_on_device(
    function: Callable[[Source], Array], source: Source, backend: Backend, output_size: int
) -> Array:
    """Return `function(source)` where `source` is, computed on `backend`.

    The result has at most `output_size` values for each row of a matrix.
    """
    if not can_transfer(source, backend):
        return function(source)
    origin, results = source.backend, list[Any]()

    def get_output(block: Array) -> Array:
        if not results:
            bits = backend.get_bits(block.dtype)
            is_bfloat16 = backend.get_dtype_name(block.dtype) == "bfloat16"  # which NumPy lacks
            shape = source.known_shape[0], *block.shape[1:]
            results.append(np.empty(shape, np.float32 if is_bfloat16 else f"float{bits}"))
            results.append(source.stored_dtype if bits < 32 else origin.get_float_dtype(bits))
        return results[0]

    _write_blocks(function, source, backend, output_size, get_output)
    with origin.enforce_full_precision():
        return origin.cast(origin.xp.asarray(results[0], device=origin.device), results[1])


def apply_into_array(
    function: Callable[[Source], Array], source: Source, backend: Backend, out: Any
) -> None:
    """Write `function(source)`, computed on `backend`, into the validated `out`."""
    if source.is_scheduled:
        raise ValueError(
            "The scores of a Dask array are lazy, so they cannot be written into out. Call "
            "transform(X).store(out)."
        )
    if source.is_transformed:
        raise ValueError("X carries a derivative, which out cannot hold. Omit out, or detach X.")
    _write_blocks(function, source, backend, out.shape[-1], lambda _: out)


def _write_blocks(
    function: Callable[[Source], Array],
    source: Source,
    backend: Backend,
    output_size: int,
    get_output: Callable[[Array], Any],
) -> None:
    uploader = None if backend is source.backend else BlockUploader(source, backend)
    with backend.enforce_full_precision():
        copier = create_copier(backend) if uploader is None else uploader.copier
    model = backend.cost_model
    block_bytes = (
        MAX_BLOCK_BYTES if model.read_seconds else _CPU_BLOCKS_PER_CALL * model.block_bytes
    )

    def compute_block(block: LocalSource) -> Array:
        if uploader is None:
            return function(block)
        uploaded = block.transfer_to(backend, uploader.upload_block)
        uploaded.origin = block.origin
        return function(uploaded)

    def write_block(block: LocalSource, result: Array) -> None:
        out = get_output(result)
        rows = slice(block.origin[0], block.origin[0] + block.shape[0])
        name = (get_backend(out) if is_array(out) else NUMPY_BACKEND).get_dtype_name(out.dtype)
        is_narrowed = name in ("float16", "float32") and name != backend.get_dtype_name(
            result.dtype
        )
        if is_narrowed:
            result = backend.cast(result, getattr(backend.xp, name))
        is_unchecked = (uploader or is_narrowed) and math.prod(result.shape)
        if is_unchecked and not backend.compute_magnitude_bound(result) < math.inf:
            # The caller gets the errors of its own library.
            origin = block.backend
            on_origin = origin.transfer_array(result, backend, block.dtype)
            block.validate_result(origin.cast(on_origin, getattr(origin.xp, name, block.dtype)))
        if isinstance(out, np.ndarray):
            copier.download_block(result, out[rows])
        elif is_array(out):
            target = get_backend(out)
            target.assign_rows(out, rows, target.transfer_array(result, backend, out.dtype))
        else:
            out[rows] = backend.to_host(result)

    def write_chunk(chunk: LocalSource) -> None:
        pending = None
        with backend.enforce_full_precision():
            for block in _iterate_blocks(chunk, block_bytes, output_size):
                result = compute_block(block)  # its upload overlaps with the pending product
                if pending:
                    write_block(*pending)
                pending = block, result
            assert pending is not None
            write_block(*pending)

    source.reduce_chunks(write_chunk, lambda *_: None)


def _iterate_blocks(
    chunk: LocalSource, block_bytes: int, output_size: int
) -> Iterator[LocalSource]:
    """Yield at least one range of the first axis, which for a batched fit is the whole batch."""
    row_count, *_, feature_count = chunk.shape
    row_bytes = max(feature_count, output_size) * chunk.backend.get_bits(chunk.dtype) // 8
    step = max(block_bytes // row_bytes, 1)
    if len(chunk.shape) > 2 or row_count <= step:
        yield chunk
        return
    for rows in split_range(row_count, step):
        block = chunk.select_rows(rows)
        block.origin = chunk.origin[0] + rows.start, 0
        yield block
