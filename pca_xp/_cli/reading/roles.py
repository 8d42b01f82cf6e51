"""Which columns are text or identifiers, and which rows are blank or totals, by their values."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from pca_xp._cli.reading.cells import is_name, is_number, match_cells, normalize_cells
from pca_xp._cli.reading.table import Table
from pca_xp._core.dtype_limits import HostArray

COUNTER_REASON = "counts the rows; --columns includes it"
IDENTIFIER_REASON = "identifier; --columns includes it"
MAX_TEXT_ROWS = 30  # above or below the data
_MIN_SEQUENCE_LENGTH = 5  # fewer values are often in order by chance
_MIN_CODE_DIGITS = 7
_MIN_INCREASING_FRACTION = 0.9  # several sorted lists may have been joined
_SCREENED_ROW_COUNT = 16
# Unsorted identifiers have the values of a count, so only the word "id" can reveal them.
has_id_name = re.compile(r"(?i:^id[\W_]|(^|[\W_])(id|uid|row ?names?)$)|[a-z](Id|ID)$").search
# A number with a unit or a prefix, or several numbers that the delimiter did not separate.
_match_quantity = re.compile(
    r"(?!\d+\.\d+\.\d+$|\d+[A-H]$)"  # 31.12.2024 and 1A are names
    r"[-+(]?([$€£¥<>≤≥~]?) ?[-+]?\d[\d.,]*+(?:[\s;|]++[-+]?[\d.,][-+\d.,eE]*+)* ?([^\d.,\s]{0,6})"
).fullmatch

# Totals are sought among the first and the last rows, in evenly spaced columns.
_HEAD_ROW_COUNT, _TAIL_ROW_COUNT, _MAX_COMPARED_COLUMNS = 1000, 6, 12
# The probabilities of a match by chance, below which a row is a total or may be one.
_MAX_EDGE_CHANCE, _MAX_INTERIOR_CHANCE, _MAX_AMBIGUOUS_CHANCE = 1e-3, 1e-7, 0.03


def is_mostly_numeric(number_count: int, text_count: int, examples: list[str]) -> bool:
    """Return whether a column has more numbers than names. `examples` are some of its text cells.

    Numbers with the column's most frequent unit, such as % or kg, count as numbers.
    """
    names = list(filter(is_name, examples))
    units = Counter(match.groups() for match in map(_match_quantity, names) if match)
    quantity_count, weight = max(units.values(), default=0), text_count / len(examples)
    numeric_count = number_count + weight * (quantity_count + sum(map(is_number, examples)))
    return numeric_count > 0 and numeric_count >= weight * (len(names) - quantity_count)


def has_mixed_names(column: Any) -> bool:
    """Return whether distinct integers and text are row names, as in 1, 7, 1a or 1, 2, X."""
    cells = normalize_cells(column).drop_null()
    is_integer = match_cells(cells, r"^\d+$")
    if not is_integer.any() or len(cells.unique()) < len(cells):
        return False
    integers = cells.filter(is_integer).cast(pa.float64()).to_numpy()
    words = cells.filter(~is_integer).to_pylist()
    is_ordered = len(integers) > 1 and (np.diff(integers) == 1).all()
    is_ordered |= len(integers) >= _MIN_SEQUENCE_LENGTH and (np.diff(integers) > 0).all()
    return all(is_name(w) and (is_ordered or re.fullmatch(r"\w*\d\w*", w)) for w in words)


def find_identifiers(table: Table, first_position: int | None, is_axis: bool) -> dict[int, str]:
    """Return the reason for each feature that numbers or identifies the rows.

    `first_position` is that of the file's first column. With `is_axis`, the file's rows are the
    features, so that any ordered values in it, such as wavelengths, are their names.
    """
    head, names = table.values[:_SCREENED_ROW_COUNT], table.feature_names or []
    with np.errstate(over="ignore"):
        steps = np.diff(head, axis=0)
    is_candidate = (np.nan_to_num(steps, nan=1) == 1).all(axis=0) & (steps == 1).any(axis=0)
    is_candidate |= np.array([bool(has_id_name(name)) for name in names], bool)
    if first_position is not None:
        is_candidate[first_position] = True
    is_candidate &= (np.nan_to_num(head) % 1 == 0).all(axis=0) | is_axis
    # Where every column increases, the order of the first one does not make it an identifier.
    is_order_a_clue = bool((steps <= 0).any())
    offsets = np.zeros(len(names)) if table.offsets is None else table.offsets
    reasons = {}
    for position in np.flatnonzero(is_candidate).tolist():
        column = table.values[:, position]
        column = column[~np.isnan(column)]
        is_integer, differences = len(column) and (column % 1 == 0).all(), np.diff(column / 2)
        is_long = len(column) >= max(_MIN_SEQUENCE_LENGTH, len(table.values) / 2)
        if is_long and is_integer and (differences == 0.5).all():
            reasons[position] = COUNTER_REASON
        elif is_integer and has_id_name(names[position]):
            reasons[position] = IDENTIFIER_REASON
        elif position == first_position:
            is_ordered = (differences > 0).all() or (differences < 0).all()
            is_key = is_integer and _are_keys(column, offsets[position], is_order_a_clue)
            if is_key or (is_axis and is_long and is_ordered):
                reasons[position] = IDENTIFIER_REASON
    return reasons


def _are_keys(integers: HostArray, offset: float, is_order_a_clue: bool) -> bool:
    """Return whether `integers` are row numbers with gaps or shuffled, or codes of one length."""
    low, high, count = integers.min() + offset, integers.max() + offset, len(integers)
    is_sorted = is_order_a_clue and count > _MIN_SEQUENCE_LENGTH and low >= 0
    is_sorted = is_sorted and (np.diff(integers) > 0).mean() >= _MIN_INCREASING_FRACTION
    is_shuffled = count > 2 * _MIN_SEQUENCE_LENGTH and low in (0, 1) and high - low == count - 1
    is_code = count > 2 and low > 0 and len(f"{low:.0f}") == len(f"{high:.0f}") >= _MIN_CODE_DIGITS
    return (is_sorted or is_shuffled or is_code) and len(np.unique(integers)) > 0.95 * count


def drop_blank_rows(table: Table, keeps_empty_rows: bool) -> Table:
    """Drop the last rows from an empty one on, if none of them has a number.

    Drop the empty rows between data too, unless `keeps_empty_rows`.
    """
    assert table.is_empty_row is not None
    is_empty, lacks_numbers, notes = table.is_empty_row, table.is_empty_row.copy(), []
    lacks_numbers[-MAX_TEXT_ROWS:] = np.isnan(table.values[-MAX_TEXT_ROWS:]).all(axis=1)
    is_trailing = np.logical_and.accumulate(lacks_numbers[::-1])[::-1]
    is_dropped = np.logical_or.accumulate(is_trailing & is_empty)
    if len(rows := np.flatnonzero(is_dropped & ~is_empty)):
        notes.append(f"Ignored the text from {table.format_row(int(rows[0]))} on, as footnotes")
    if not keeps_empty_rows and len(rows := np.flatnonzero(is_empty & ~is_dropped)):
        is_dropped[rows], location = True, table.format_row(int(rows[0]))
        notes.append(f"Ignored {len(rows):,} empty row(s); the first is {location}")
    return table.drop_rows(is_dropped, *notes)


def drop_totals(table: Table) -> Table:
    """Drop the first row or the last rows, if they are the sum or the mean of the others.

    Raises ValueError for a total between other rows, or one that could also be data.
    """
    row_count, feature_count = table.values.shape
    if row_count < 3:
        return table
    rows, chances = _compare_with_other_rows(table)
    is_edge = (rows == 0) | np.logical_and.accumulate(chances[::-1] < _MAX_EDGE_CHANCE)[::-1]
    # With only two other rows, a match proves little: 1, 2, 3.
    is_total = is_edge & (chances < _MAX_EDGE_CHANCE) & (row_count > 3)
    is_ambiguous = ~is_edge & (chances < _MAX_INTERIOR_CHANCE) & (rows > 2)
    if table.passthrough_columns and feature_count > 1 and not is_total[-1]:
        is_ambiguous[-1] = chances[-1] < _MAX_AMBIGUOUS_CHANCE or _exceeds_other_rows(table)
    if is_ambiguous.any():
        raise ValueError(
            f"{table.format_row(int(rows[is_ambiguous][0]))} appears to hold the totals or means "
            "of others, which would distort the fit. Delete it and any other summary, or pass "
            "--keep-totals if it is data."
        )
    is_dropped = np.zeros(row_count, bool)
    is_dropped[rows[is_total]] = True
    locations = ", ".join(map(table.format_row, rows[is_total].tolist()))
    note = f"Dropped {locations}: the total or the mean of the others (--keep-totals includes it)"
    return table.drop_rows(is_dropped, note)


@np.errstate(all="ignore")
def _exceeds_other_rows(table: Table) -> bool:
    """Return whether the last row may be a total that includes rows which the table omits."""
    if not _MIN_SEQUENCE_LENGTH < len(table.values) <= _HEAD_ROW_COUNT:
        return False
    values = np.nan_to_num(table.values[:, :_MAX_COMPARED_COLUMNS])
    sums = values[:-1].sum(axis=0)
    return bool((values >= 0).all() and sums.all() and (values[-1] >= sums).all())


@np.errstate(all="ignore")
def _compare_with_other_rows(table: Table) -> tuple[HostArray, HostArray]:
    """Return the indices of the first and last rows, and the `_estimate_chances` of each."""
    row_count, feature_count = table.values.shape
    columns = np.unique(np.linspace(0, feature_count - 1, _MAX_COMPARED_COLUMNS).astype(int))
    tail_start = max(row_count - _TAIL_ROW_COUNT, 0)
    rows = np.r_[: min(_HEAD_ROW_COUNT, tail_start), tail_start:row_count]
    sample, is_tail = table.values[np.ix_(rows, columns)].astype(np.float64), rows >= tail_start
    total = np.zeros((3, 1, len(columns)))
    for block in (table.values[block_rows] for block_rows in table.iterate_row_slices("checking")):
        total += np.ones((1, len(block))) @ _list_terms(block[:, columns])
    terms = _list_terms(sample)
    above = np.cumsum(terms, axis=1) - terms
    above[:, is_tail] += total - terms.sum(axis=1, keepdims=True)  # the rows outside the sample
    chances = _estimate_chances(sample, above, is_tail)
    for row in np.flatnonzero(is_tail & (chances < _MAX_EDGE_CHANCE))[:1]:  # means below sums
        chances[row:] = _estimate_chances(sample, above[:, [row]], is_tail)[row:]
    return rows, np.minimum(chances, _estimate_chances(sample, total - terms, rows == 0))


def _list_terms(block: HostArray) -> HostArray:
    """Return, for each cell, its value, whether it is present and whether it is nonzero."""
    values = np.where(is_present := block == block, block, 0)
    return np.array([values, is_present, values != 0], np.float64)


def _estimate_chances(
    sample: HostArray, aggregates: HostArray, can_be_mean: HostArray
) -> HostArray:
    """Return, for each row, the probability that data would match `aggregates` as closely.

    `aggregates` are sums of `_list_terms`. A total may have columns of rates, so most columns must
    match a sum, but all must match for a row of means. The result is 1 for any other row.
    """
    sums, counts, nonzero_counts = aggregates
    decimal_count = sum(np.round(sample, digits) != sample for digits in range(12))
    precision = np.maximum(0.1**decimal_count, 1e-6 * abs(sample))  # of each cell
    masked = np.ma.masked_invalid(sample)
    deviations = abs(sample - np.ma.median(masked, axis=0).filled(0))
    spread = 3 * np.ma.median(np.ma.masked_invalid(deviations), axis=0).filled(0)
    spread = np.maximum(spread, precision)
    is_compared = (np.nan_to_num(sample) != 0) & (nonzero_counts > 1)
    # The terms of a sum may have been rounded after it was computed.
    sum_errors, tolerances = abs(sample - sums), precision * np.sqrt(counts) / 2
    is_sum = is_compared & (sum_errors <= np.minimum(tolerances, abs(sample) / 20))
    is_mean = can_be_mean[:, None] & (abs(sample - sums / counts) <= 0.6 * precision)
    # The density of a heavy-tailed distribution, times the width of the match.
    widths = np.where(is_sum, np.maximum(precision, 2 * sum_errors), precision)
    chances = np.minimum(widths / spread / (1 + (3 * deviations / spread) ** 2), 1)
    is_evidence = is_sum | (is_mean & is_compared & (precision < spread / 10))
    is_match = 2 * is_sum.sum(axis=1) > (np.nan_to_num(sample) != 0).sum(axis=1)
    is_match |= (is_sum | is_mean | np.isnan(sample)).all(axis=1)
    return np.where(is_match, np.where(is_evidence, chances, 1).prod(axis=1), 1)
