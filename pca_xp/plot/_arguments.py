"""The conversion and validation of what several plots take."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp._data.dispatch import is_dask_array
from pca_xp._estimator.pca import PCA

matplotlib = import_optional_dependency("matplotlib", "plot")

_MAX_NAME_LENGTH = 32


def get_or_create_axes(ax: Any) -> Any:
    if ax is None:
        pyplot = import_optional_dependency("matplotlib.pyplot", "plot")
        _, ax = pyplot.subplots(layout="constrained")
    return ax


def convert_to_numpy(x: Any) -> HostArray:
    return get_backend(x).to_host(x) if is_array(x) and not is_dask_array(x) else np.asarray(x)


def truncate_name(name: object) -> str:
    """Return one short line. The middle is omitted, because names often differ at the end."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    if len(text) <= _MAX_NAME_LENGTH:
        return text
    half = _MAX_NAME_LENGTH // 2
    return f"{text[: half - 1]}… {text[1 - half :]}"  # the space lets it wrap


def format_component_titles(
    pca: PCA, components: Sequence[int], expected_count: int | None = None
) -> list[str]:
    pca.fit_state_.validate_pca()
    variance_ratios = pca.summary().share
    is_count_invalid = not len(components) or len(components) != (expected_count or len(components))
    if is_count_invalid or not all(0 <= index < len(variance_ratios) for index in components):
        raise ValueError(
            f"components must contain {expected_count or '1 or more'} indices in "
            f"[0, {len(variance_ratios)}), as the fit has {len(variance_ratios)} component(s); "
            f"got {tuple(components)}."
        )
    return [f"PC{component + 1} ({variance_ratios[component]:.1%})" for component in components]


def get_feature_names(pca: PCA, feature_names: Sequence[str] | None) -> list[str]:
    state = pca.fit_state_
    names = state.feature_names if feature_names is None else feature_names
    if names is None:
        return [f"x{i}" for i in range(state.feature_count)]
    if len(names) != state.feature_count:
        raise ValueError(
            f"Got {len(names)} feature_names for {state.feature_count} features. "
            "Pass one name for each feature."
        )
    return list(names)


def select_columns(values: Array, components: Sequence[int]) -> HostArray:
    return convert_to_numpy(values)[:, list(components)].astype(np.float64)


def select_top_features(
    pca: PCA, values: HostArray, feature_names: Sequence[str] | None, top: int
) -> tuple[list[str], HostArray]:
    """Return the names and the `top` rows of `values`, by descending norm."""
    names = get_feature_names(pca, feature_names)
    if top < 1:
        raise ValueError(f"top must be >= 1; got {top}.")
    order = np.argsort(-np.hypot.reduce(abs(values), axis=1), kind="stable")[:top]
    return [truncate_name(names[i]) for i in order], values[order]


def format_selection(shown_count: int, feature_count: int) -> str:
    suffix = f" (the {shown_count} largest of {feature_count:,} features)"
    return suffix if shown_count < feature_count else ""


def compute_scores(pca: PCA, x: Any) -> Array:
    estimator = copy.copy(pca).set_output(transform="default")
    if pca.whiten == "zca":  # whose outputs are features, not components
        estimator.set_params(whiten=False)
    return estimator.transform(x)


def convert_labels(labels: Any, row_count: int) -> HostArray | None:
    classes = None if labels is None else convert_to_numpy(labels).ravel()
    if classes is not None and len(classes) != row_count:
        raise ValueError(
            f"Got {len(classes)} labels for {row_count} rows. Pass one label for each row."
        )
    return classes
