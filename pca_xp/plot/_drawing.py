"""NumPy arrays drawn on Matplotlib axes. A name is shortened, and is never parsed as math."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import cm, colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Ellipse
from matplotlib.ticker import PercentFormatter

from pca_xp._core.dtype_limits import HostArray
from pca_xp.plot._values import RowDistances

LIMIT_STYLE = {"color": "black", "linewidth": 0.8, "linestyle": "--"}
_TOP_LEGEND_STYLE = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
_SIDE_LEGEND_STYLE = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
_ARROW_STYLE = {"arrowstyle": "<-", "color": "#333333", "shrinkA": 0, "shrinkB": 0}
_LEADER_STYLE = {"arrowstyle": "-", "color": "gray", "linewidth": 0.5, "linestyle": ":"}
_BACKGROUND_STYLE = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5}
_MAX_BAR_COUNT, _MAX_CLASS_COUNT = 60, 20
_MAX_VECTOR_POINT_COUNT = 5000  # more are rasterized, which keeps a PDF or SVG small
_COLOR_BIN_COUNT = 32  # a single-color scatter renders much faster than per-point colors
_MAX_NAME_LENGTH, _MAX_LINE_LENGTH, _MAX_SIDE_LEGEND_NAME_LENGTH = 32, 18, 14
_CHARACTER_WIDTH_POINTS, _LINE_HEIGHT_POINTS = 3.7, 10.0
_MAX_MARGIN_FRACTION = 0.24  # of the axes' width; a longer name extends over the plot


def draw_scree(ax: Axes, shares: HostArray, thresholds: HostArray | None, kept_count: int) -> Axes:
    """Draw the `shares` of variance, in gray beyond the first `kept_count`."""
    count, edges = len(shares), np.arange(len(shares) + 1) + 0.5
    groups = [(0, kept_count, "C0", "Kept"), (kept_count, count, "silver", "Not kept")]
    for start, stop, color, label in groups if kept_count < count else [(0, count, "C0", "Each")]:
        if count <= _MAX_BAR_COUNT:
            ax.bar(edges[start:stop] + 0.5, shares[start:stop], color=color, label=label)
        else:  # bars thinner than a pixel would alias
            fill = {"fill": True, "color": color, "linewidth": 1, "ec": color}
            ax.stairs(shares[start:stop], edges[start : stop + 1], label=label, **fill)
    if thresholds is not None:
        marker = "o" if count <= _MAX_BAR_COUNT else None
        style = {**LIMIT_STYLE, "linewidth": 1, "marker": marker, "markersize": 3}
        ax.plot(edges[:-1] + 0.5, thresholds, label="Parallel analysis", **style)
    ax.set(xlabel="Component", ylabel="Share of variance", ylim=(0, None))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(ncols=3, **_TOP_LEGEND_STYLE)
    return ax


def draw_bars(
    ax: Axes, lengths: HostArray, names: Sequence[str], titles: Sequence[str], label: str
) -> Axes:
    """Draw a group of bars for each of `names`. `lengths` has a column for each of `titles`."""
    positions, height = np.arange(len(names)), 0.8 / len(titles)
    for i, title in enumerate(titles):
        ax.barh(positions - 0.4 + (i + 0.5) * height, lengths[:, i], height, label=title)
    ax.set_yticks(positions, [*map(_truncate_name, names)], parse_math=False, fontsize="small")
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    ax.legend(ncols=3, **_TOP_LEGEND_STYLE)
    return ax


def draw_unit_circle(
    ax: Axes, points: HostArray, endpoints: HostArray, names: Sequence[str], titles: Sequence[str]
) -> Axes:
    """Draw a named arrow to each of `endpoints`, which are some of the `points`, (d, 2)."""
    ax.add_patch(Circle((0, 0), 1, fill=False, color="gray"))
    for ends in ([-1, 1], [0, 0]), ([0, 0], [-1, 1]):
        ax.plot(*ends, color="lightgray", linewidth=0.8, zorder=0)
    if len(names) < len(points):
        is_rasterized = len(points) > _MAX_VECTOR_POINT_COUNT
        ax.scatter(*points.T, s=6, alpha=0.5, linewidths=0, rasterized=is_rasterized)
    limit = 1.05 * max(abs(points).max(), 1)  # an oblique rotation can give a loading above 1
    draw_named_arrows(ax, endpoints, names, limit, limit)
    ax.set(xlabel=titles[0], ylabel=titles[1], xticks=(-1, 0, 1), yticks=(-1, 0, 1))
    return ax


def draw_row_distances(
    ax: Axes, distances: RowDistances, top: int, labels: HostArray | None, label_name: str | None
) -> Axes:
    """Draw the distances with their limits, and name the first `top` outliers."""
    values, (t2_limit, error_limit) = distances.values, distances.limits
    draw_scatter(ax, values, ["Hotelling's T²", "Reconstruction error"], labels, label_name)
    x_limit = 1.05 * max(values[:, 0].max(), t2_limit)
    y_limit = 1.05 * max(values[:, 1].max(), error_limit) or 1.0
    ax.axvline(t2_limit, **LIMIT_STYLE)
    ax.plot([0, x_limit], [error_limit] * 2, **LIMIT_STYLE)
    names, points = distances.outlier_names[:top], values[distances.outlier_indices[:top]]
    ax.scatter(*points.T, s=50, facecolors="none", edgecolors="black", linewidths=0.8)
    ranges = np.array([[0, x_limit / (1 - _estimate_margin_fraction(ax, names))], [0, y_limit]])
    if not distances.has_errors:
        ranges[1, 0] = -0.1 * y_limit  # the points would be hidden by the axis
        ax.set(ylabel="Reconstruction error (zero up to rounding)", yticks=[0])
    _draw_name_column(ax, points, names, x_limit, ranges)
    ax.set(xlim=ranges[0], ylim=ranges[1])
    return ax


# Points colored by their labels


def draw_scatter(
    ax: Axes,
    points: HostArray,
    titles: Sequence[str],
    labels: HostArray | None,
    label_name: str | None,
    confidence: float | None = None,
) -> Axes:
    """Draw the `points`, (n, 2). With `confidence`, add an ellipse for each named class."""
    title, count = _truncate_name(label_name or ""), max(len(points), 1)
    if labels is None or not len(labels):
        groups, colors, class_count = np.zeros(len(points), int), [None], 1
    elif is_continuous(labels):
        (groups, colors), class_count = _draw_color_bar(ax, labels, title), 0
    else:
        groups, colors, class_count = _draw_legend(ax, labels, title)
    for group in np.argsort(-np.bincount(groups, minlength=1), kind="stable"):  # small groups last
        ax.scatter(
            *points[groups == group].T,
            color=colors[group],
            s=np.clip(20_000 / count, 0.6, 22),
            alpha=np.clip(100 / count**0.5, 0.25, 0.85),
            linewidths=0,
            rasterized=count > _MAX_VECTOR_POINT_COUNT,
        )
    if confidence:
        for index in range(class_count):
            _draw_ellipse(ax, points[groups == index], confidence, colors[index] or "C0")
    ax.set(xlabel=titles[0], ylabel=titles[1])
    return ax


def is_continuous(labels: HostArray) -> bool:
    """Return whether `labels` get a color bar instead of a legend."""
    return labels.dtype.kind in "fiu" and len(np.unique(labels)) > _MAX_CLASS_COUNT


def _draw_color_bar(ax: Axes, labels: HostArray, title: str) -> tuple[HostArray, list[Any]]:
    """Return the bin of each label, and the color of each bin. The last has non-finite labels."""
    finite = labels[np.isfinite(labels)]
    color_mapper = cm.ScalarMappable(Normalize(finite.min(), finite.max()), "viridis")
    ax.figure.colorbar(color_mapper, ax=ax).set_label(title, parse_math=False)
    edges = np.linspace(finite.min(), finite.max(), _COLOR_BIN_COUNT)
    bins = np.where(np.isfinite(labels), np.searchsorted(edges, labels), _COLOR_BIN_COUNT)
    return bins, [*map(tuple, color_mapper.to_rgba(edges)), "lightgray"]


def _draw_legend(ax: Axes, labels: HostArray, title: str) -> tuple[HostArray, list[Any], int]:
    """Return the group of each label, the color of each group, and the number of named classes.

    If there are too many classes, the rare ones form a last group.
    """
    labels = labels.astype(str) if labels.dtype == object else labels
    classes, groups, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    count = len(classes) if len(classes) <= _MAX_CLASS_COUNT else _MAX_CLASS_COUNT - 1
    named = np.sort(np.argsort(-sizes, kind="stable")[:count])
    groups = np.where(np.isin(groups, named), np.searchsorted(named, groups), count)
    palette, names = colormaps["tab20"].colors, [*map(_truncate_name, classes[named])]
    colors = [*palette[::2], *palette[1::2]][:count]
    if count < len(classes):
        names, colors = [*names, "(other)"], [*colors, "gainsboro"]
    style = {**_SIDE_LEGEND_STYLE, "fontsize": "small"}
    if max(map(len, [*names, title])) > _MAX_SIDE_LEGEND_NAME_LENGTH:  # which would narrow the axes
        style = {**_TOP_LEGEND_STYLE, "fontsize": "x-small", "ncols": 2}
    handles = [Line2D([], [], color=color, marker="o", linestyle="") for color in colors]
    # Set the names afterward: `legend` omits a name that begins with _, and parses $x$ as math.
    legend = ax.legend(handles, ["name"] * len(names), title=title, title_fontsize="small", **style)
    for text, name in zip([legend.get_title(), *legend.get_texts()], [title, *names], strict=True):
        text.set(text=name, parse_math=False)
    return groups, colors, count


def _draw_ellipse(ax: Axes, points: HostArray, confidence: float, color: Any) -> None:
    """Draw the region that contains a new Gaussian point with the probability `confidence`."""
    count = len(points)
    if count < 3:
        return
    center = points.mean(axis=0)
    axes, norms, _ = np.linalg.svd((points - center).T, full_matrices=False)
    # Hotelling's prediction region, with the closed form of the quantile of F(2, count − 2).
    factor = (count + 1) / count * ((1 - confidence) ** (-2 / (count - 2)) - 1)
    angle = math.degrees(math.atan2(axes[1, 0], axes[0, 0]))
    ax.add_patch(Ellipse(center, *2 * norms * factor**0.5, angle=angle, fill=False, color=color))
    ax.autoscale_view()


# Names beside points, in columns so that they do not overlap


def draw_named_arrows(
    ax: Axes, endpoints: HostArray, names: Sequence[str], half_width: float, half_height: float
) -> None:
    """Draw arrows from the origin on equal scales, with their names beyond ±`half_width`."""
    x_limit = half_width / (1 - 2 * _estimate_margin_fraction(ax, names))
    width, height = _estimate_size_points(ax)
    y_limit = max(half_height, x_limit * height / width)
    ranges = np.outer([max(x_limit, y_limit * width / height), y_limit], [-1, 1])
    for endpoint in endpoints:
        ax.annotate("", (0, 0), endpoint, arrowprops=_ARROW_STYLE, zorder=4)
    for side in -1, 1:
        indices = np.flatnonzero((endpoints[:, 0] >= 0) == (side > 0))
        side_names = [names[i] for i in indices.tolist()]
        _draw_name_column(ax, endpoints[indices], side_names, side * half_width, ranges)
    # The data limits, because equal scales cannot extend limits that were set.
    ax.update_datalim([(-x_limit, -y_limit), (x_limit, y_limit)])
    ax.margins(0)
    ax.set_aspect("equal", adjustable="datalim")
    ax.autoscale()


def _draw_name_column(
    ax: Axes, points: HostArray, names: Sequence[str], x: float, ranges: HostArray
) -> None:
    """Write the `names` outward from `x`, each with a line to its row of `points`.

    `ranges` has the x range and the y range of the axes as rows.
    """
    (left, right), (bottom, top) = ranges
    middle, half_height = (bottom + top) / 2, (top - bottom) / 2
    order, lines = np.argsort(points[:, 1]), [_wrap_name(name) for name in names]
    line_count = max(map(len, lines), default=1)
    min_distance = 2 * line_count * _LINE_HEIGHT_POINTS / _estimate_size_points(ax)[1]
    heights = _separate_positions((points[order, 1] - middle) / half_height, min_distance)
    for index, height in zip(order.tolist(), heights, strict=True):
        width = _estimate_width_fraction(ax, lines[index]) * (right - left)
        text_x = min(x, right - width) if x > 0 else max(x, left + width)
        ax.annotate(
            "\n".join(lines[index]),
            points[index],
            (text_x, middle + height * half_height),
            arrowprops={**_LEADER_STYLE, "relpos": (x < 0, 0.5)},
            bbox=_BACKGROUND_STYLE,
            ha="left" if x > 0 else "right",
            va="center",
            fontsize="x-small",
            parse_math=False,
        )


def _separate_positions(heights: HostArray, min_distance: float) -> HostArray:
    """Shift ascending `heights` in (-1, 1) so that they are `min_distance` apart, if they fit."""
    offsets = np.arange(len(heights)) * min(min_distance, 1.84 / max(len(heights), 1))
    shifted_up = np.maximum.accumulate(heights - offsets)
    shifted_down = np.minimum.accumulate((heights - offsets)[::-1])[::-1]
    return np.clip((shifted_up + shifted_down) / 2, -0.92, 0.92 - offsets.max(initial=0)) + offsets


def _truncate_name(name: object) -> str:
    """Return one short line. The middle is omitted, because names often differ at the end."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    if len(text) <= _MAX_NAME_LENGTH:
        return text
    half = _MAX_NAME_LENGTH // 2
    return f"{text[: half - 1]}… {text[1 - half :]}"  # the space lets it wrap


def _wrap_name(name: str) -> list[str]:
    return textwrap.wrap(_truncate_name(name), _MAX_LINE_LENGTH, break_long_words=False) or [""]


def _estimate_margin_fraction(ax: Axes, names: Sequence[str]) -> float:
    """Return the fraction of the width of `ax` to reserve for a column of `names`."""
    fractions = (_estimate_width_fraction(ax, _wrap_name(name)) for name in names)
    return min(max(fractions, default=0.0), _MAX_MARGIN_FRACTION)


def _estimate_width_fraction(ax: Axes, lines: list[str]) -> float:
    return _CHARACTER_WIDTH_POINTS * (max(map(len, lines)) + 2) / _estimate_size_points(ax)[0]


def _estimate_size_points(ax: Axes) -> HostArray:
    """Estimate the size of the axes after the layout has made room for their legend."""
    size = ax.bbox.size
    if legend := ax.get_legend():
        overhang = legend.get_window_extent().max - ax.bbox.max
        size = np.maximum(size - overhang.clip(min=0), size / 2)
    return size * 72 / ax.figure.dpi
