"""The result of reading a file: a memory-mapped matrix with its metadata."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.progress import create_progress_bar
from pca_xp._core.slicing import split_range
from pca_xp._data.frames import format_names

MISSING_VALUE_MESSAGE = (
    "has a missing value. Fit with --missing impute to estimate it, or pass --drop-missing to "
    "drop such rows, or --skip to exclude the column."
)
_MAX_BLOCK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Table:
    values: HostArray  # (n, d), less `offsets`
    feature_names: list[str] | None
    format_row: Callable[[int], str]  # from an index to its location in the file, such as "line 5"
    format_feature: Callable[[int], str]  # likewise, such as "column 'a'"
    # (d,). Integers beyond 2**53 are exact in float64 only relative to a nearby value.
    offsets: HostArray | None = None
    has_header: bool = False  # if False, `feature_names` are generated
    passthrough_columns: Any = None  # an Arrow table of row names and labels, copied to the scores
    label_name: str | None = None
    skip_reasons: dict[str, str] = field(default_factory=dict)  # by column name
    header_description: str = ""
    notes: tuple[str, ...] = ()

    def format_location(self, row: int, feature: int) -> str:
        parts = self.format_row(row), self.format_feature(feature)
        return ", ".join(sorted(parts, key=lambda part: part.startswith("column")))

    def transpose_axes(self) -> Self:
        return replace(
            self,
            values=self.values.T,
            feature_names=None,
            format_row=self.format_feature,
            format_feature=self.format_row,
            header_description=f"transposed, {self.header_description}".removesuffix(", "),
        )

    def iterate_row_slices(self, description: str) -> Iterator[slice]:
        """Yield the rows of each block, with a progress bar."""
        row_count, feature_count = self.values.shape
        with create_row_progress_bar(description, row_count) as progress_bar:
            for rows in split_range(row_count, max(_MAX_BLOCK_ELEMENTS // feature_count, 1)):
                yield rows
                progress_bar.update(rows.stop - rows.start)

    def format_report(self) -> str:
        """Return the shape, the used and skipped columns, and what else was left out."""
        row_count, feature_count = self.values.shape
        suffix = f" ({self.header_description})" if self.header_description else ""
        lines = [f"{row_count:,} rows, {feature_count:,} columns{suffix}"]
        if self.feature_names:
            lines.append(f"Used: {format_names(self.feature_names, 40)}")
        names_by_reason = defaultdict(list)
        for name, reason in self.skip_reasons.items():
            names_by_reason[reason].append(name)
        for reason, names in names_by_reason.items():
            lines.append(f"Skipped ({reason}): {format_names(names, len(names))}")
        return "\n".join([*lines, *self.notes])


def create_row_progress_bar(description: str, row_count: int | None = None) -> Any:
    """Return a progress bar that counts rows. It is disabled unless stderr is a terminal."""
    return create_progress_bar(desc=description, total=row_count, unit=" rows", disable=None)


def format_column(name: str) -> str:
    return name if re.fullmatch(r"column \d+", name) else f"column {name!r}"


def make_names_unique(names: list[str], default_name: str = "column") -> list[str]:
    """Append the number of each name that is empty or repeated, until all names differ."""
    counts, unique_names = Counter(names), list(names)
    used_names = {name for name, count in counts.items() if count == 1}
    for index, name in enumerate(names):
        if not name or counts[name] > 1:
            unique_name = f"{name or default_name} {index + 1}"
            while unique_name in used_names:
                unique_name += f" {index + 1}"
            used_names.add(unique_name)
            unique_names[index] = unique_name
    return unique_names
