"""Names beside the points of a plot, in columns so that they do not overlap."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from pca_xp._core.dtype_limits import HostArray

_ARROW_STYLE = {"arrowstyle": "<-", "color": "#333333", "shrinkA": 0, "shrinkB": 0}
_LEADER_STYLE = {"arrowstyle": "-", "color": "gray", "linewidth": 0.5, "linestyle": ":"}
_BACKGROUND_STYLE = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5}
_CHARACTER_WIDTH_POINTS, _LINE_HEIGHT_POINTS = 3.7, 10.0
_MAX_LINE_LENGTH = 18
_MAX_MARGIN_FRACTION = 0.24  # of the axes' width; a longer name extends over the plot


def estimate_margin_fraction(ax: Any, names: Sequence[str]) -> float:
    """Return the fraction of the width of `ax` to reserve for a column of `names`."""
    fractions = (_estimate_width_fraction(ax, _wrap_name(name)) for name in names)
    return min(max(fractions, default=0.0), _MAX_MARGIN_FRACTION)


def draw_name_column(
    ax: Any, points: HostArray, names: Sequence[str], x: float, limits: HostArray
) -> None:
    """Write the `names` outward from `x`, each with a line to its row of `points`.

    `limits` has the x range and the y range of the axes as rows.
    """
    (left, right), (bottom, top) = limits
    middle, half_height = (bottom + top) / 2, (top - bottom) / 2
    order, lines = np.argsort(points[:, 1]), [_wrap_name(name) for name in names]
    line_count = max(map(len, lines), default=1)
    min_distance = 2 * line_count * _LINE_HEIGHT_POINTS / _get_size_points(ax)[1]
    heights = _separate_positions((points[order, 1] - middle) / half_height, min_distance)
    for index, height in zip(order.tolist(), heights, strict=True):
        width = _estimate_width_fraction(ax, lines[index]) * (right - left)
        ax.annotate(
            "\n".join(lines[index]),
            points[index],
            (
                min(x, right - width) if x > 0 else max(x, left + width),
                middle + height * half_height,
            ),
            arrowprops={**_LEADER_STYLE, "relpos": (x < 0, 0.5)},
            bbox=_BACKGROUND_STYLE,
            ha="left" if x > 0 else "right",
            va="center",
            fontsize="x-small",
            parse_math=False,
        )


def draw_named_arrows(
    ax: Any, endpoints: HostArray, names: Sequence[str], half_width: float, half_height: float
) -> None:
    """Draw arrows from the origin on equal scales, with their names beyond ±`half_width`."""
    x_limit = half_width / (1 - 2 * estimate_margin_fraction(ax, names))
    width, height = _get_size_points(ax)
    y_limit = max(half_height, x_limit * height / width)
    limits = np.outer([max(x_limit, y_limit * width / height), y_limit], [-1, 1])
    for endpoint in endpoints:
        ax.annotate("", (0, 0), endpoint, arrowprops=_ARROW_STYLE, zorder=4)
    for side in -1, 1:
        indices = np.flatnonzero((endpoints[:, 0] >= 0) == (side > 0))
        side_names = [names[i] for i in indices.tolist()]
        draw_name_column(ax, endpoints[indices], side_names, side * half_width, limits)
    # The data limits, because equal scales cannot extend limits that were set.
    ax.update_datalim([(-x_limit, -y_limit), (x_limit, y_limit)])
    ax.margins(0)
    ax.set_aspect("equal", adjustable="datalim")
    ax.autoscale()


def _wrap_name(name: str) -> list[str]:
    return textwrap.wrap(name, _MAX_LINE_LENGTH, break_long_words=False) or [""]


def _estimate_width_fraction(ax: Any, lines: list[str]) -> float:
    return _CHARACTER_WIDTH_POINTS * (max(map(len, lines)) + 2) / _get_size_points(ax)[0]


def _get_size_points(ax: Any) -> HostArray:
    """Estimate the size of the axes after the layout has made room for their legend."""
    size = ax.bbox.size
    if legend := ax.get_legend():
        overhang = legend.get_window_extent().max - ax.bbox.max
        size = np.maximum(size - overhang.clip(min=0), size / 2)
    return size * 72 / ax.figure.dpi


def _separate_positions(heights: HostArray, min_distance: float) -> HostArray:
    """Shift ascending `heights` in (-1, 1) so that they are `min_distance` apart, if they fit."""
    offsets = np.arange(len(heights)) * min(min_distance, 1.84 / max(len(heights), 1))
    shifted_up = np.maximum.accumulate(heights - offsets)
    shifted_down = np.minimum.accumulate((heights - offsets)[::-1])[::-1]
    return np.clip((shifted_up + shifted_down) / 2, -0.92, 0.92 - offsets.max(initial=0)) + offsets
