"""Functions of rows, applied a block at a time: on another device, or into the caller's array."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._backends.transfer import create_copier
from pca_xp._core.slicing import split_range
from pca_xp._data.dense import DenseSource
from pca_xp._data.source import LocalSource, Source
from pca_xp._data.sparse import SparseSource
from pca_xp._data.transferred import MAX_BLOCK_BYTES, BlockUploader, can_transfer

_CPU_BLOCKS_PER_CALL = 8  # enough for every thread, and little memory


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
    with origin.select_device():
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
    with backend.select_device():
        copier = create_copier(backend) if uploader is None else uploader.copier
    model = backend.cost_model
    block_bytes = (
        MAX_BLOCK_BYTES if model.read_seconds else _CPU_BLOCKS_PER_CALL * model.block_bytes
    )

    def compute_block(block: LocalSource) -> Array:
        if uploader is None:
            return function(block)
        if isinstance(block, SparseSource):
            return function(block.transfer_to(backend))
        uploaded = DenseSource(uploader.upload_block(block.array), backend)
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
            out[rows, ...] = target.transfer_array(result, backend, out.dtype)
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
