"""The one fit path: source, plan, statistics, standardization, solve, refine, model."""

import math
import operator
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from pca_xp._backends.fast_kernels import get_kernel_failures
from pca_xp._backends.registry import get_backend
from pca_xp._core.errors import (
    InsufficientPrecisionError,
    NonFiniteError,
    RangeError,
    SolverError,
    TooFewRowsError,
)
from pca_xp._core.options import Options
from pca_xp._core.report import FitReport, SolverAttempt
from pca_xp._core.slicing import split_range
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.centered import CenteredMatrix, PassCounter
from pca_xp._data.dense import DenseSource
from pca_xp._data.factor import FactorSource
from pca_xp._data.first_pass import compute_statistics
from pca_xp._data.source import Source
from pca_xp._data.standardization import Standardization, compute_column_scales
from pca_xp._data.statistics import SufficientStatistics
from pca_xp._data.validation import validate_row_count
from pca_xp._fit.autodiff import attach_gradients
from pca_xp._fit.component_count import compute_discarded_fraction
from pca_xp._fit.planner import Strategy, create_graded_strategy, create_plan
from pca_xp._fit.postprocessing import build_model
from pca_xp._model.model import Model, concatenate_batches
from pca_xp._model.ranges import MAX_MAGNITUDES, MIN_DIVISORS, create_range_error
from pca_xp._solvers import GRADED_SOLVER
from pca_xp._solvers.graded import is_graded
from pca_xp._solvers.problem import Abort, EigenProblem, EigenResult
from pca_xp._solvers.refinement import solve_and_refine, solve_transposed

MAX_BATCH_SIZE = 8192  # the batched routines of cuSOLVER fail above about 32,000 matrices
_MAX_WORKSPACE_BYTES = 1_200_000_000


type _Data = Source | SufficientStatistics


def fit_source(source: Source, options: Options) -> Model:
    """Fit data that can be read again, within the backend's `enforce_full_precision`."""
    detached = source.detach_gradients()
    model = _fit_within_range(detached, options)
    if isinstance(source, DenseSource) and source.backend.requires_gradient(source.array):
        return attach_gradients(model, source, is_centered=options.center)
    return model


def fit_statistics(statistics: SufficientStatistics, options: Options) -> Model:
    """Fit the statistics of a stream, whose rows are not retained."""
    validate_row_count(statistics.row_count, statistics.weight_sum)
    owner = get_backend(statistics.scatter_matrix)
    with statistics.backend.enforce_full_precision(), owner.enforce_full_precision():
        return _fit_within_range(statistics, options)


def _fit_within_range(data: _Data, options: Options) -> Model:
    """Repeat the fit in float64 if float32 cannot represent its result."""
    try:
        if isinstance(data, DenseSource) and len(data.shape) > 2:
            return fit_batches(data, lambda part: _run_pipeline(part, options))
        return _run_pipeline(data, options)
    except RangeError:
        if options.requires_float64 or data.dtype == data.backend.accumulation_dtype:
            raise
    return _fit_within_range(data, options._replace(requires_float64=True))


def _run_pipeline(data: _Data, options: Options) -> Model:
    """Try the strategies of the plan in order, until one of them converges."""
    plan, attempts = list(create_plan(data, options)), []
    matrix, matrix_key, passes = None, None, PassCounter()
    while plan:
        strategy, first_pass = plan.pop(0), passes.count
        try:
            with _limit_blas_threads(data, strategy):
                if matrix is None or matrix_key != strategy.matrix_key:
                    matrix = None  # releases a formed matrix before the next one is allocated
                    matrix = _create_matrix(data, options, strategy, passes)
                    matrix_key = strategy.matrix_key
                problem = _create_problem(matrix, options, strategy)
                solve = solve_transposed if strategy.is_transposed else solve_and_refine
                result = solve(strategy.solver, matrix, strategy.operand, problem)
        except InsufficientPrecisionError as error:
            result = Abort("insufficient_precision", str(error))
        except SolverError as error:
            result = Abort("failed", str(error))
        graded = None
        if isinstance(result, EigenResult) and strategy.solver is not GRADED_SOLVER:
            assert matrix is not None
            result, graded = _check_grading(result, matrix, problem, data, options, strategy)
        attempts.append(_describe_attempt(strategy, result, passes.count - first_pass))
        if isinstance(result, EigenResult):
            assert matrix is not None
            report = FitReport(tuple(attempts), get_kernel_failures(matrix.backend))
            return build_model(result, matrix, options, problem.tolerance, report)
        if graded:
            plan, matrix = [graded], None
        elif result.outcome == "insufficient_precision":
            plan = list(create_plan(data, options, requires_float64=True))
        plan = [strategy for strategy in plan if _is_viable_fallback(strategy, attempts)]
    if matrix is not None:
        _validate_norms(matrix.standardization)
    causes = "; ".join(f"{attempt.solver}: {attempt.message}" for attempt in attempts)
    raise np.linalg.LinAlgError(
        f"All solvers failed: {causes}. Decrease n_components or increase tol."
    )


def _validate_norms(standardization: Standardization) -> None:
    """Raise RangeError if the size of the columns explains why the solvers have failed."""
    norms, bits = standardization.compute_unscaled_norms(), standardization.statistics.bits
    for norm in norms.max(), norms.min(where=norms > 0, initial=1.0):
        if not MIN_DIVISORS[bits] < norm < MAX_MAGNITUDES[bits]:
            raise create_range_error(norm, bits)


def _check_grading(
    result: EigenResult,
    matrix: CenteredMatrix,
    problem: EigenProblem,
    data: _Data,
    options: Options,
    strategy: Strategy,
) -> tuple[EigenResult | Abort, Strategy | None]:
    """Discard `result` for the graded solver if the scales of the columns hide a component."""
    requires_relative_accuracy = options.requires_relative_accuracy or (
        matrix.source is None and problem.tolerance.bits == 64
    )
    is_iterative, standardization = strategy.solver.is_iterative, matrix.standardization
    if not is_graded(
        result,
        standardization,
        problem,
        is_iterative=is_iterative,
        requires_relative_accuracy=requires_relative_accuracy,
    ):
        return result, None
    if graded := create_graded_strategy(data, options, strategy):
        message = "The columns differ too much in scale for its smallest components."
        return Abort("insufficient_precision", message, result.iteration_count), graded
    is_above_floor = result.eigenvalues > problem.tolerance.floor**2 * result.eigenvalues[..., :1]
    return result._replace(max_whitening_count=int(is_above_floor.sum(axis=-1).min())), None


def _create_matrix(
    data: _Data, options: Options, strategy: Strategy, passes: PassCounter
) -> CenteredMatrix:
    """Compute the statistics, unless they are given, and standardize."""
    kernels, with_scatter = strategy.kernels, strategy.operand == "covariance"
    source: Source | None
    if isinstance(data, SufficientStatistics):
        statistics = data
        source = FactorSource(data, center=options.center) if data.has_small_components else None
    else:
        source = data
        is_per_column = options.standardize or strategy.solver is GRADED_SOLVER
        statistics = compute_statistics(
            data, kernels, with_scatter=with_scatter, is_per_column=is_per_column
        )
        passes.count += statistics.pass_count
        validate_row_count(statistics.row_count, statistics.weight_sum)
    if options.requires_float64:
        statistics = replace(statistics, bits=64)
    scales = (
        compute_column_scales(statistics, center=options.center) if options.standardize else None
    )
    standardization = Standardization(statistics, center=options.center, column_scales=scales)
    return CenteredMatrix(source, standardization, kernels, strategy.is_transposed, (), passes)


def _create_problem(matrix: CenteredMatrix, options: Options, strategy: Strategy) -> EigenProblem:
    statistics, n_components = matrix.standardization.statistics, options.n_components
    count = options.get_max_component_count(statistics.row_count, statistics.feature_count)
    if n_components == "mle" and statistics.weight_sum < statistics.feature_count:
        raise TooFewRowsError(
            f"n_components='mle' requires at least as many rows as columns, but X has "
            f"{statistics.sample_count} and {statistics.feature_count}. Pass an integer or a "
            "variance ratio."
        )
    max_discarded = None
    if isinstance(n_components, float):
        fraction = compute_discarded_fraction(n_components, statistics.bits)
        max_discarded = fraction * float(matrix.standardization.trace)
    if max_discarded == 0:  # one component explains all the variance of constant data
        count, max_discarded = 1, None
    tolerance = get_tolerance(statistics.bits, has_only_scatter=matrix.source is None)
    seed = _derive_seed(options.seed, statistics) if strategy.solver.is_iterative else options.seed
    return EigenProblem(tolerance, count, max_discarded, options.tol, seed, strategy.budget_seconds)


def _derive_seed(seed: int, statistics: SufficientStatistics) -> int:
    """Mix in the data, so that no matrix can be orthogonal to a fixed start block."""
    # Coarse values of one column, which rounding error or a finite difference rarely changes.
    squares, mean = (
        float(v.flat[v.size // 2]) for v in (statistics.sums_of_squares, statistics.mean_high)
    )
    ratios = squares / (float(statistics.sums_of_squares.max()) or 1), mean * mean / (squares or 1)
    return seed ^ zlib.crc32(" ".join(f"{ratio:.2e}" for ratio in ratios).encode())


def _limit_blas_threads(data: _Data, strategy: Strategy) -> AbstractContextManager[object]:
    if isinstance(data, SufficientStatistics) or strategy.partition is None:
        return nullcontext()
    return data.limit_blas_threads(strategy.partition)


def _describe_attempt(
    strategy: Strategy, result: EigenResult | Abort, pass_count: int
) -> SolverAttempt:
    kernels = strategy.kernels
    outcome, message = result[:2] if isinstance(result, Abort) else ("converged", "")
    dtype = f"float{kernels.backend.get_bits(kernels.dtype)}"
    return SolverAttempt(
        *(strategy.solver.name, strategy.operand, outcome, result.iteration_count),
        *(pass_count, dtype, kernels.name, message),
    )


def _is_viable_fallback(strategy: Strategy, attempts: list[SolverAttempt]) -> bool:
    """Return False for a solver that has failed, and for an iteration that would be too slow."""
    for attempt in attempts:
        is_same = (attempt.solver, attempt.operand) == (strategy.solver.name, strategy.operand)
        if is_same and attempt.outcome != "insufficient_precision":
            return False
        # A spectrum that slows one iteration slows all, unless their products are cheaper.
        is_cheaper = attempt.operand == "data" != strategy.operand
        if attempt.outcome == "budget_exceeded" and strategy.solver.is_iterative and not is_cheaper:
            return False
    return True


def fit_batches(source: DenseSource, fit_part: Callable[[DenseSource], Model]) -> Model:
    backend = source.backend
    *batch_shape, row_count, feature_count = source.shape
    batch_size = math.prod(batch_shape)
    if not batch_size:
        raise ValueError(
            f"X has the shape {source.shape}, an empty batch. Pass at least one matrix."
        )
    matrices = backend.xp.reshape(source.array, (batch_size, row_count, feature_count))
    model = backend.cost_model
    part_size = min(
        model.block_bytes // max(2 * row_count * feature_count, 1),
        _MAX_WORKSPACE_BYTES // max(model.batched_eigh_workspace_bytes, 1),
    )
    weights = source.weights
    validate_row_count(source.positive_weight_row_count, source.weight_sum)

    def select_part(indices: slice) -> DenseSource:
        part = source.replace_array(matrices[indices, ...])
        if weights is None or weights.ndim == 1:
            return part
        return part.attach_weights(backend.xp.reshape(weights, (-1, row_count))[indices, ...])

    try:
        models = backend.reduce_blocks(
            lambda indices: [fit_part(select_part(indices))],
            split_range(batch_size, min(max(part_size, 1), MAX_BATCH_SIZE)),
            operator.iadd,
        )
    except NonFiniteError:
        source.validate_finite()  # a part knows only its own indices
        raise
    return concatenate_batches(models, tuple(batch_shape))
