"""Data that move a block at a time: to the device that computes, or into the caller's array."""

import math
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from pca_xp._backends.arrays import Array, split_range, split_range_evenly
from pca_xp._backends.base import Backend
from pca_xp._backends.cost_model import TRANSFER_SECONDS_PER_BYTE
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend, is_array, select_compute_backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._data.source import LocalSource, Partition, Source, SourceTraits

BUFFER_BYTES = 64 << 20
# One core copies at a fraction of the rate of PCIe.
_MAX_COPY_THREADS = 8
_MIN_BYTES_PER_THREAD = 2 << 20
_CPU_BLOCKS_PER_CALL = 8  # enough for every thread, and little memory


class Copier:
    """Synchronous copies, for any library."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def upload_block(self, block: HostArray, dtype_name: str, out: Array | None = None) -> Array:
        """Return `block` on the device in that dtype. A bfloat16 block is given by its bits."""
        xp, backend = self.backend.xp, self.backend
        array = xp.asarray(np.array(block, _get_host_dtype(dtype_name)), device=backend.device)
        array = array.view(xp.bfloat16) if dtype_name == "bfloat16" else array
        if out is not None:
            out[...] = array
        return array

    def download_block(self, block: Array, out: HostArray) -> None:
        out[...] = self.backend.to_host(block)


class Event(Protocol):
    def synchronize(self) -> None: ...


class StreamOps(Protocol):
    """The CUDA streams and the pinned memory of one library. A buffer is a vector of bytes."""

    def create_stream(self) -> Any: ...

    def get_current_stream(self) -> Any: ...

    def record_event(self, stream: Any) -> Event: ...

    def allocate_pinned(self, byte_count: int) -> HostArray: ...

    def copy_to_device(self, target: Array, pinned: HostArray, stream: Any) -> None:
        """Enqueue the copy on `stream`, and return at once."""

    def copy_to_host(self, pinned: HostArray, source: Array) -> None:
        """Copy on the current stream, and wait for it."""


class _Slot(NamedTuple):
    pinned: HostArray
    staging: Array  # on the device
    copied: Event  # `pinned` may be overwritten after it
    consumed: Event  # `staging` may be overwritten after it


class PinnedCopier(Copier):
    """Uploads through two pinned buffers on a side stream, which overlap with the current stream.

    Host threads fill one buffer while the other is in flight. The side stream writes only into
    staging buffers, so the allocator of the library never sees an array on two streams.
    """

    def __init__(self, backend: Backend, ops: StreamOps) -> None:
        super().__init__(backend)
        self._ops, self._stream, self._slots = ops, ops.create_stream(), list[_Slot]()
        self._pool = ThreadPoolExecutor(_MAX_COPY_THREADS)
        weakref.finalize(self, _release_slots, self._slots)

    def upload_block(self, block: HostArray, dtype_name: str, out: Array | None = None) -> Array:
        backend, ops, host_dtype = self.backend, self._ops, _get_host_dtype(dtype_name)
        if out is None:
            dtype = getattr(backend.xp, dtype_name)
            out = backend.xp.empty(block.shape, dtype=dtype, device=backend.device)
        if not block.size:
            return out
        line_bytes, current = block[0].size * host_dtype.itemsize, ops.get_current_stream()
        for lines in split_range(len(block), max(BUFFER_BYTES // line_bytes, 1)):
            part = block[lines]
            byte_count = len(part) * line_bytes
            slot = self._acquire_slot(byte_count)
            pinned, staging = slot.pinned[:byte_count], slot.staging[:byte_count]
            self._copy_in_threads(pinned.view(host_dtype).reshape(part.shape), part)
            self._stream.wait_event(slot.consumed)
            ops.copy_to_device(staging, pinned, self._stream)
            current.wait_event(copied := ops.record_event(self._stream))
            out[lines] = staging.view(out.dtype).reshape(part.shape)
            self._slots.append(slot._replace(copied=copied, consumed=ops.record_event(current)))
        return out

    def download_block(self, block: Array, out: HostArray) -> None:
        if block.itemsize < 4:  # NumPy may lack the dtype
            return super().download_block(block, out)
        source = self.backend.to_contiguous(block).reshape(-1).view(self.backend.xp.uint8)
        pinned = self._ops.allocate_pinned(source.shape[0])
        self._ops.copy_to_host(pinned, source)
        return self._copy_in_threads(out, pinned.view(f"f{block.itemsize}").reshape(out.shape))

    def _acquire_slot(self, byte_count: int) -> _Slot:
        """Return the older of the two slots, once its last copy has left the host."""
        if len(self._slots) == 2:
            slot = self._slots.pop(0)
            slot.copied.synchronize()
            if len(slot.pinned) >= byte_count:
                return slot
        backend, ops = self.backend, self._ops
        staging = backend.xp.empty((byte_count,), dtype=backend.xp.uint8, device=backend.device)
        # The allocator may return memory that earlier work on the current stream still uses.
        allocated = ops.record_event(ops.get_current_stream())
        return _Slot(
            pinned=ops.allocate_pinned(byte_count),
            staging=staging,
            copied=allocated,
            consumed=allocated,
        )

    def _copy_in_threads(self, target: HostArray, source: HostArray) -> None:
        def copy_lines(lines: slice) -> None:
            target[lines] = source[lines]

        limits = target.nbytes // _MIN_BYTES_PER_THREAD, os.cpu_count() or 1, _MAX_COPY_THREADS
        slices = split_range_evenly(len(target), min(limits))
        map_function: Callable[..., Any] = self._pool.map if len(slices) > 1 else map
        list(map_function(copy_lines, slices))


def create_copier(backend: Backend) -> Copier:
    """Return a copier for one thread, within the backend's `enforce_full_precision`."""
    ops = backend.executor.create_stream_ops()
    return Copier(backend) if ops is None else PinnedCopier(backend, ops)


def _get_host_dtype(dtype_name: str) -> np.dtype[Any]:
    return np.dtype("int16" if dtype_name == "bfloat16" else dtype_name)


def _release_slots(slots: list[_Slot]) -> None:
    for slot in slots:  # a pinned buffer must outlive its copy
        slot.copied.synchronize()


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
