"""Eigensolvers. They see the data only through a `CenteredMatrix`."""

from pca_xp._solvers.direct import DenseEigh, Svd
from pca_xp._solvers.graded import GradedSvd
from pca_xp._solvers.lanczos import BlockLanczos
from pca_xp._solvers.problem import Solver
from pca_xp._solvers.subspace_iteration import SubspaceIteration

SOLVERS: tuple[Solver, ...] = (
    DenseEigh("covariance_eigh", "covariance"),
    DenseEigh("gram_eigh", "gram"),
    BlockLanczos("data"),
    BlockLanczos("covariance", "gram"),
    SubspaceIteration(),
    Svd("data"),
    Svd("covariance"),
)
GRADED_SOLVER = GradedSvd()  # it follows another solver, and is never the first
SOLVER_NAMES = tuple(dict.fromkeys(solver.name for solver in SOLVERS))


def get_solver(name: str) -> Solver:
    """Return the solver that `svd_solver=name` selects: the first one of that name."""
    return next(solver for solver in SOLVERS if solver.name == name)
