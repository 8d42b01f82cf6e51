"""The figure that `--plot` writes, and the page that `--report` writes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pca_xp import PCA, RotatedComponents
from pca_xp._cli.reading.table import Table
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
REPORT_SUFFIXES = (".html", ".htm")
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 1000, 1_000_000
_MAX_SAMPLE_ELEMENTS = 1 << 26


class _RowNames(Sequence[str]):
    """The names of the rows at `indices`, formatted on demand: a report names only outliers."""

    def __init__(self, table: Table, indices: HostArray) -> None:
        self._table, self._indices = table, indices
        columns = table.passthrough_columns.columns if table.passthrough_columns else []
        self._names = next((c for c in columns if len(c.unique()) == len(c)), None)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: Any) -> Any:
        row = int(self._indices[position])
        name = None if self._names is None else self._names[row].as_py()
        return _escape_control_characters(
            self._table.format_row(row) if name in (None, "") else str(name)
        )


def write_table_plots(path: Path, pca: PCA, table: Table) -> None:
    indices = _sample_row_indices(table)
    labels = _select_labels(table, indices)
    write_plots(path, pca, table.values[indices], labels, table.feature_names, table.label_name)


def write_plots(
    path: Path,
    pca: PCA,
    rows: HostArray,
    labels: HostArray | None,
    feature_names: list[str] | None,
    label_name: str | None,
) -> None:
    """Write the scree and loading plots; with two or more components, the scores and biplot too."""
    from pca_xp import plot  # imports Matplotlib, an optional dependency

    feature_names = feature_names and [*map(_escape_control_characters, feature_names)]
    panel_row_count = 2 if pca.n_components_ > 1 else 1
    figure_class = import_optional_dependency("matplotlib.figure", "plot").Figure
    figure = figure_class((14, 4.8 * panel_row_count), layout="constrained")
    axes = [subfigure.subplots() for subfigure in figure.subfigures(panel_row_count, 2).flat]
    plot.scree(pca, ax=axes[0])
    plot.loadings(pca, feature_names=feature_names, ax=axes[1])
    if pca.n_components_ > 1:
        plot.scores(pca, rows, labels, label_name=label_name, ax=axes[2])
        plot.biplot(
            pca, rows, labels, feature_names=feature_names, label_name=label_name, ax=axes[3]
        )
    figure.savefig(path, dpi=110)


def write_report(
    path: Path,
    pca: PCA,
    rotation: RotatedComponents | None,
    table: Table,
    input_name: str,
    advice: str,
) -> None:
    from pca_xp.plot._report import render_report  # imports Matplotlib, an optional dependency

    values, indices = table.values, _sample_row_indices(table)
    names = table.feature_names or [*map(table.format_feature, range(values.shape[1]))]
    page = render_report(
        pca,
        values,
        feature_names=[*map(_escape_control_characters, names)],
        sample_indices=indices if len(indices) < len(values) else None,
        row_names=_RowNames(table, indices),
        labels=_select_labels(table, indices),
        label_name=table.label_name,
        rotation=rotation,
        title=f"PCA of {_escape_control_characters(input_name)}",
        notes=[*table.format_report().splitlines(), *filter(None, [advice])],
    )
    path.write_text(page, "utf-8", "backslashreplace")


def _select_labels(table: Table, indices: HostArray) -> HostArray | None:
    if table.label_name is None:
        return None
    labels = table.passthrough_columns[table.label_name].take(indices)
    for dtype in "int64", "float64":
        try:
            return labels.cast(dtype).to_numpy()
        except (ValueError, NotImplementedError):
            continue
    names = labels.cast("string").fill_null("").to_pylist()
    return np.array([*map(_escape_control_characters, names)], object)


def _sample_row_indices(table: Table) -> HostArray:
    row_count, feature_count = table.values.shape
    limit = max(min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS // feature_count), _MIN_SAMPLE_ROWS)
    # A strided sample could contain only one class.
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(row_count, min(row_count, limit), replace=False))


def _escape_control_characters(name: str) -> str:
    """Return `name` without the characters that would make an SVG file invalid."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\ufffe\uffff]", lambda match: repr(match[0])[1:-1], name)
