"""Which columns are features, labels or row names, and which are skipped."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pca_xp._cli.reading import cells
from pca_xp._cli.reading.batches import Batch, BatchReader
from pca_xp._cli.reading.options import (
    ReadOptions,
    find_feature_indices,
    find_index,
    select_columns,
)
from pca_xp._cli.reading.parsing import match_cells, normalize_cells
from pca_xp._cli.reading.table import make_names_unique
from pca_xp._data.frames import format_names

NO_FEATURE_MESSAGE = "no column is numeric. Pass a table of numbers, or its --delimiter."
_SAMPLE_CELL_COUNT = 200
_TOTAL_ROW_NAMES = pa.array(
    ["total", "totals", "sum", "subtotal", "grand total", "mean", "average"]
)
_search_id_name = re.compile(r"(?i:^id[\W_]|(^|[\W_])(id|uid|row ?names?)$)|[a-z](Id|ID)$").search
# These names can also be those of measurements, so the values must look like identifiers too.
_search_key_name = re.compile(
    r"(^|[\W_])(index|idx|row|no\.?|nr|number|key|code|sample|subject|patient|identifier)$|id$",
    re.IGNORECASE,
).search


class ColumnRoles:
    """Classifies each column by its first values."""

    def __init__(self, reader: BatchReader, options: ReadOptions, first_batch: Batch) -> None:
        self.names = names = make_names_unique(reader.names or [""] * len(reader.dtypes))
        indices, self.skip_reasons = select_columns(names, options)
        self.label_index = None
        if options.label_column is not None and not options.transpose:
            self.label_index = find_index(names, options.label_column, "--label")
            if self.skip_reasons.get(self.label_index) != "--skip":
                self.skip_reasons[self.label_index] = "label"
        self._unclassified_indices: list[int] = []  # they have had no values so far
        is_automatic = not options.selected_columns
        if options.feature_names is not None and reader.names and not options.transpose:
            indices, is_automatic = self._select_model_columns(options.feature_names), False
        requested_indices = set() if is_automatic else set(indices)
        for index in set(range(reader.row_name_count)) - requested_indices:
            if self.skip_reasons.get(index) not in ("--skip", "label"):
                self.skip_reasons[index] = "row names"
        for index in self._exclude_skipped(indices):
            dtype = reader.dtypes[index]
            if not (is_string(dtype) or _is_numeric(dtype) or pa.types.is_null(dtype)):
                if not is_automatic:
                    raise ValueError(f"column {names[index]!r} has the dtype {dtype}, not numbers.")
                self.skip_reasons[index] = "not numeric"
        if is_automatic:
            self._skip_identifiers(first_batch, self._exclude_skipped(indices))
            candidates = self._exclude_skipped(indices)
            self._unclassified_indices = [i for i in candidates if is_string(reader.dtypes[i])]
            self.classify_columns(first_batch)
        self.feature_indices = self._exclude_skipped(indices)
        if not self.feature_indices:
            raise ValueError(NO_FEATURE_MESSAGE)
        self.row_name_indices = [
            index
            for index in range(max(reader.row_name_count, 1))
            if self.skip_reasons.get(index) not in (None, "--skip", "label", "not numeric")
        ]

    def classify_columns(self, batch: Batch) -> None:
        """Skip the columns whose first values are in `batch` and are mostly text."""
        if not (indices := self._unclassified_indices):
            return
        text = normalize_cells(batch.get_cells(indices))
        is_present = np.asarray(text.is_valid()).reshape(-1, len(indices))
        is_number = match_cells(text, cells.ANY_NUMBER_PATTERN).reshape(is_present.shape)
        for position in np.flatnonzero((is_present & ~is_number).any(axis=0)):
            flat_indices = np.flatnonzero(is_present[:, position]) * len(indices) + position
            sample = text.take(flat_indices[:: len(flat_indices) // _SAMPLE_CELL_COUNT + 1])
            if not cells.is_mostly_numeric(sample.to_pylist()):
                self.skip_reasons[indices[position]] = "text"
        self._unclassified_indices = np.compress(~is_present.any(axis=0), indices).tolist()

    def find_total_row(self, batch: Batch) -> int | None:
        """Return the index of a row whose name suggests that it aggregates the others."""
        if 0 not in self.row_name_indices and self.skip_reasons.get(0) != "label":
            return None
        names = pc.ascii_lower(pc.utf8_trim(batch.get_column(0), " :"))
        row = pc.index(pc.is_in(names, _TOTAL_ROW_NAMES), True).as_py()
        return row if row >= 0 else None

    def _select_model_columns(self, feature_names: Sequence[str]) -> list[int]:
        indices = find_feature_indices(self.names, feature_names)
        if conflicts := [self.names[index] for index in indices if index in self.skip_reasons]:
            raise ValueError(
                f"the model requires the columns {format_names(conflicts)}. "
                "Do not exclude them with --columns, --skip or --label."
            )
        other_indices = set(range(len(self.names))) - set(indices)
        self.skip_reasons = dict.fromkeys(other_indices, "not in the model") | self.skip_reasons
        return indices

    def _exclude_skipped(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if index not in self.skip_reasons]

    def _skip_identifiers(self, batch: Batch, indices: list[int]) -> None:
        for index in indices:
            is_id = _search_id_name(self.names[index])
            if not is_id and not _search_key_name(self.names[index]):
                continue
            text = normalize_cells(batch.get_cells([index])).drop_null()
            is_integer = len(text) and match_cells(text, r"^-?\d+(\.0)?$").all()
            if is_integer and (is_id or _is_key_sequence(text)):
                self.skip_reasons[index] = "identifier; --columns includes it"


def is_string(dtype: Any) -> bool:
    return dtype in (pa.string(), pa.large_string())


def is_exact_in_float32(dtype: Any) -> bool:
    return _is_numeric(dtype) and (dtype.bit_width < 32 or dtype == pa.float32())


def _is_numeric(dtype: Any) -> bool:
    predicates = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean
    return any(predicate(dtype) for predicate in predicates)


def _is_key_sequence(text: Any) -> bool:
    values = text.cast(pa.float64()).to_numpy()
    is_counter = len(values) > 4 and (np.diff(values) == 1).all()
    return is_counter or (values.min() >= 10**5 and len(text.unique()) == len(text))
