"""Points colored by class."""

import math
from typing import Any

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp.plot._arguments import matplotlib, truncate_name

_MAX_CLASS_COUNT = 20
_MAX_SIDE_LEGEND_NAME_LENGTH = 14
_COLOR_BIN_COUNT = 32  # a single-color scatter renders much faster than per-point colors


def draw_scatter(
    ax: Any,
    x_values: HostArray,
    y_values: HostArray,
    classes: HostArray | None,
    confidence: float | None = None,
    label_name: str | None = None,
) -> None:
    """Draw the points. With `confidence`, add an ellipse for each class that the legend names."""
    title = truncate_name(label_name or "")
    point_count = max(len(x_values), 1)
    style = {
        "s": np.clip(20_000 / point_count, 0.6, 22),
        "alpha": np.clip(100 / point_count**0.5, 0.25, 0.85),
        "linewidths": 0,
        "rasterized": point_count > 5000,  # keeps a PDF or SVG small
    }
    if classes is None:
        ax.scatter(x_values, y_values, **style)
        if confidence:
            _draw_ellipse(ax, x_values, y_values, confidence, "C0")
        return
    classes = classes.astype(str) if classes.dtype == object else classes
    values, groups, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    names = [truncate_name(value) for value in values]
    if is_continuous(values):
        finite = values[np.isfinite(values)]
        normalization = matplotlib.colors.Normalize(finite[0], finite[-1])
        color_mapper = matplotlib.cm.ScalarMappable(normalization, "viridis")
        ax.figure.colorbar(color_mapper, ax=ax).set_label(title, parse_math=False)
        edges = np.linspace(finite[0], finite[-1], _COLOR_BIN_COUNT)
        groups = np.where(np.isfinite(classes), np.searchsorted(edges, classes), _COLOR_BIN_COUNT)
        colors, names = [*color_mapper.to_rgba(edges), "lightgray"], []
    else:
        if len(values) > _MAX_CLASS_COUNT:
            largest_classes = np.sort(
                np.argsort(-class_sizes, kind="stable")[: _MAX_CLASS_COUNT - 1]
            )
            new_indices = np.full(len(values), len(largest_classes))
            new_indices[largest_classes] = np.arange(len(largest_classes))
            groups, names = new_indices[groups], [*(names[i] for i in largest_classes), "(other)"]
        palette = matplotlib.colormaps["tab20"].colors
        colors = [*palette[::2], *palette[1::2]][: len(names)]
        if len(values) > _MAX_CLASS_COUNT:
            colors[-1] = "gainsboro"
    for group in np.argsort(-np.bincount(groups), kind="stable"):  # draw small classes last
        ax.scatter(
            x_values[groups == group], y_values[groups == group], color=colors[group], **style
        )
    if confidence:
        for index in range(len(names) - (len(values) > _MAX_CLASS_COUNT) if names else 0):
            is_member = groups == index
            _draw_ellipse(ax, x_values[is_member], y_values[is_member], confidence, colors[index])
    if names:
        _draw_legend(ax, names, colors, title)


def is_continuous(labels: HostArray) -> bool:
    """Return whether `labels` get a color scale instead of a legend."""
    return labels.dtype.kind in "fiu" and len(np.unique(labels)) > _MAX_CLASS_COUNT


def _draw_ellipse(
    ax: Any, x_values: HostArray, y_values: HostArray, confidence: float, color: Any
) -> None:
    """Draw the region that contains a new Gaussian point with the probability `confidence`."""
    count = len(x_values)
    if count < 3:
        return
    points = np.array([x_values, y_values], np.float64)
    center = points.mean(axis=1)
    axes, norms, _ = np.linalg.svd(points - center[:, None], full_matrices=False)
    # Hotelling's prediction region, with the closed form of the quantile of F(2, count − 2).
    factor = (count + 1) / count * ((1 - confidence) ** (-2 / (count - 2)) - 1)
    ellipse_class = import_optional_dependency("matplotlib.patches", "plot").Ellipse
    angle = math.degrees(math.atan2(axes[1, 0], axes[0, 0]))
    diameters = 2 * norms * np.sqrt(factor)
    ax.add_patch(ellipse_class(center, *diameters, angle=angle, fill=False, color=color))
    ax.autoscale_view()


def _draw_legend(ax: Any, names: list[str], colors: list[Any], title: str) -> None:
    line_class = import_optional_dependency("matplotlib.lines", "plot").Line2D
    handles = [line_class([], [], color=color, marker="o", linestyle="") for color in colors]
    legend_style: dict[str, Any] = {
        "loc": "upper left",
        "bbox_to_anchor": (1, 1),
        "fontsize": "small",
    }
    if max(map(len, [*names, title])) > _MAX_SIDE_LEGEND_NAME_LENGTH:  # which would narrow the axes
        legend_style = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "fontsize": "x-small"}
        legend_style["ncols"] = 2
    # Set the names afterward: `legend` omits a name that begins with _, and parses $x$ as math.
    legend = ax.legend(handles, ["name"] * len(names), frameon=False, **legend_style)
    legend.set_title(title, {"size": "small"})
    legend.get_title().set_parse_math(False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
