"""Matrices in temporary files, which have no name and therefore cannot outlast the process."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from pca_xp._cli.reading.table import MISSING_VALUE_MESSAGE, Table
from pca_xp._core.dtype_limits import HostArray

_MAX_PENDING_ITEMS = 3


def write_memmap[T](items: Iterable[T], create_block: Callable[[T], HostArray]) -> HostArray:
    """Return the stacked blocks of `items`, mapped from a temporary file.

    A second thread creates and writes each block, in order, while the next items are read.
    """

    def write_block(item: T) -> tuple[tuple[int, ...], Any]:
        block = np.ascontiguousarray(create_block(item))
        file.write(block.ravel().data)
        return block.shape, block.dtype

    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(1) as executor:
        futures = []
        for item in items:
            futures.append(executor.submit(write_block, item))
            if len(futures) > _MAX_PENDING_ITEMS:
                futures[-1 - _MAX_PENDING_ITEMS].result()
        shapes, dtypes = zip(*(future.result() for future in futures), strict=True)
        file.flush()
        if not (row_count := sum(shape[0] for shape in shapes)):
            raise ValueError("every row has a missing value. Exclude such columns with --skip.")
        return np.memmap(file, dtypes[0], "r", shape=(row_count, shapes[0][1]))


def compute_offsets(block: HostArray) -> HostArray:
    """Return a value of each column whose values are similar and near or beyond 2**53, else 0.

    The result is NaN for a column without values.
    """
    low, high = (bound.reduce(block).astype(np.float64) for bound in (np.fmin, np.fmax))
    is_large = (abs(low) >= 2.0**52) & (abs(low) <= 2.0**64) & (high / 2 - low / 2 < abs(low) / 8)
    return low * is_large


def subtract_offsets(values: HostArray, offsets: HostArray) -> HostArray:
    """Return `values - offsets` in float64, without first rounding `values`."""
    if values.dtype.kind == "f":
        return (values - offsets).astype(np.float64)
    low_bits = values & 2047  # without these 11 bits, a 64-bit integer is exact in float64
    return (values ^ low_bits).astype(np.float64) - offsets + low_bits


def select_values(table: Table, indices: Sequence[int] | HostArray, missing_policy: str) -> Table:
    """Copy the columns at `indices`, and apply the policy to the rows that have missing values."""
    is_complete = np.ones(len(table.values), bool)

    def select_block(rows: slice) -> HostArray:
        block = table.values[rows].take(indices, axis=1)
        if missing_policy != "keep" and (is_missing := np.isnan(block)).any():
            if missing_policy == "error":
                row, column = np.argwhere(is_missing)[0].tolist()
                location = table.format_location(rows.start + row, indices[column])
                raise ValueError(f"{location} {MISSING_VALUE_MESSAGE}")
            is_complete[rows] = ~is_missing.any(axis=1)
        return block[is_complete[rows]]

    values = write_memmap(table.iterate_row_slices("checking"), select_block)
    dropped_count, passthrough = len(is_complete) - len(values), table.passthrough_columns
    note = f"Dropped {dropped_count:,} row(s) with missing values"
    return replace(
        table,
        values=values,
        feature_names=table.feature_names and [table.feature_names[i] for i in indices],
        format_row=lambda row: table.format_row(int(np.flatnonzero(is_complete)[row])),
        format_feature=lambda feature: table.format_feature(indices[feature]),
        offsets=None if table.offsets is None else table.offsets[indices],
        passthrough_columns=passthrough.filter(is_complete) if passthrough else None,
        notes=(*table.notes, note) if dropped_count else table.notes,
    )
