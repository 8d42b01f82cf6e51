"""A full SVD."""

import math

import numpy as np

from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix
from pca_xp._solvers.operators import OperatorTraits
from pca_xp._solvers.problem import EigenProblem, EigenResult
from pca_xp._solvers.protocol import Resources


class Svd:
    """Tall-skinny QR by blocks, then an SVD of the triangular factor, in float64.

    It never forms a Gram matrix, so it is slow and serves as the last fallback. Without rows it
    decomposes the scatter matrix. See Demmel, Grigori, Hoemmen and Langou 2012,
    "Communication-optimal parallel and sequential QR and LU factorizations".
    """

    name = "full"
    is_iterative = False

    def __init__(self, operand: Operand) -> None:
        self.operands = (operand,)

    def estimate_resources(self, operator: OperatorTraits, problem: EigenProblem) -> Resources:
        return Resources(math.inf, 12 * operator.size**2, math.ceil(1.42 * operator.size))

    def solve(self, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem) -> EigenResult:
        if matrix.source is not None:
            singular_values, eigenvectors = matrix.backend.svd(matrix.compute_r_factor())
            eigenvalues = singular_values**2
        else:
            eigenvalues, eigenvectors = matrix.backend.svd(matrix.gram_matrix)
        count = problem.select_component_count(eigenvalues, eigenvalues.sum(axis=-1))
        no_error = np.zeros(matrix.batch_shape)
        return EigenResult(
            eigenvalues[..., :count],
            eigenvectors[..., :count, :],
            eigenvalues[..., count : matrix.rank_bound].sum(axis=-1),
            no_error,
            no_error,
        )
