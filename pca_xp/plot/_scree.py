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
    """Plot the k explained variance ratios as bars, and their cumulative sum as a step line.

    `parallel` adds the thresholds of a parallel analysis; by default, if the fit has them.

    Raises ValueError if `pca` is unfitted or batched, or uncentered with `parallel=True`.
    """
    summary = pca.summary()
    has_thresholds = hasattr(pca, "parallel_variances_") if parallel is None else parallel
    thresholds = _compute_threshold_ratios(pca) if has_thresholds else None
    ax = get_or_create_axes(ax)
    component_count = len(summary.share)
    edges = np.arange(component_count + 1) + 0.5
    if component_count <= _MAX_BAR_COUNT:
        ax.bar(edges[:-1] + 0.5, summary.share, label="Each")
    else:  # bars thinner than a pixel would alias
        ax.stairs(summary.share, edges, fill=True, color="C0", linewidth=1, ec="C0", label="Each")
    ax.step(edges[:-1] + 0.5, summary.cumulative_share, where="mid", color="C1", label="Cumulative")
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


def _compute_threshold_ratios(pca: PCA) -> HostArray:
    state = pca.fit_state_
    model = state.get_model()
    if (variances := model.column_statistics.parallel_variances) is not None:
        deviations = np.sqrt(variances[: model.component_count])
    elif model.column_statistics.column_means is not None:
        raise ValueError("parallel=True requires a fit with center=True. Pass parallel=False.")
    else:
        with model.backend.enforce_full_precision():
            deviations = simulate_thresholds(model, create_options(get_fit_parameters(pca)).seed)
    summary = pca.summary()
    return (deviations / (summary.standard_deviation[0] or 1)) ** 2 * summary.share[0]
