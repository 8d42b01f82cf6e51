"""The stopping criterion and the forecasts that the iterative solvers share."""

import math

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._solvers.operators import SymmetricOperator, compute_error_bound
from pca_xp._solvers.problem import EigenProblem


def compute_ritz_error_bound(operator: SymmetricOperator, ritz_values: HostArray) -> HostArray:
    """Return how far rounding may have moved Ritz values whose `eigh` ran in float64."""
    backend, largest = operator.backend, ritz_values[..., 0]
    # That rounds at most half as much as an `eigh` in the dtype of the operator.
    eps = max(backend.get_eps(operator.dtype) / 2, backend.get_eps(backend.accumulation_dtype))
    product_error = operator.rounding_error.compute_bound(operator.max_diagonal, largest)
    return compute_error_bound(product_error, eps, largest)


def compute_max_residual_ratio(
    operator: SymmetricOperator,
    problem: EigenProblem,
    ritz_values: HostArray,
    residual_norms: HostArray,
    gaps: HostArray,
) -> float:
    """Return the largest ratio of a residual norm to its tolerance. Up to 1 is converged.

    `gaps` estimates the distance from each Ritz value to the eigenvalues outside the basis.
    """
    max_eigenvalue = problem.get_max_eigenvalue(ritz_values)
    tolerance = problem.stopping_tolerance
    value_tolerances = tolerance.compute_eigenvalue_tolerance(ritz_values, max_eigenvalue)
    # The error of a Ritz value is at most its residual, and about residual²/gap.
    permitted = np.minimum(
        np.maximum(np.sqrt(value_tolerances * gaps / 12), value_tolerances / 40),
        0.8 * tolerance.compute_residual_tolerance(ritz_values, max_eigenvalue),
    )
    error_bound = compute_ritz_error_bound(operator, ritz_values)
    if not problem.tol and not problem.is_within_tolerance(ritz_values, error_bound):
        if ritz_values.ndim > 1 or operator.can_promote:
            # The result will be discarded.
            permitted = np.maximum(permitted, error_bound[..., None])
        else:
            # Refinement recomputes the small pairs, and must not see leakage from the locked ones.
            count = problem.count_lockable(ritz_values, float(error_bound))
            max_leakage = tolerance.floor * np.sqrt(max_eigenvalue * ritz_values) / 4
            residual_norms, permitted = (
                residual_norms[:count],
                np.minimum(permitted, max_leakage)[:count],
            )
    return float((residual_norms / np.maximum(permitted, np.finfo(float).tiny)).max())


def estimate_component_count(
    problem: EigenProblem, ritz_values: HostArray, trace: HostArray
) -> int:
    """Estimate how many components a variance ratio requires, if `ritz_values` do not suffice."""
    if problem.max_discarded_sum_of_squares is None:
        return problem.component_count
    # Extrapolate the leading Ritz values, which have converged best, as a power law.
    known_count = max(len(ritz_values) // 4, 2)
    middle, last = ritz_values[known_count // 2 - 1], ritz_values[known_count - 1]
    exponent = math.log2(middle / last) if last > 0 else 0.0
    tail = (
        last * (known_count / np.arange(known_count + 1, problem.component_count + 1)) ** exponent
    )
    extrapolated = np.concatenate([ritz_values[:known_count], tail])
    return max(
        problem.select_component_count(values, trace) for values in (extrapolated, ritz_values)
    )
