"""Maximum-likelihood factor analysis of a correlation matrix R.

See Jöreskog 1967, "Some contributions to maximum likelihood factor analysis". For given
uniquenesses Ψ, the best loadings follow from the k largest eigenvalues θ of Ψ^(−1/2) R Ψ^(−1/2), so
only Ψ is optimized. The result is a probabilistic PCA of the columns divided by their noise
deviations, whose noise variance is 1. It is stored and applied as one.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import HostArray, split_mean
from pca_xp._core.errors import InvalidStateError, SolverError
from pca_xp._core.report import FitReport, SolverAttempt
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.frames import FeatureNames, format_names
from pca_xp._data.statistics import SufficientStatistics
from pca_xp._data.validation import validate_memory, validate_row_count
from pca_xp._model import rotation
from pca_xp._model.model import HostVectors, Model
from pca_xp._model.ranges import find_range_error

MAX_ITERATIONS = 2000
MIN_UNIQUENESS = 1e-12  # the rounding error of a correlation is 1e-4 of this
_MIN_RELATIVE_UNIQUENESS = 1e-6  # of the variance that the other features leave unexplained
_LOG_OFFSET = 0.05  # of that variance, too
_MAX_EIGH_TRACE = 1e5  # above this, the rounding of `eigh` would disturb the line search
_GRADIENT_TOLERANCE = 1e-6
_MAX_STALLED_GRADIENT = 1e-4  # at which rounding error may end the line search
_MIN_FACTOR_VARIANCE = 1e-9  # θ − 1; a weaker factor is rounding error
_MAX_NOISE_EIGENVALUE = 1.25  # a larger θ beyond the first k may be a further factor
_RANDOM_START_COUNT = 2
_FIXED_POINT_STEP_COUNT = 30
_MATRIX_COUNT = 10  # of d × d at once, with the workspace of a decomposition
_MIN_RELATIVE_EIGENVALUE = 1e-13


class _Solution(NamedTuple):
    objective: float  # log det Σ + trace(Σ⁻¹R), for the correlation matrix Σ of the model
    uniquenesses: HostArray
    is_at_bound: HostArray
    eigenvalues: HostArray  # θ
    eigenvectors: HostArray
    history: list[float]  # the objective after each iteration


class _Likelihood:
    """The objective as a function of the uniquenesses. Decompositions run where R is."""

    def __init__(self, correlations: Array, max_rank: int, factor_count: int) -> None:
        self.backend = backend = get_backend(correlations)
        self.correlations, self.factor_count = correlations, factor_count
        self.eigenvalues, vectors = backend.linalg.eigh(correlations)
        self.eigenvectors = backend.to_host(vectors)
        roots = np.sqrt(self.eigenvalues[:max_rank, None].clip(0))
        self.root = backend.from_host(roots * self.eigenvectors[:max_rank], correlations.dtype)

    def decompose_scaled_matrix(self, uniquenesses: HostArray) -> tuple[HostArray, HostArray]:
        """Return θ and the eigenvectors. An SVD is slower than `eigh`, but does not square."""
        backend, (rank, size) = self.backend, self.root.shape
        scales = backend.from_host(uniquenesses[None, :] ** -0.5, self.root.dtype)
        if 2 * rank > size and np.sum(1 / uniquenesses) < _MAX_EIGH_TRACE:
            values, vectors = backend.linalg.eigh(self.correlations * scales * scales.mT)
            return values, backend.to_host(vectors)
        values, vectors = backend.linalg.svd(self.root * scales)
        return values**2, backend.to_host(vectors)

    def compute_pca_starts(self, column_norms: HostArray) -> list[HostArray]:
        """Return the uniquenesses that a PCA of the unscaled data leaves, and their average."""
        divisors = np.maximum(column_norms / column_norms.max(), MIN_UNIQUENESS**0.5) ** -2
        values, vectors = self.decompose_scaled_matrix(divisors)
        residuals = values[self.factor_count :] @ vectors[self.factor_count :] ** 2
        return [divisors * residuals, divisors * residuals.mean()]

    def compute_fixed_point_start(self, variances: HostArray) -> HostArray:
        """Alternate between the best loadings and their residuals, from unit noise variances.

        These short steps admit the factors one at a time, so they often reach another maximum.
        """
        uniquenesses = 1 / variances
        for _ in range(_FIXED_POINT_STEP_COUNT):
            uniquenesses = uniquenesses.clip(MIN_UNIQUENESS, 1 / MIN_UNIQUENESS)
            uniquenesses = uniquenesses * (1 - self.evaluate_objective(uniquenesses)[1])
        return uniquenesses

    def evaluate_objective(self, uniquenesses: HostArray) -> tuple[float, HostArray]:
        """Return the objective, and its gradient with respect to the log-uniquenesses."""
        values, vectors = self.decompose_scaled_matrix(uniquenesses)
        variances = np.ones_like(values)  # of the model, along each eigenvector
        variances[: self.factor_count] = np.maximum(values[: self.factor_count], 1)
        objective = np.log(uniquenesses).sum() + (np.log(variances) + values / variances).sum()
        return float(objective), 1 - (values / variances) @ vectors**2

    def minimize_objective(self, start: HostArray, unexplained: HostArray) -> _Solution | None:
        """Run L-BFGS-B on log(ψ + offset). Unlike log ψ, that reaches the bound if ψ tends to 0."""
        from scipy.optimize import minimize

        minimum = np.maximum(_MIN_RELATIVE_UNIQUENESS * unexplained, MIN_UNIQUENESS)
        offset, history = _LOG_OFFSET * unexplained, list[float]()
        low, high = np.log(minimum + offset), np.log(1 + offset)

        def compute_uniquenesses(logarithms: HostArray) -> HostArray:
            return minimum + (minimum + offset) * np.expm1(logarithms - low)

        def evaluate_logarithms(logarithms: HostArray) -> tuple[float, HostArray]:
            uniquenesses = compute_uniquenesses(logarithms)
            objective, gradient = self.evaluate_objective(uniquenesses)
            return objective, gradient * (1 + offset / uniquenesses)

        options = {"ftol": 0, "gtol": _GRADIENT_TOLERANCE, "maxcor": 30, "maxiter": MAX_ITERATIONS}
        with self.backend.executor.limit_blas_threads(2):
            result = minimize(
                evaluate_logarithms,
                np.log(start.clip(0) + offset).clip(low, high),
                method="L-BFGS-B",
                jac=True,
                bounds=np.stack([low, high], axis=1),
                options=options,
                callback=lambda intermediate_result: history.append(intermediate_result.fun),
            )
            uniquenesses = compute_uniquenesses(result.x)
            eigenvalues, eigenvectors = self.decompose_scaled_matrix(uniquenesses)
        projected_gradient = (result.x - result.jac).clip(low, high) - result.x
        if not abs(projected_gradient).max() <= _MAX_STALLED_GRADIENT:
            return None
        return _Solution(
            objective=result.fun,
            uniquenesses=uniquenesses,
            eigenvalues=eigenvalues,
            eigenvectors=eigenvectors,
            is_at_bound=result.x <= low + _MAX_STALLED_GRADIENT,
            history=history or [result.fun],
        )


def validate_factor_count(factor_count: int, feature_count: int) -> None:
    counts = range(1, feature_count)
    # One factor of two features is made unique by giving both the same communality.
    limit = max(
        sum(count_degrees_of_freedom(feature_count, k) >= 0 for k in counts), len(counts[:1])
    )
    if factor_count > limit:
        remedy = f"Pass n_components <= {limit}" if limit else "Pass more features"
        raise ValueError(
            f"n_components={factor_count} is too large for n_features={feature_count}: the model "
            f"has more parameters than the covariance, so its loadings are arbitrary. {remedy}."
        )


def validate_matrix_memory(backend: Backend, feature_count: int) -> None:
    subject = f"A factor analysis of {feature_count:,} features"
    validate_memory(backend, _MATRIX_COUNT * 8 * feature_count**2, subject, "Use fewer, or PCA.")


def fit_factors(
    statistics: SufficientStatistics, factor_count: int, method: str | None, names: FeatureNames
) -> tuple[Model, dict[str, HostArray]]:
    """Return the model, and the results that it lacks. `method` is the rotation."""
    size, row_count = statistics.feature_count, float(statistics.weight_sum)
    labels = np.array(names or range(size), dtype=object)
    validate_row_count(statistics.row_count, statistics.weight_sum)
    if statistics.is_constant.any():
        raise ValueError(
            f"These columns are constant: {format_names(list(labels[statistics.is_constant]))}. A "
            "factor analysis has no likelihood for them: drop them."
        )
    if factor_count > statistics.row_count - 2:
        raise ValueError(
            f"n_components={factor_count} leaves no noise in n_samples={statistics.row_count} "
            f"rows. Pass at least {factor_count + 2} rows, or fewer components."
        )
    with get_backend(statistics.scatter_matrix).enforce_full_precision():
        correlations = statistics.compute_scatter_matrix(statistics.column_norms)
        try:
            likelihood = _Likelihood(correlations, statistics.row_count - 1, factor_count)
            solution = _find_best_solution(likelihood, statistics.column_norms, row_count)
        except SolverError as error:
            raise np.linalg.LinAlgError(f"{error}. Decrease n_components.") from error
    variances, axes = solution.eigenvalues[:factor_count], solution.eigenvectors[:factor_count]
    variances = np.where(variances > 1 + _MIN_FACTOR_VARIANCE, variances, 1.0)
    loadings = axes.T * np.sqrt(solution.uniquenesses[:, None] * (variances - 1))
    matrix = _rotate_loadings(loadings, method, statistics.bits)
    report = _create_report(solution, labels)
    model = _create_model(statistics, solution.uniquenesses, variances, axes, report)
    gains = np.sqrt(1 - 1 / variances)  # E[factor | row] over the whitened score
    log_volume = 2 * np.log(statistics.column_norms).sum() + size * math.log(
        2 * math.pi / row_count
    )
    model = model.attach_mixing(unmixing=(np.linalg.inv(matrix) * gains).T, mixing=matrix.T * gains)
    return model, {
        **compute_test_inputs(likelihood.eigenvalues, likelihood.eigenvectors, solution.objective),
        "uniquenesses": solution.uniquenesses,
        "factor_correlations": rotation.compute_score_correlations(matrix),
        "log_likelihoods": -row_count / 2 * (np.array(solution.history) + log_volume),
    }


def _find_best_solution(
    likelihood: _Likelihood, column_norms: HostArray, row_count: float
) -> _Solution:
    values, count = likelihood.eigenvalues, likelihood.factor_count
    size = len(values)
    if is_singular(values):  # a feature may have no residual, so a PCA's mean residual is used
        unexplained = np.full(size, max(values[count:].sum() / size, MIN_UNIQUENESS))
    else:
        unexplained = 1 / ((1 / values) @ likelihood.eigenvectors**2)
    best = likelihood.minimize_objective((1 - count / (2 * size)) * unexplained, unexplained)
    # Several local maxima are common only in a Heywood case, or if more factors are present.
    is_heywood_case = best is None or best.is_at_bound.any()
    has_more_factors = best is None or best.eigenvalues[count] > _MAX_NOISE_EIGENVALUE
    starts = []
    if is_heywood_case and has_more_factors:
        starts = likelihood.compute_pca_starts(column_norms)
        starts.append(likelihood.compute_fixed_point_start(column_norms**2 / row_count))
        starts.extend(np.random.default_rng(0).uniform(0.1, 0.9, (_RANDOM_START_COUNT, size)))
    elif is_heywood_case or has_more_factors:
        starts = likelihood.compute_pca_starts(column_norms)[:1]
    for start in starts:
        other = likelihood.minimize_objective(start, unexplained)
        if other and (best is None or other.objective < best.objective - _GRADIENT_TOLERANCE):
            best = other
    if best is None:
        raise np.linalg.LinAlgError(
            f"The factor analysis did not converge in {MAX_ITERATIONS} iterations from any of "
            f"{len(starts) + 1} starts. Decrease n_components={count}, or drop columns that "
            "nearly repeat others."
        )
    return best


def _rotate_loadings(loadings: HostArray, method: str | None, bits: int) -> HostArray:
    """Return the matrix that rotates, sorts and orients the factors. Null factors stay last."""
    matrix, tolerance = np.eye(loadings.shape[1]), get_tolerance(bits)
    if count := np.count_nonzero(loadings.any(axis=0)):
        loadings, part = loadings[:, :count], np.eye(count)
        if method:  # normalizing would magnify loadings that are rounding errors
            is_loaded = np.sum(loadings**2, axis=1) > _MIN_FACTOR_VARIANCE**2
            part = rotation.ROTATIONS[method](loadings[is_loaded], normalize=True)
        part, variances = rotation.order_columns(loadings, part, tolerance)
        rotation.validate_rotation(part, variances, tolerance.rtol)
        matrix[:count, :count] = part
    return matrix


def _create_report(solution: _Solution, labels: HostArray) -> FitReport:
    names = format_names(list(labels[solution.is_at_bound]), max_count=len(labels))
    attempt = SolverAttempt(
        solver="l_bfgs_b",
        operand="covariance",
        outcome="converged",
        iteration_count=len(solution.history),
        pass_count=1,
        dtype="float64",
        kernels="portable",
        message=names and f"Heywood case: the uniqueness is at its lower bound for {names}.",
    )
    return FitReport(attempts=(attempt,))


def _create_model(
    statistics: SufficientStatistics,
    uniquenesses: HostArray,
    variances: HostArray,
    axes: HostArray,
    report: FitReport,
) -> Model:
    """Return the probabilistic PCA, in float64 if float32 cannot represent it."""
    backend, row_count = statistics.backend, statistics.weight_sum
    mean_high, mean_low = split_mean(statistics.mean_high, statistics.mean_low, statistics.bits)
    vectors = HostVectors(
        mean_high=mean_high,
        mean_low=mean_low,
        scale=statistics.column_norms * np.sqrt(uniquenesses / row_count),
        singular_values=np.sqrt(variances * (row_count - 1)),
        discarded_norm=np.sqrt([(len(uniquenesses) - len(axes)) * (row_count - 1)]),
    )
    model = Model.create(axes.copy(), vectors, weight_sum=row_count, floor=0.0, report=report)
    dtype = backend.accumulation_dtype if find_range_error(model, 32) else statistics.dtype
    if error := find_range_error(model, backend.get_bits(dtype)):
        raise error
    with backend.enforce_full_precision():
        return model.convert_arrays(backend, dtype)


class ChiSquareTest(NamedTuple):
    """The result of a test whose statistic has a χ² distribution under its null hypothesis.

    Attributes
    ----------
    statistic : float
        The test statistic.
    degrees_of_freedom : int
        Those of the χ² distribution.
    p_value : float
        The probability of a larger statistic under the null hypothesis.
    """

    statistic: float
    degrees_of_freedom: int
    p_value: float


def count_degrees_of_freedom(feature_count: int, factor_count: int) -> int:
    """Return by how many the entries of a covariance outnumber the model's free parameters."""
    return ((feature_count - factor_count) ** 2 - feature_count - factor_count) // 2


def is_singular(eigenvalues: HostArray) -> bool:
    return eigenvalues[-1] <= _MIN_RELATIVE_EIGENVALUE * eigenvalues[0]


def compute_test_inputs(
    eigenvalues: HostArray, eigenvectors: HostArray, objective: float
) -> dict[str, HostArray]:
    """Return the stored results for this correlation matrix; empty arrays if it is singular.

    "discrepancies" are −2/n times the log-likelihood ratios of the fit and of a model without
    factors. "kmo" is the measure of Kaiser and Rice 1974 for each feature, and then for all.
    """
    if is_singular(eigenvalues):
        return {"discrepancies": np.empty(0), "kmo": np.empty(0)}
    sums = []
    for power in 1, -1:  # the correlations, and the partial correlations
        matrix = (eigenvectors.T * eigenvalues**power) @ eigenvectors
        squares = matrix**2 / np.outer(matrix.diagonal(), matrix.diagonal())
        # For uncorrelated features, this term gives the limit of the measure, which is 1/2.
        np.fill_diagonal(squares, 1e-28)
        sums.append(np.append(squares.sum(axis=0), squares.sum()))
    discrepancies = np.array([objective - len(eigenvalues), 0]) - np.log(eigenvalues).sum()
    return {"discrepancies": discrepancies.clip(0), "kmo": sums[0] / sum(sums)}


def get_test_input(results: Mapping[str, HostArray], key: str) -> HostArray:
    if not len(results[key]):
        raise InvalidStateError(
            "The covariance is singular, so the tests and the Kaiser–Meyer–Olkin measure are "
            "undefined. Fit more rows than columns, and drop columns that others determine."
        )
    return results[key]


def compute_likelihood_ratio_test(
    discrepancy: float, row_count: float, feature_count: int, factor_count: int
) -> ChiSquareTest:
    """Use the correction of Bartlett 1950. With no factor, this is his test of sphericity."""
    from scipy.special import chdtrc

    if (degrees := count_degrees_of_freedom(feature_count, factor_count)) < 1:
        raise InvalidStateError(
            f"n_components={factor_count} leaves no degree of freedom for a test of "
            f"{feature_count} features. Fit fewer components or more features."
        )
    multiplier = row_count - 1 - (2 * feature_count + 5) / 6 - 2 * factor_count / 3
    statistic = float(max(multiplier, 0) * discrepancy)
    p_value = float(chdtrc(degrees, statistic))
    return ChiSquareTest(statistic=statistic, degrees_of_freedom=degrees, p_value=p_value)
