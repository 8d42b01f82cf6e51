"""One HTML page that helps to choose the number of components, and to name them."""

import base64
import html
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pca_xp._backends.arrays import split_range
from pca_xp._core.dtype_limits import HostArray
from pca_xp._estimator.pca import PCA
from pca_xp._estimator.rotation import RotatedComponents
from pca_xp.plot._drawing import (
    draw_row_distances,
    draw_scatter,
    draw_scree,
    draw_unit_circle,
    is_continuous,
)
from pca_xp.plot._plots import biplot, contributions
from pca_xp.plot._values import (
    compute_row_distances,
    compute_scores,
    compute_threshold_shares,
    convert_labels,
    get_feature_names,
    select_top_features,
)

_MAX_TABLE_FEATURES, _MAX_TABLE_ROWS, _MAX_SHOWN_COMPONENTS = 100, 30, 12
_MIN_SCREE_COMPONENTS, _EXTRA_SCREE_COMPONENTS = 20, 5
_MAX_SIMULATION_FLOPS = 2e9  # for one sample of a parallel analysis
_MAX_BLOCK_ELEMENTS = 1 << 20
_NAMED_FEATURE_COUNT, _NAMED_OUTLIER_COUNT = 15, 10
_MIN_LARGE_LOADING = 0.4
_ALPHA = 0.05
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
h1, p, li {{ overflow-wrap: anywhere; }}
p, ul {{ max-width: 60rem; }}
h2 {{ margin-top: 2.5rem; border-bottom: 1px solid #bbb; }}
figure, .table {{ display: inline-block; vertical-align: top; max-width: 100%; margin: 0.5rem 0; }}
figure {{ width: 38rem; margin-right: 1rem; }}
img {{ width: 100%; }}
figcaption {{ font-size: 0.9rem; color: #444; }}
.table {{ overflow-x: auto; margin-right: 1rem; }}
table {{ border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }}
td, th {{ padding: 0.15rem 0.55rem; text-align: right; border-bottom: 1px solid #ddd; }}
th:first-child {{ text-align: left; min-width: 6rem; max-width: 22rem; overflow-wrap: anywhere; }}
tbody th {{ font-weight: normal; }}
td.marked {{ font-weight: bold; background: #dcebf7; }}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


class Page:
    """A sequence of elements. Every method escapes the text that it is given."""

    def __init__(self) -> None:
        self._elements: list[str] = []

    def render_html(self, title: str) -> str:
        return _PAGE.format(title=html.escape(title), body="\n".join(self._elements))

    def add_text(self, tag: str, text: str) -> None:
        self._elements.append(_format_elements(tag, [text]))

    def add_list(self, items: Iterable[str]) -> None:
        self._elements.append(f"<ul>{_format_elements('li', items)}</ul>")

    def add_table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[str]],
        is_marked: HostArray | None = None,
    ) -> None:
        """A row starts with its name. `is_marked` refers to the first cells after the names."""
        marked = set() if is_marked is None else set(zip(*is_marked.nonzero(), strict=True))
        body = ""
        for row, (name, *cells) in enumerate(rows):
            body += f"<tr>{_format_elements('th', [name])}"
            for column, cell in enumerate(cells):
                body += _format_elements(
                    "td", [cell], ' class="marked"' * ((row, column) in marked)
                )
            body += "</tr>\n"
        head = f"<thead><tr>{_format_elements('th', header)}</tr></thead>"
        self._elements.append(
            f'<div class="table"><table>{head}<tbody>\n{body}</tbody></table></div>'
        )

    @contextmanager
    def add_figure(self, title: str, caption: str) -> Iterator[Axes]:
        """Yield axes, then add them as an image, in which an SVG cannot run or load anything."""
        figure, buffer = Figure((7, 5), layout="constrained"), io.BytesIO()
        # The browser draws the text, so a name may have characters that Matplotlib's font lacks.
        settings = {"svg.fonttype": "none", "svg.hashsalt": "pca_xp", "text.usetex": False}
        with rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Glyph .* missing from font|Matplotlib currently does not"
            )
            yield figure.subplots()
            figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
        encoded = base64.b64encode(buffer.getvalue()).decode("ascii")
        image = f'<img alt="{html.escape(title)}" src="data:image/svg+xml;base64,{encoded}">'
        caption = _format_elements("figcaption", [f"{title}. {caption}"])
        self._elements.append(f"<figure>{image}{caption}</figure>")


def render_report(
    pca: PCA,
    X: HostArray,
    *,
    feature_names: Sequence[str] | None = None,
    sample_indices: HostArray | None = None,
    row_names: Sequence[Any] | None = None,
    labels: Any = None,
    label_name: str | None = None,
    rotation: RotatedComponents | None = None,
    title: str = "Principal component analysis",
    notes: Sequence[str] = (),
) -> str:
    """Return the page for a NumPy fit of `X`, (n, d). It has no script, and loads nothing.

    The rows at `sample_indices`, or else all, are plotted. `row_names` and `labels` describe those
    rows. `notes` describe the input. Raises ValueError as the plots do.
    """
    is_imputed = pca.missing == "impute" and any(
        attempt.solver == "imputation" for attempt in pca.fit_report_.attempts
    )
    completed = pca.impute_missing(X) if is_imputed else X
    rows = X if sample_indices is None else X[sample_indices]
    facts = [*notes, "The features are standardized."] if pca.standardize else [*notes]
    if not pca.center:
        facts.append("The features are not centered.")
    if is_imputed:
        facts.append("Missing values are imputed by regularized iterative PCA.")
    if len(rows) < len(X):
        facts.append(f"The scores and the outliers are those of {len(rows):,} random rows.")
    page = Page()
    page.add_text("h2", "Input")
    page.add_list(facts)
    report = _Report(
        page=page,
        pca=pca,
        rows=rows,
        feature_names=get_feature_names(pca, feature_names),
        labels=convert_labels(labels, len(rows)),
        label_name=label_name,
        deviations=_compute_deviations(pca, completed),
    )
    report.add_spectrum(completed)
    report.add_principal_components()
    if rotation:
        report.add_rotation(rotation)
    report.add_outliers(row_names)
    return page.render_html(title)


def _compute_deviations(pca: PCA, x: HostArray) -> HostArray:
    """Return the standard deviation of each centered and scaled feature; infinity if that is 0."""
    scale_factor = pca.summary().standard_deviation[0] or 1.0  # so that no square overflows
    divisors = scale_factor * (1.0 if pca.scale_ is None else pca.scale_.astype(np.float64))
    mean, squares = pca.mean_.astype(np.float64), np.zeros(x.shape[1])
    for rows in split_range(len(x), max(_MAX_BLOCK_ELEMENTS // x.shape[1], 1)):
        squares += (((x[rows] - mean) / divisors) ** 2).sum(axis=0)
    deviations = scale_factor * np.sqrt(squares / max(len(x) - 1, 1))
    return np.where(deviations > 0, deviations, np.inf)[:, None]


@dataclass(frozen=True)
class _Report:
    page: Page
    pca: PCA
    rows: HostArray
    feature_names: list[str]
    labels: HostArray | None
    label_name: str | None
    deviations: HostArray  # (d, 1), by which each feature's loadings are divided

    def add_spectrum(self, x: HostArray) -> None:
        """Add the scree plot and the variance table, which go beyond the kept components."""
        pca, kept_count = self.pca, self.pca.n_components_
        count = max(kept_count + _EXTRA_SCREE_COMPONENTS, _MIN_SCREE_COMPONENTS)
        count = max(min(count, len(x) - pca.center, x.shape[1]), kept_count)
        extended = pca
        if count > kept_count:
            extended = PCA(count, center=pca.center, standardize=pca.standardize).fit(x)
        summary, thresholds = extended.summary(), None
        text = f"The fit keeps {kept_count:,} component(s), which explain "
        text += f"{summary.cumulative_share[kept_count - 1]:.1%} of the variance. "
        if pca.n_components == "parallel":
            thresholds = compute_threshold_shares(pca)[:count]
            text += "Parallel analysis selected that number."
        elif not pca.center:
            text += "Parallel analysis does not apply to uncentered data."
        elif min(x.shape) ** 2 * x.shape[1] > _MAX_SIMULATION_FLOPS:
            text += "At this size, only a fit that selects its components by it has a parallel "
            text += "analysis."
        else:
            thresholds = compute_threshold_shares(extended)[:count]
            larger_count = np.cumprod(summary.share > thresholds).sum()
            bound = "at least " if larger_count == count < min(x.shape) else ""
            text += f"Parallel analysis suggests {bound}{max(larger_count, 1)}."
        if count > _MAX_TABLE_ROWS:
            text += f" The table has the first {_MAX_TABLE_ROWS} components."
        columns = {
            "Component": [f"PC{index + 1}" for index in range(count)],
            "Std. deviation": [f"{value:.6g}" for value in summary.standard_deviation],
            "Share": [f"{value:.2%}" for value in summary.share],
            "Cumulative": [f"{value:.2%}" for value in summary.cumulative_share],
            "Kept": ["yes" if index < kept_count else "no" for index in range(count)],
        }
        caption, is_larger = "", np.zeros((count, 2), bool)
        if thresholds is not None:
            columns["Chance"] = [f"{value:.2%}" for value in thresholds]
            is_larger[:, 1] = np.logical_and.accumulate(summary.share > thresholds)
            caption = (
                "Uncorrelated features exceed the dashed line, the column Chance, in 5% of "
                "samples. The table marks the leading components above it."
            )
        self.page.add_text("h2", "Number of components")
        self.page.add_text("p", text)
        with self.page.add_figure("Scree plot", caption) as ax:
            draw_scree(ax, summary.share, thresholds, kept_count)
        rows = list(zip(*columns.values(), strict=True))
        self.page.add_table(list(columns), rows[:_MAX_TABLE_ROWS], is_larger)

    def add_principal_components(self) -> None:
        pca, names = self.pca, self.feature_names
        loadings, scores = pca.loadings_ / self.deviations, compute_scores(pca, self.rows)
        self.page.add_text("h2", "Principal components")
        self._add_loading_table(loadings, "PC")
        caption = (
            "The fraction of a component that each feature has. At the dashed line, all features "
            "would have the same."
        )
        with self.page.add_figure("Contributions", caption) as ax:
            contributions(pca, feature_names=names, ax=ax)
        self._add_planes(scores, loadings, pca.summary().share, "PC")
        if pca.n_components_ > 1:
            caption = "The scores, with arrows that are proportional to the loadings."
            with self.page.add_figure("Biplot", caption) as ax:
                rows, labels = self.rows, self.labels
                biplot(pca, rows, labels, feature_names=names, label_name=self.label_name, ax=ax)

    def add_rotation(self, rotation: RotatedComponents) -> None:
        loadings = rotation.loadings_ / self.deviations
        shares = rotation.explained_variance_ratio_[:_MAX_SHOWN_COMPONENTS]
        names = [f"RC{index + 1}" for index in range(len(shares))]
        rows = [["Share of variance", *(f"{share:.2%}" for share in shares)]]
        if rotation.method == "promax":
            correlations = rotation.component_correlations_[: len(names), : len(names)]
            for name, values in zip(names, correlations, strict=True):
                rows.append([f"Correlation with {name}", *(f"{value:z.3f}" for value in values)])
        self.page.add_text("h2", f"Components after {rotation.method} rotation")
        self._add_loading_table(loadings, "RC")
        self.page.add_table(["", *names], rows)
        self._add_planes(rotation.transform(self.rows), loadings, shares, "RC")

    def add_outliers(self, row_names: Sequence[Any] | None) -> None:
        self.page.add_text("h2", "Outliers")
        try:
            distances = compute_row_distances(
                self.pca, self.rows, _ALPHA, row_names, _MAX_TABLE_ROWS, is_training_sample=True
            )
        except ValueError as error:  # the rest of the page does not depend on the limits
            self.page.add_text("p", str(error))
            return
        limits, indices, names = (
            distances.limits,
            distances.outlier_indices,
            distances.outlier_names,
        )
        text = (
            f"{len(indices):,} of {len(self.rows):,} rows exceed a limit: {limits[0]:.4g} for "
            f"Hotelling's T², or {limits[1]:.4g} for the reconstruction error. "
            f"About {_ALPHA:.0%} of Gaussian rows exceed each by chance."
        )
        if not distances.has_errors:
            text += " The components reproduce every row, so the errors are zero."
        if len(names) < len(indices):
            text += f" The table has the {len(names)} that are farthest beyond a limit."
        self.page.add_text("p", text)
        caption = (
            "A row right of the vertical line has extreme scores. A row above the horizontal line "
            "is not described by the components."
        )
        with self.page.add_figure("Outliers", caption) as ax:
            draw_row_distances(ax, distances, _NAMED_OUTLIER_COUNT, self.labels, self.label_name)
        if names:
            listed = distances.values[indices[: len(names)]] * [1, distances.has_errors]
            rows = ([name, *map("{:.4g}".format, listed[i])] for i, name in enumerate(names))
            self.page.add_table(
                ["Row", "Hotelling's T²", "Reconstruction error"], rows, listed > limits
            )

    def _add_loading_table(self, loadings: HostArray, prefix: str) -> None:
        """Add a table in which the features are grouped by their main component."""
        communalities = ((self.pca.loadings_ / self.deviations) ** 2).sum(axis=1).clip(max=1)
        shown = loadings[:, :_MAX_SHOWN_COMPONENTS]
        (feature_count, count), magnitudes = shown.shape, abs(shown)
        # Each component gets its largest loadings, even if another one has larger ones.
        ranks = np.argsort(np.argsort(-magnitudes, axis=0, kind="stable"), axis=0).min(axis=1)
        indices = np.argsort(ranks, kind="stable")[:_MAX_TABLE_FEATURES]
        keys = -magnitudes[indices].max(axis=1), magnitudes[indices].argmax(axis=1)
        indices = indices[np.lexsort(keys)]
        text = (
            "The features are sorted by the component with their largest loading. Loadings of at "
            f"least {_MIN_LARGE_LOADING} in magnitude are marked. The communality is the fraction "
            "of a feature's variance that the kept components explain."
        )
        if not self.pca.standardize:
            text += " Each loading is divided by the standard deviation of its feature."
        if count < loadings.shape[1]:
            text += f" The first {count} of {loadings.shape[1]:,} components are shown."
        if len(indices) < feature_count:
            text += (
                f" The table has {len(indices)} of {feature_count:,} features: those with the "
                "largest loadings on each component."
            )
        self.page.add_text("p", text)
        rows = (
            [self.feature_names[i], *(f"{value:z.3f}" for value in (*shown[i], communalities[i]))]
            for i in indices.tolist()
        )
        header = ["Feature", *(f"{prefix}{index + 1}" for index in range(count)), "Communality"]
        self.page.add_table(header, rows, magnitudes[indices].round(3) >= _MIN_LARGE_LOADING)

    def _add_planes(
        self, scores: HostArray, loadings: HostArray, shares: HostArray, prefix: str
    ) -> None:
        """Add the plots of the scores and of the loadings, for each pair of components."""
        shares, labels, label_name = shares[:_MAX_SHOWN_COMPONENTS], self.labels, self.label_name
        titles = [f"{prefix}{index + 1} ({share:.1%})" for index, share in enumerate(shares)]
        self.page.add_text("div", "")  # the figures start a new line
        if len(titles) == 1:
            with self.page.add_figure(f"Scores of {prefix}1", "The rows are in order.") as ax:
                points = np.c_[np.arange(len(scores)) + 1, scores]
                draw_scatter(ax, points, ["Row", *titles], labels, label_name)
            return
        confidence, caption = None, ""
        if labels is not None and not is_continuous(labels):
            confidence = 1 - _ALPHA
            caption = (
                f"An ellipse would contain {confidence:.0%} of new Gaussian rows of its class."
            )
        for first in range(0, len(titles), 2):
            pair = [first, first + 1] if first + 1 < len(titles) else [0, first]
            pair_titles, points = [titles[index] for index in pair], loadings[:, pair]
            plane = " and ".join(f"{prefix}{index + 1}" for index in pair)
            with self.page.add_figure(f"Scores of {plane}", caption) as ax:
                draw_scatter(ax, scores[:, pair], pair_titles, labels, label_name, confidence)
            names, ends = select_top_features(points, self.feature_names, _NAMED_FEATURE_COUNT)
            note = "The features with the longest arrows are named. The circle has the radius 1."
            with self.page.add_figure(f"Loadings of {plane}", note) as ax:
                draw_unit_circle(ax, points, ends, names, pair_titles)


def _format_elements(tag: str, texts: Iterable[str], attributes: str = "") -> str:
    return "".join(f"<{tag}{attributes}>{html.escape(str(text))}</{tag}>" for text in texts)
