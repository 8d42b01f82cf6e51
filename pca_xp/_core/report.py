"""The record of how a fit was computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

type Outcome = Literal[
    "converged", "insufficient_precision", "budget_exceeded", "rank_deficient", "failed"
]
type Operand = Literal["covariance", "gram", "data"]


class SolverAttempt(NamedTuple):
    """One solver that a fit tried.

    Attributes
    ----------
    solver : str
        A value of `svd_solver`, or "imputation", "l_bfgs_b" (factor analysis) or "fastica".
    operand : "covariance", "gram" or "data"
        What the solver worked on: the formed XᵀX, the formed XXᵀ, or X itself.
    outcome : str
        "converged", "insufficient_precision", "budget_exceeded", "rank_deficient" or
        "failed".
    iteration_count : int
        The number of products with the operand. It is 0 for a direct solver.
    pass_count : int
        The number of passes over the data. It is 0 if the matrix was already formed.
    dtype, kernels : str
        The dtype and the implementation of the products with the data.
    message : str
        The cause of any outcome other than "converged".
    """

    solver: str
    operand: Operand
    outcome: Outcome
    iteration_count: int
    pass_count: int
    dtype: str
    kernels: str
    message: str = ""


@dataclass(frozen=True, repr=False)
class FitReport:
    """The record of how a fit was computed. It prints as a table.

    Attributes
    ----------
    attempts : tuple of SolverAttempt
        Each solver that the fit tried, in order. It is empty for a model from `load`.
    kernel_failures : tuple of str
        The cause for each set of fast kernels that the portable kernels have replaced on the
        device.
    """

    attempts: tuple[SolverAttempt, ...] = ()
    kernel_failures: tuple[str, ...] = ()

    def __repr__(self) -> str:
        header = "Solver", "Operand", "Outcome", "Iterations", "Passes", "Dtype", "Kernels"
        rows = [[str(cell) for cell in attempt[: len(header)]] for attempt in self.attempts]
        lines = [format_columns(header, rows)]
        lines += [f"{a.solver}: {a.message}" for a in self.attempts if a.message]
        return "\n".join([*lines, *self.kernel_failures])


def format_columns(header: Sequence[str], rows: Sequence[Sequence[str | None]]) -> str:
    """Return a table for a terminal. Columns whose cells start with a digit are right-aligned."""
    columns = []
    for column in zip(header, *rows, strict=True):
        cells = [cell or "" for cell in column]
        is_numeric = all(cell[0].isdigit() for cell in cells[1:] if cell)
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
