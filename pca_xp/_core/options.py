"""The validated parameters of a fit."""

import functools
import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# Creating a union on each call would take a tenth of a small fit.
_BOOLEAN_TYPES = bool, np.bool_
_INTEGER_TYPES = int, np.integer
_REAL_TYPES = float, int, np.floating, np.integer
_CACHED_NAMES = (
    *("n_components", "center", "standardize", "whiten", "whiten_eps", "batched", "missing"),
    *("svd_solver", "tol", "copy", "iterated_power", "n_oversamples", "power_iteration_normalizer"),
)
_get_values = operator.itemgetter(*_CACHED_NAMES)
AUTOMATIC_SOLVERS = "auto", "arpack"  # values of `svd_solver` that leave the choice to the planner
COUNT_CRITERIA = "mle", "parallel"


class Whitening(NamedTuple):
    kind: bool | str = False
    eps: float = 0.0


NO_WHITENING = Whitening()


class Options(NamedTuple):
    n_components: int | float | str | None
    center: bool
    standardize: bool
    batched: bool
    svd_solver: str
    tol: float
    seed: int
    missing: str = "error"
    # Whether each component must be accurate relative to its own size.
    requires_relative_accuracy: bool = False
    requires_float64_result: bool = False  # whether the results are outside the range of float32

    def validate_feature_count(self, feature_count: int) -> None:
        if isinstance(self.n_components, int) and self.n_components > feature_count:
            raise ValueError(
                f"n_components={self.n_components} exceeds n_features={feature_count}. "
                f"Pass n_components <= {feature_count}, or None."
            )


def validate_parameters(parameters: Mapping[str, Any], solver_names: tuple[str, ...]) -> Options:
    """Return the options for the constructor arguments of `PCA`, or raise ValueError."""
    values = _get_values(parameters)
    try:
        options = _validate_values(solver_names, *values)
    except TypeError:  # a value is not hashable
        options = _validate_values.__wrapped__(solver_names, *values)
    random_state = parameters["random_state"]
    return (
        options if random_state is None else options._replace(seed=_convert_to_seed(random_state))
    )


@functools.lru_cache(maxsize=64, typed=True)
def _validate_values(solver_names: tuple[str, ...], *values: Any) -> Options:
    parameters = dict(zip(_CACHED_NAMES, values, strict=True))
    _validate_ignored_parameters(parameters)
    solver_name = validate_choice(
        "svd_solver", parameters["svd_solver"], (*AUTOMATIC_SOLVERS, *solver_names)
    )
    options = Options(
        n_components=validate_n_components(parameters["n_components"]),
        center=_validate_boolean("center", parameters["center"]),
        standardize=_validate_boolean("standardize", parameters["standardize"]),
        batched=_validate_boolean("batched", parameters["batched"]),
        svd_solver=solver_name,
        tol=validate_nonnegative("tol", parameters["tol"]),
        seed=0,
        missing=validate_choice("missing", parameters["missing"], ("error", "impute")),
        requires_relative_accuracy=bool(
            validate_whitening(parameters["whiten"], parameters["whiten_eps"]).kind
        ),
    )
    if options.batched and isinstance(options.n_components, float | str):
        raise ValueError(
            f"n_components={options.n_components!r} would keep a different number of "
            "components for each matrix of the batch. With batched=True, pass an integer or None."
        )
    return options


def _validate_ignored_parameters(parameters: Mapping[str, Any]) -> None:
    """Check the parameters of scikit-learn's PCA that have no effect here."""
    _validate_boolean("copy", parameters["copy"])
    if not (isinstance(power := parameters["iterated_power"], str) and power == "auto"):
        validate_integer("iterated_power", power, 0, " or 'auto'")
    validate_integer("n_oversamples", parameters["n_oversamples"], 1)
    name = "power_iteration_normalizer"
    validate_choice(name, parameters[name], ("auto", "QR", "LU", "none"))


def validate_integer(name: str, value: Any, minimum: int, alternative: str = "") -> None:
    if not (isinstance(value, _INTEGER_TYPES) and value >= minimum):
        raise ValueError(f"{name} must be an integer >= {minimum}{alternative}; got {value!r}.")


def validate_whitening(whiten: Any, whiten_eps: Any) -> Whitening:
    is_zca = isinstance(whiten, str) and whiten == "zca"
    if not (is_zca or isinstance(whiten, _BOOLEAN_TYPES)):
        raise ValueError(f"whiten must be False, True or 'zca'; got {whiten!r}.")
    kind = "zca" if is_zca else bool(whiten)
    return Whitening(kind, validate_nonnegative("whiten_eps", whiten_eps))


def validate_n_components(value: Any) -> int | float | str | None:
    if value is None or (isinstance(value, str) and value in COUNT_CRITERIA):
        return value
    if isinstance(value, _INTEGER_TYPES) and not isinstance(value, bool) and value >= 1:
        return int(value)
    if isinstance(value, numbers.Real) and 0 < float(value) < 1:
        return float(value)
    raise ValueError(
        "n_components must be an integer >= 1, a float in (0, 1), 'mle', 'parallel' or None; "
        f"got {value!r}."
    )


def parse_n_components(text: str) -> int | float | str | None:
    """Return `n_components` for a command-line argument, in which "all" stands for None."""
    if text in ("all", *COUNT_CRITERIA):
        return None if text == "all" else text
    try:
        return validate_n_components(int(text) if text.isdecimal() else float(text))
    except ValueError:
        raise ValueError(
            f"{text!r} is not an integer >= 1, a variance ratio such as 0.9, mle, parallel or all"
        ) from None


def _validate_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, _BOOLEAN_TYPES):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def validate_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
    return value


def validate_nonnegative(name: str, value: Any) -> float:
    if not (isinstance(value, _REAL_TYPES) and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a finite number >= 0; got {value!r}.")
    return float(value)


def _convert_to_seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(8))
    if isinstance(random_state, _INTEGER_TYPES) and random_state >= 0:
        return int(random_state)
    raise ValueError(
        f"random_state must be None, an integer >= 0 or a NumPy generator; got {random_state!r}."
    )
