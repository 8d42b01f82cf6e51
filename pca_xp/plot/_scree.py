"""The plot of each component's variance."""

from typing import Any

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp._estimator.pca import PCA, get_fit_parameters
from pca_xp._fit.parallel_analysis import simulate_thresholds
from pca_xp._fit.planner import create_options
from pca_xp.plot._arguments import get_or_create_axes

_MAX_BAR_COUNT = 60


def scree(pca: PCA, *, parallel: bool | None = None, ax: Any = None) -> Any:
    """Plot the explained variance ratios as bars, and their cumulative sum as a step line.

    Parameters
    ----------
    pca : PCA
        A fit of one matrix, with k components and d features.
    parallel : bool, optional
        Add the thresholds of a parallel analysis, and simulate them if the fit lacks them. By
        default, they are drawn if the fit has them.
    ax : Matplotlib axes, optional
        The axes to draw on. The default is a new figure.

    Returns
    -------
    Matplotlib axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If `pca` is batched or not fitted, or has `center=False` and `parallel` is True.
    """
    pca.fit_state_.validate_pca()
    shares = pca.summary().share
    has_thresholds = hasattr(pca, "parallel_variances_") if parallel is None else parallel
    thresholds = compute_threshold_ratios(pca)[: len(shares)] if has_thresholds else None
    ax, numbers = get_or_create_axes(ax), np.arange(len(shares)) + 1
    ax.step(numbers, np.cumsum(shares), where="mid", color="C1", label="Cumulative")
    return draw_scree(ax, shares, thresholds, len(shares))


def draw_scree(ax: Any, shares: HostArray, thresholds: HostArray | None, kept_count: int) -> Any:
    """Draw the `shares` of variance, in gray beyond the first `kept_count`."""
    component_count = len(shares)
    edges = np.arange(component_count + 1) + 0.5
    groups = [(0, kept_count, "C0", "Each")]
    if kept_count < component_count:
        groups = [
            (0, kept_count, "C0", "Kept"),
            (kept_count, component_count, "silver", "Not kept"),
        ]
    for start, stop, color, label in groups:
        if component_count <= _MAX_BAR_COUNT:
            ax.bar(edges[start:stop] + 0.5, shares[start:stop], color=color, label=label)
        else:  # bars thinner than a pixel would alias
            fill = {"fill": True, "color": color, "linewidth": 1, "ec": color}
            ax.stairs(shares[start:stop], edges[start : stop + 1], label=label, **fill)
    if thresholds is not None:
        marker = "o" if component_count <= _MAX_BAR_COUNT else None
        style = {"color": "black", "linestyle": "--", "linewidth": 1, "markersize": 3}
        ax.plot(edges[:-1] + 0.5, thresholds, marker=marker, label="Parallel analysis", **style)
    ax.set(xlabel="Component", ylabel="Share of variance", ylim=(0, None))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.yaxis.set_major_formatter(
        import_optional_dependency("matplotlib.ticker", "plot").PercentFormatter(1)
    )
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def compute_threshold_ratios(pca: PCA) -> HostArray:
    """Return the thresholds of a parallel analysis as shares of variance, k or more."""
    state = pca.fit_state_
    model = state.get_model()
    if (variances := model.column_statistics.parallel_variances) is not None:
        deviations = np.sqrt(variances)
    elif model.column_statistics.column_means is not None:
        raise ValueError("parallel=True requires a fit with center=True. Pass parallel=False.")
    else:
        with model.backend.enforce_full_precision():
            deviations = simulate_thresholds(model, create_options(get_fit_parameters(pca)).seed)
    summary = pca.summary()
    return (deviations / (summary.standard_deviation[0] or 1)) ** 2 * summary.share[0]
