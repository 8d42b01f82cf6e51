"""One self-contained HTML page that describes a fit."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import InvalidStateError, import_optional_dependency
from pca_xp._data.frames import format_component_names
from pca_xp._estimator.pca import PCA, get_fit_parameters
from pca_xp._estimator.rotation import RotatedComponents
from pca_xp.plot._arguments import convert_labels, convert_to_numpy, get_feature_names, matplotlib
from pca_xp.plot._features import contributions, correlation_circle, loadings
from pca_xp.plot._outliers import RowDistances, compute_row_distances, draw_row_distances
from pca_xp.plot._scores import biplot, scores
from pca_xp.plot._scree import scree

_MAX_TABLE_ROWS, _MAX_TABLE_COLUMNS = 200, 12
_NAMED_OUTLIER_COUNT = 10
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font-family: system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; }}
img {{ width: 38rem; max-width: 100%; }}
.table {{ max-height: 32rem; overflow: auto; margin: 1rem 0; }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; }}
td, th {{ padding: 0.15rem 0.7rem; text-align: right; border-bottom: 1px solid #ddd; }}
th:first-child {{ text-align: left; max-width: 28rem; overflow-wrap: anywhere; }}
tbody th {{ font-weight: normal; }}
thead th {{ position: sticky; top: 0; background: white; }}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


def render_report(
    pca: PCA,
    X: Any,
    *,
    feature_names: Sequence[str] | None = None,
    row_names: Sequence[Any] | None = None,
    labels: Any = None,
    rotation: RotatedComponents | None = None,
    alpha: float = 0.05,
    title: str = "Principal component analysis",
) -> str:
    """Return the page for the rows `X`, (n, d). It has no script, and loads nothing.

    The other arguments are those of the plots. Raises ValueError as those do.
    """
    summary = _format_summary(pca)
    names = get_feature_names(pca, feature_names)
    classes = convert_labels(labels, np.shape(X)[0])
    parts = ["<h2>Summary</h2>", summary, _render_figure("Scree plot", scree, pca)]
    parts += ["<h2>Loadings</h2>", _format_loadings(convert_to_numpy(pca.loadings_), names, "PC")]
    parts += [
        _render_figure("Loadings", loadings, pca, feature_names=names),
        _render_figure("Contributions", contributions, pca, feature_names=names),
    ]
    if rotation is not None:
        parts.append(_format_rotation(rotation, names))
    if pca.n_components_ > 1:
        confidence = None if classes is None else 1 - alpha
        parts += [
            "<h2>Rows and features</h2>",
            _render_figure("Scores", scores, pca, X, classes, confidence=confidence),
            _render_figure("Biplot", biplot, pca, X, classes, feature_names=names),
        ]
        try:
            parts.append(
                _render_figure("Correlation circle", correlation_circle, pca, feature_names=names)
            )
        except InvalidStateError as error:  # the rest of the page does not depend on them
            parts.append(_format_paragraph(f"There is no correlation circle. {error}"))
    parts.append("<h2>Outliers</h2>")
    try:
        distances = compute_row_distances(pca, X, alpha, row_names, _MAX_TABLE_ROWS)
    except InvalidStateError as error:
        parts.append(_format_paragraph(str(error)))
    else:
        arguments = distances, classes, _NAMED_OUTLIER_COUNT
        parts.append(_format_outliers(distances, alpha))
        parts.append(_render_figure("Outliers", draw_row_distances, *arguments))
    return _PAGE.format(title=html.escape(title), body="\n".join(parts))


def _format_summary(pca: PCA) -> str:
    summary, parameters = pca.summary(), get_fit_parameters(pca)
    text = (
        f"Rows: {pca.n_samples_:,.10g}. Features: {pca.n_features_in_:,}. "
        f"Components: {pca.n_components_:,}."
    )
    if parameters["standardize"]:
        text += " The features are standardized."
    if not parameters["center"]:
        text += " The features are not centered."
    if parameters["n_components"] == "parallel":
        text += " Parallel analysis selected the number of components."
    if any(attempt.solver == "imputation" for attempt in pca.fit_report_.attempts):
        text += " Missing values are imputed by regularized iterative PCA."
    columns = summary.standard_deviation, summary.share, summary.cumulative_share
    rows = [(f"{a:.6g}", f"{b:.2%}", f"{c:.2%}") for a, b, c in zip(*columns, strict=True)]
    header = "Component", "Std. deviation", "Share", "Cumulative"
    return _format_paragraph(text) + _format_table(header, format_component_names(len(rows)), rows)


def _format_loadings(values: HostArray, names: Sequence[str], prefix: str) -> str:
    (feature_count, component_count), note = values.shape, ""
    values, indices = values[:, :_MAX_TABLE_COLUMNS].astype(np.float64), np.arange(feature_count)
    if component_count > _MAX_TABLE_COLUMNS:
        note += f"The first {_MAX_TABLE_COLUMNS} of {component_count:,} components. "
    if feature_count > _MAX_TABLE_ROWS:
        note += f"The {_MAX_TABLE_ROWS} of {feature_count:,} features with the largest loadings."
        indices = np.argsort(-abs(values).max(axis=1), kind="stable")[:_MAX_TABLE_ROWS]
    number_format = "z.3f" if 0.1 <= abs(values).max() < 1000 else "z.4g"
    return _format_paragraph(note) + _format_table(
        ("Feature", *format_component_names(values.shape[1], prefix)),
        [names[i] for i in indices.tolist()],
        ([format(value, number_format) for value in row] for row in values[indices]),
    )


def _format_rotation(rotation: RotatedComponents, names: Sequence[str]) -> str:
    ratios = convert_to_numpy(rotation.explained_variance_ratio_)[:_MAX_TABLE_COLUMNS]
    components = format_component_names(len(ratios), "RC")
    row_names, rows = ["Share of variance"], [[f"{ratio:.2%}" for ratio in ratios]]
    if rotation.method == "promax":
        correlations = convert_to_numpy(rotation.component_correlations_)
        row_names += [f"Correlation with {name}" for name in components]
        rows += [[f"{r:z.3f}" for r in row[: len(ratios)]] for row in correlations[: len(ratios)]]
    return (
        f"<h2>Loadings after {html.escape(rotation.method)} rotation</h2>"
        + _format_loadings(convert_to_numpy(rotation.loadings_), names, "RC")
        + _format_table(("", *components), row_names, rows)
    )


def _format_outliers(distances: RowDistances, alpha: float) -> str:
    values, (t2_limit, error_limit), _, indices, names = distances
    text = (
        f"{len(indices):,} of {len(values):,} rows exceed a limit: {t2_limit:.4g} for "
        f"Hotelling's T², or {error_limit:.4g} for the reconstruction error. "
        f"About {100 * alpha:g}% of Gaussian rows exceed each by chance."
    )
    if len(names) < len(indices):
        text += f" The table has the {len(names)} that are farthest beyond a limit."
    rows = ([f"{value:.4g}" for value in row] for row in values[indices[: len(names)]])
    table = _format_table(("Row", "Hotelling's T²", "Reconstruction error"), names, rows)
    return _format_paragraph(text) + (table if names else "")


def _format_paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>" if text else ""


def _format_table(
    header: Sequence[str], row_names: Sequence[object], rows: Iterable[Sequence[str]]
) -> str:
    def format_cells(tag: str, cells: Sequence[object]) -> str:
        return "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in cells)

    body = "\n".join(
        f"<tr>{format_cells('th', [name])}{format_cells('td', row)}</tr>"
        for name, row in zip(row_names, rows, strict=True)
    )
    head = f"<thead><tr>{format_cells('th', header)}</tr></thead>"
    return f'<div class="table"><table>{head}<tbody>\n{body}\n</tbody></table></div>'


def _render_figure(
    description: str, draw_plot: Callable[..., Any], *arguments: Any, **options: Any
) -> str:
    """Return an image element, in which an SVG can neither run nor load anything."""
    figure_class = import_optional_dependency("matplotlib.figure", "plot").Figure
    figure, buffer = figure_class((7, 5), layout="constrained"), io.BytesIO()
    # The browser draws the text, so a name may have characters that Matplotlib's font lacks.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "pca_xp", "text.usetex": False}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from font|Matplotlib currently does not"
        )
        draw_plot(*arguments, ax=figure.subplots(), **options)
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    encoded = base64.b64encode(buffer.getvalue()).decode("ascii")
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'
