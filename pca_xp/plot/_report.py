"""One HTML page that helps to choose the number of components, and to name them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pca_xp._backends.arrays import split_range
from pca_xp._core.dtype_limits import HostArray
from pca_xp._estimator.pca import PCA
from pca_xp._estimator.rotation import RotatedComponents
from pca_xp.plot._arguments import (
    compute_scores,
    convert_labels,
    get_feature_names,
    select_top_features,
)
from pca_xp.plot._features import contributions, draw_unit_circle
from pca_xp.plot._html import format_element, format_page, format_table, render_figure
from pca_xp.plot._outliers import compute_row_distances, draw_row_distances
from pca_xp.plot._scatter import draw_scatter, is_continuous
from pca_xp.plot._scores import biplot
from pca_xp.plot._scree import compute_threshold_ratios, draw_scree

_MAX_TABLE_FEATURES, _MAX_TABLE_ROWS, _MAX_SHOWN_COMPONENTS = 100, 30, 12
_MIN_SCREE_COMPONENTS, _EXTRA_SCREE_COMPONENTS = 20, 5
_MAX_SIMULATION_FLOPS = 2e9  # for one sample of a parallel analysis
_MAX_BLOCK_ELEMENTS = 1 << 20
_NAMED_POINT_COUNT = 15
_MIN_LARGE_LOADING = 0.4
_ALPHA = 0.05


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
    names, classes = get_feature_names(pca, feature_names), convert_labels(labels, len(rows))
    report = _Report(pca, rows, names, classes, label_name, _compute_deviations(pca, completed))
    facts = [*notes, "The features are standardized."] if pca.standardize else [*notes]
    if not pca.center:
        facts.append("The features are not centered.")
    if is_imputed:
        facts.append("Missing values are imputed by regularized iterative PCA.")
    if len(rows) < len(X):
        facts.append(f"The scores and the outliers are those of {len(rows):,} random rows.")
    elements = [
        format_element("h2", "Input"),
        f"<ul>{''.join(format_element('li', fact) for fact in facts)}</ul>",
        *_format_spectrum(pca, completed),
        *report.format_principal_components(),
        *(report.format_rotation(rotation) if rotation else ()),
        *report.format_outliers(row_names),
    ]
    return format_page(title, elements)


def _compute_deviations(pca: PCA, x: HostArray) -> HostArray:
    """Return the standard deviation of each centered and scaled feature, as `pca` defines it."""
    unit = pca.summary().standard_deviation[0] or 1.0  # so that no square overflows
    divisors = unit * (1.0 if pca.scale_ is None else pca.scale_.astype(np.float64))
    mean, squares = pca.mean_.astype(np.float64), np.zeros(x.shape[1])
    for rows in split_range(len(x), max(_MAX_BLOCK_ELEMENTS // x.shape[1], 1)):
        squares += (((x[rows] - mean) / divisors) ** 2).sum(axis=0)
    return unit * np.sqrt(squares / max(len(x) - 1, 1))


def _format_spectrum(pca: PCA, x: HostArray) -> list[str]:
    """Return the scree plot and the variance table, which go beyond the kept components."""
    kept_count, (row_count, feature_count) = pca.n_components_, x.shape
    count = max(kept_count + _EXTRA_SCREE_COMPONENTS, _MIN_SCREE_COMPONENTS)
    count = max(min(count, row_count - pca.center, feature_count), kept_count)
    extended = pca
    if count > kept_count:
        extended = PCA(count, center=pca.center, standardize=pca.standardize).fit(x)
    summary, thresholds = extended.summary(), None
    text = f"The fit keeps {kept_count:,} component(s), which explain "
    text += f"{summary.cumulative_share[kept_count - 1]:.1%} of the variance. "
    if pca.n_components == "parallel":
        thresholds = compute_threshold_ratios(pca)[:count]
        text += "Parallel analysis selected that number."
    elif not pca.center:
        text += "Parallel analysis does not apply to uncentered data."
    elif min(x.shape) ** 2 * feature_count > _MAX_SIMULATION_FLOPS:
        text += (
            "At this size, only a fit that selects its components by it has a parallel analysis."
        )
    else:
        thresholds = compute_threshold_ratios(extended)[:count]
        larger_count = np.cumprod(summary.share > thresholds).sum()
        bound = "at least " if larger_count == count < min(x.shape) else ""
        text += f"Parallel analysis suggests {bound}{max(larger_count, 1)}."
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
            "Uncorrelated features exceed the dashed line, the column Chance, in 5% of samples. "
            "The table marks the leading components above it."
        )
    if count > _MAX_TABLE_ROWS:
        text += f" The table has the first {_MAX_TABLE_ROWS} components."
    draw_plot = partial(
        draw_scree, shares=summary.share, thresholds=thresholds, kept_count=kept_count
    )
    table_rows = list(zip(*columns.values(), strict=True))[:_MAX_TABLE_ROWS]
    return [
        format_element("h2", "Number of components"),
        format_element("p", text),
        render_figure("Scree plot", caption, draw_plot),
        format_table(list(columns), table_rows, is_larger),
    ]


@dataclass(frozen=True)
class _Report:
    pca: PCA
    rows: HostArray
    feature_names: list[str]
    classes: HostArray | None
    label_name: str | None
    deviations: HostArray  # of the features

    def format_principal_components(self) -> list[str]:
        pca, names = self.pca, self.feature_names
        loadings = self._rescale_loadings(pca.loadings_)
        elements = [
            format_element("h2", "Principal components"),
            *self._format_loadings(loadings, "PC"),
            render_figure(
                "Contributions",
                "The fraction of a component that each feature has. At the dashed line, all "
                "features would have the same.",
                lambda ax: contributions(pca, feature_names=names, ax=ax),
            ),
            "<div></div>",
            *self._render_planes(
                compute_scores(pca, self.rows), loadings, pca.summary().share, "PC"
            ),
        ]
        if pca.n_components_ > 1:
            options: dict[str, Any] = {"feature_names": names, "label_name": self.label_name}
            draw_plot = partial(biplot, pca, self.rows, self.classes, **options)
            caption = "The scores, with arrows that are proportional to the loadings."
            elements.append(render_figure("Biplot", caption, lambda ax: draw_plot(ax=ax)))
        return elements

    def format_rotation(self, rotation: RotatedComponents) -> list[str]:
        loadings = self._rescale_loadings(rotation.loadings_)
        shares = rotation.explained_variance_ratio_[:_MAX_SHOWN_COMPONENTS]
        names = [f"RC{index + 1}" for index in range(len(shares))]
        rows = [["Share of variance", *(f"{share:.2%}" for share in shares)]]
        if rotation.method == "promax":
            correlations = rotation.component_correlations_[: len(names), : len(names)]
            for name, values in zip(names, correlations, strict=True):
                rows.append([f"Correlation with {name}", *(f"{value:z.3f}" for value in values)])
        return [
            format_element("h2", f"Components after {rotation.method} rotation"),
            *self._format_loadings(loadings, "RC"),
            format_table(["", *names], rows),
            "<div></div>",
            *self._render_planes(rotation.transform(self.rows), loadings, shares, "RC"),
        ]

    def format_outliers(self, row_names: Sequence[Any] | None) -> list[str]:
        heading = format_element("h2", "Outliers")
        try:
            distances = compute_row_distances(
                self.pca, self.rows, _ALPHA, row_names, _MAX_TABLE_ROWS, is_training_sample=True
            )
        except ValueError as error:  # the rest of the page does not depend on the limits
            return [heading, format_element("p", error)]
        values, limits, has_errors, indices, names = distances
        text = (
            f"{len(indices):,} of {len(values):,} rows exceed a limit: {limits[0]:.4g} for "
            f"Hotelling's T², or {limits[1]:.4g} for the reconstruction error. "
            f"About {_ALPHA:.0%} of Gaussian rows exceed each by chance."
        )
        if not has_errors:
            text += " The components reproduce every row, so the errors are zero."
        if len(names) < len(indices):
            text += f" The table has the {len(names)} that are farthest beyond a limit."
        listed = values[indices[: len(names)]] * [1, has_errors]
        rows = (
            [name, f"{t2:.4g}", f"{error:.4g}"]
            for name, (t2, error) in zip(names, listed, strict=True)
        )
        figure = render_figure(
            "Outliers",
            "A row right of the vertical line has extreme scores. A row above the horizontal line "
            "is not described by the components.",
            lambda ax: draw_row_distances(ax, distances, self.classes, 10, self.label_name),
        )
        header = "Row", "Hotelling's T²", "Reconstruction error"
        table = format_table(header, rows, listed > limits) if names else ""
        return [heading, format_element("p", text), figure, table]

    def _rescale_loadings(self, loadings: HostArray) -> HostArray:
        """Return the loadings in units of each feature's standard deviation; 0 for a constant."""
        return loadings / np.where(self.deviations > 0, self.deviations, np.inf)[:, None]

    def _format_loadings(self, loadings: HostArray, prefix: str) -> list[str]:
        """Return a table in which the features are grouped by their main component."""
        communalities = (self._rescale_loadings(self.pca.loadings_) ** 2).sum(axis=1).clip(max=1)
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
        rows = (
            [self.feature_names[i], *(f"{value:z.3f}" for value in (*shown[i], communalities[i]))]
            for i in indices.tolist()
        )
        header = ["Feature", *(f"{prefix}{index + 1}" for index in range(count)), "Communality"]
        is_large = magnitudes[indices].round(3) >= _MIN_LARGE_LOADING
        return [format_element("p", text), format_table(header, rows, is_large)]

    def _render_planes(
        self, scores: HostArray, loadings: HostArray, shares: HostArray, prefix: str
    ) -> list[str]:
        """Return the plots of the scores and of the loadings, for each pair of components."""
        shares = shares[:_MAX_SHOWN_COMPONENTS]
        titles = [f"{prefix}{index + 1} ({share:.1%})" for index, share in enumerate(shares)]
        if len(titles) == 1:
            points = np.c_[np.arange(len(scores)) + 1, scores]
            draw_plot = partial(self._draw_scores, points, ["Row", *titles], None)
            return [render_figure(f"Scores of {prefix}1", "The rows are in order.", draw_plot)]
        confidence, caption = None, ""
        if self.classes is not None and not is_continuous(self.classes):
            confidence = 1 - _ALPHA
            caption = (
                f"An ellipse would contain {confidence:.0%} of new Gaussian rows of its class."
            )
        figures = []
        for first in range(0, len(titles), 2):
            pair = [first, first + 1] if first + 1 < len(titles) else [0, first]
            pair_titles, values = [titles[index] for index in pair], loadings[:, pair]
            plane = " and ".join(f"{prefix}{index + 1}" for index in pair)
            draw_plot = partial(self._draw_scores, scores[:, pair], pair_titles, confidence)
            figures.append(render_figure(f"Scores of {plane}", caption, draw_plot))
            names, ends = select_top_features(
                self.pca, values, self.feature_names, _NAMED_POINT_COUNT
            )
            draw_plot = partial(
                draw_unit_circle, values=values, endpoints=ends, names=names, titles=pair_titles
            )
            note = "The features with the longest arrows are named. The circle has the radius 1."
            figures.append(render_figure(f"Loadings of {plane}", note, draw_plot))
        return figures

    def _draw_scores(
        self, points: HostArray, titles: list[str], confidence: float | None, ax: Any
    ) -> None:
        draw_scatter(ax, points[:, 0], points[:, 1], self.classes, confidence, self.label_name)
        ax.set(xlabel=titles[0], ylabel=titles[1])
