"""Exceptions, and the import of optional packages."""

import importlib
import sys
from types import ModuleType


class SolverError(ArithmeticError):
    """A decomposition failed. The pipeline falls back to the next solver."""


class InsufficientPrecisionError(SolverError):
    """The kernels cannot meet the tolerance. The pipeline repeats the fit in float64."""


class InvalidStateError(ValueError, AttributeError):
    """A call in the wrong state. It is an AttributeError so that `hasattr` returns False."""


class TooFewRowsError(InvalidStateError):
    """The rows do not determine the requested components. A stream may get more of them."""


class RangeError(ValueError):
    """Finite data give a value that the dtype cannot represent."""


class NonFiniteError(ValueError):
    """The data contain NaN or infinity, first at `index`."""

    def __init__(self, index: tuple[int, ...], is_nan: bool) -> None:
        super().__init__(index, is_nan)
        self.index, self.is_nan = index, is_nan

    def __str__(self) -> str:
        *batch_index, row, column = self.index
        location = f"row {row}, column {column}"
        if batch_index:
            location += f" of matrix {batch_index}"
        remedy = "fit a PCA with missing='impute'" if self.is_nan else "correct the values"
        return (
            f"X contains {'NaN' if self.is_nan else 'infinity'} at {location} (counting from 0). "
            f"A model requires finite values: drop such rows, or {remedy}."
        )


def create_not_fitted_error(estimator_name: str = "PCA") -> Exception:
    """Return scikit-learn's NotFittedError if the caller could be catching it, or our own."""
    module = sys.modules.get("sklearn.exceptions")
    error_class = getattr(module, "NotFittedError", InvalidStateError)
    return error_class(f"This {estimator_name} is not fitted yet. Call fit first.")


def import_optional_dependency(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise an error that names the `extra` that installs it."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature requires {error.name}, which is not installed. "
            f"Install it, or install pca-xp with its [{extra}] extra."
        ) from error
