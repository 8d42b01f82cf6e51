"""The interface of a solver: what it is asked for, and what it returns."""

import abc
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.report import Operand, Outcome
from pca_xp._core.tolerance import Tolerance
from pca_xp._data.centered import CenteredMatrix
from pca_xp._solvers.costs import OperatorTraits

# The number of components that an iteration starts with when a variance ratio is requested.
INITIAL_RATIO_COMPONENT_COUNT = 16


type Remedy = Literal["next_solver", "float64_products", "float64_result", "graded_solver"]


class EigenProblem(NamedTuple):
    """A request for the leading eigenpairs of XᵀX."""

    tolerance: Tolerance
    component_count: int  # an upper limit if `max_discarded_sum_of_squares` is given
    max_discarded_sum_of_squares: float | None = None
    tol: float = 0.0  # the caller's permission to stop at a larger relative error
    seed: int = 0
    budget_seconds: float = math.inf  # the estimated time after which an iteration aborts
    max_eigenvalue: float = 0.0  # of the whole matrix, if deflation has removed it

    @property
    def initial_component_count(self) -> int:
        if self.max_discarded_sum_of_squares is None:
            return self.component_count
        return min(self.component_count, INITIAL_RATIO_COMPONENT_COUNT)

    @property
    def stopping_tolerance(self) -> Tolerance:
        """The tolerance at which an iteration may stop."""
        return self.tolerance._replace(rtol=max(self.tolerance.rtol, self.tol))

    def select_component_count(self, eigenvalues: HostArray, trace: Any) -> int:
        """Return the requested count. It exceeds `len(eigenvalues)` if those do not suffice."""
        if self.max_discarded_sum_of_squares is None:
            return self.component_count
        is_insufficient = trace - np.cumsum(eigenvalues) >= self.max_discarded_sum_of_squares
        return min(int(np.count_nonzero(is_insufficient)) + 1, self.component_count)

    def compute_eigenvalue_tolerance(self, eigenvalues: HostArray) -> HostArray:
        """Return the permitted error of each of the leading `eigenvalues`."""
        max_eigenvalue = self.get_max_eigenvalue(eigenvalues)
        return self.tolerance.compute_eigenvalue_tolerance(eigenvalues.clip(0), max_eigenvalue)

    def get_max_eigenvalue(self, eigenvalues: HostArray) -> HostArray:
        return np.maximum(eigenvalues[..., :1], self.max_eigenvalue)

    def deflate_eigenvalues(self, eigenvalues: HostArray) -> "EigenProblem":
        """Return the problem that remains once the pairs of these eigenvalues are locked."""
        return self._replace(
            component_count=self.component_count - len(eigenvalues),
            max_eigenvalue=max(self.max_eigenvalue, float(eigenvalues[0])),
        )

    def is_within_tolerance(self, eigenvalues: HostArray, error_bound: Any) -> bool:
        """Return whether the smallest of `eigenvalues` may be off by `error_bound`."""
        if eigenvalues.ndim == 1 and error_bound <= self.tolerance.rtol * eigenvalues[-1]:
            return True  # a sufficient condition, which is cheaper to evaluate
        return bool((error_bound <= self.compute_eigenvalue_tolerance(eigenvalues)[..., -1]).all())

    def count_lockable(self, eigenvalues: HostArray, error_bound: float) -> int:
        """Return how many eigenvectors are accurate enough to be deflated.

        A vector with the singular value σ leaks `error_bound`/σ into the remainder, which must stay
        below the floor.
        """
        if not eigenvalues[0] > 0:
            return 1
        max_eigenvalue = self.get_max_eigenvalue(eigenvalues)[0]
        threshold = (2 * error_bound / self.tolerance.floor) ** 2 / max_eigenvalue
        is_accurate = error_bound <= self.compute_eigenvalue_tolerance(eigenvalues)
        is_large = eigenvalues >= min(threshold, eigenvalues[0] / 10)
        return max(int(np.count_nonzero(is_accurate & is_large)), 1)


class EigenResult(NamedTuple):
    """The leading eigenpairs of XᵀX. Scalars have the batch shape."""

    eigenvalues: HostArray  # (..., k), descending
    eigenvectors: Array  # (..., k, size)
    discarded_sum_of_squares: HostArray
    error_bound: HostArray  # how far rounding may have moved the largest eigenvalue
    last_error_bound: HostArray  # the same for the smallest one
    iteration_count: int = 0
    significance_mask: HostArray | None = None  # see `HostVectors`
    max_whitening_count: int | None = None  # see `Model`

    @classmethod
    def create(
        cls,
        eigenvalues: HostArray,
        eigenvectors: Array,
        trace: HostArray,
        error_bound: HostArray,
        iteration_count: int = 0,
    ) -> "EigenResult":
        """Return the result for `eigenvectors`. `eigenvalues` may have further entries."""
        eigenvalues = np.maximum(eigenvalues[..., : eigenvectors.shape[-2]], 0.0)
        discarded = trace - eigenvalues.sum(axis=-1)
        discarded = discarded * (discarded > 0)
        return cls(eigenvalues, eigenvectors, discarded, error_bound, error_bound, iteration_count)


class Abort(NamedTuple):
    """The result of a solver that stopped without eigenpairs."""

    outcome: Outcome
    message: str
    iteration_count: int = 0
    remedy: Remedy = "next_solver"


class Resources(NamedTuple):
    """What one solve needs besides its operand and its result."""

    seconds: float  # infinity keeps svd_solver="auto" from starting with this solver
    element_count: float  # of the workspace, for each matrix of a batch
    eigh_size: int = 0  # of the largest `eigh`, or of one whose workspace is as large


class Solver(abc.ABC):
    """A method for the leading eigenpairs of XᵀX.

    The pipeline handles wide data, refinement, precision promotion and fallbacks for every solver.
    """

    name: str  # the value of `svd_solver` that selects it
    operands: tuple[Operand, ...]  # what it can work on; the planner chooses the cheapest
    is_iterative = False  # if so, it aborts at `problem.budget_seconds`, and another must follow it
    has_float64_vectors = False  # whether only its products with the data use float32
    slow_decay_factor = 1.0  # of its time, if the eigenvalues fall more slowly than 1/i
    resolves_each_column = False  # to its own scale; it then never transposes the data

    @abc.abstractmethod
    def estimate_resources(self, operator: OperatorTraits, problem: EigenProblem) -> Resources:
        """Estimate a solve for a spectrum that decays as that of real data does."""

    @abc.abstractmethod
    def solve(
        self, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem
    ) -> EigenResult | Abort:
        """Return the eigenpairs, or why it stopped. A failed decomposition raises SolverError."""
