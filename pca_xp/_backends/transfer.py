"""Copies of blocks between the host and the device of a backend."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from pca_xp._backends.arrays import Array, split_range, split_range_evenly
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import HostArray

BUFFER_BYTES = 64 << 20
# One core copies at a fraction of the rate of PCIe.
_MAX_COPY_THREADS = 8
_MIN_BYTES_PER_THREAD = 2 << 20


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
