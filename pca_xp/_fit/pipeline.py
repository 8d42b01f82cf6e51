"""The one fit path: source, plan, statistics, standardization, solve, refine, model."""

import math
import operator
import zlib
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from pca_xp._backends.arrays import split_range
from pca_xp._backends.kernels import get_kernel_failures
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import LIMITS
from pca_xp._core.errors import (
    InsufficientPrecisionError,
    NonFiniteError,
    RangeError,
    SolverError,
    TooFewRowsError,
)
from pca_xp._core.options import Options
from pca_xp._core.report import FitReport, SolverAttempt
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.centered import (
    CenteredMatrix,
    PassCounter,
    Standardization,
    compute_column_scales,
)
from pca_xp._data.dense import DenseSource
from pca_xp._data.factor import FactorSource
from pca_xp._data.first_pass import compute_statistics
from pca_xp._data.source import LocalSource, Source
from pca_xp._data.statistics import SufficientStatistics, convert_to_sample_count
from pca_xp._data.validation import validate_row_count
from pca_xp._fit.autodiff import attach_gradients
from pca_xp._fit.planner import Strategy, create_graded_plan, create_plan
from pca_xp._fit.postprocessing import build_model, compute_discarded_fraction
from pca_xp._model.model import Model, concatenate_batches
from pca_xp._model.ranges import find_magnitude_error
from pca_xp._solvers.graded import is_graded
from pca_xp._solvers.problem import Abort, EigenProblem
from pca_xp._solvers.refinement import solve_and_refine, solve_transposed

MAX_BATCH_SIZE = 8192  # the batched routines of cuSOLVER fail above about 32,000 matrices
_MAX_WORKSPACE_BYTES = 1_200_000_000


type _Data = Source | SufficientStatistics


def fit_source(source: Source, options: Options) -> Model:
    """Fit data that can be read again, within the backend's `enforce_full_precision`."""
    detached = source.detach_gradients()
    if len(source.known_shape) > 2:
        model = _fit_batches(detached, options)  # type: ignore[arg-type]
    else:
        model = _FitRun(detached, options).compute_model()
    if detached is not source and source.backend.requires_gradient(source.array):
        return attach_gradients(model, source, is_centered=options.center)  # type: ignore[arg-type]
    return model


def fit_statistics(statistics: SufficientStatistics, options: Options) -> Model:
    """Fit the statistics of a stream, whose rows are not retained."""
    validate_row_count(statistics.row_count, statistics.weight_sum)
    owner = get_backend(statistics.scatter_matrix)
    with statistics.backend.enforce_full_precision(), owner.enforce_full_precision():
        return _FitRun(statistics, options).compute_model()


class _FitRun:
    """The strategies that a fit has tried and has left, and the matrix that they may share."""

    def __init__(self, data: _Data, options: Options) -> None:
        self._data, self._options, self._plan = data, options, create_plan(data, options)
        self._attempts: list[SolverAttempt] = []
        self._first_relevant_attempt = 0
        self._matrix: CenteredMatrix | None = None
        self._passes = PassCounter()

    def compute_model(self) -> Model:
        """Try the first strategy of the plan, until one of them gives a model."""
        while True:
            self._passes.count = 0
            try:
                result = self._solve(self._plan[0])
            except InsufficientPrecisionError as error:
                result = Abort("insufficient_precision", str(error), remedy="float64_products")
            except SolverError as error:
                result = Abort("failed", str(error))
            except RangeError as error:
                result = self._convert_range_error(error)
            if not isinstance(result, Abort):
                return result
            self._attempts.append(self._describe_attempt(result.iteration_count, result))
            self.select_next_strategies(result)

    def select_next_strategies(self, abort: Abort) -> None:
        """Replace the plan after `abort`. Raises LinAlgError if no strategy is left."""
        data, failed, plan = self._data, self._plan[0], self._plan[1:]
        match abort.remedy:
            case "float64_result":
                self._options = self._options._replace(requires_float64_result=True)
                # Failures in float32 say nothing about float64, so every strategy is viable again.
                self._plan, self._matrix = create_plan(data, self._options), None
                self._first_relevant_attempt = len(self._attempts)
                return
            case "float64_products":
                plan = create_plan(data, self._options, requires_float64_products=True)
            case "graded_solver":
                plan, self._matrix = create_graded_plan(data, self._options, failed), None
        attempts = self._attempts[self._first_relevant_attempt :]
        self._plan = tuple(s for s in plan if _is_viable_fallback(s, attempts))
        if self._plan:
            if self._plan[0].matrix_key != failed.matrix_key:
                self._matrix = None  # releases a formed matrix before the next one is allocated
        elif self._matrix and (error := _find_norm_error(self._matrix.standardization)):
            self._plan = (failed,)
            self.select_next_strategies(self._convert_range_error(error))
        else:
            causes = "; ".join(f"{a.solver}: {a.message}" for a in self._attempts)
            raise np.linalg.LinAlgError(
                f"All solvers failed: {causes}. Decrease n_components or increase tol."
            )

    def _solve(self, strategy: Strategy) -> Model | Abort:
        data, options = self._data, self._options
        with (
            data.limit_blas_threads(strategy.partition)
            if strategy.partition and isinstance(data, Source)
            else nullcontext()
        ):
            matrix = self._matrix = self._matrix or _create_matrix(
                data, options, strategy, self._passes
            )
            problem = _create_problem(matrix, options, strategy)
            solve = solve_transposed if strategy.is_transposed else solve_and_refine
            result = solve(strategy.solver, matrix, strategy.operand, problem)
        if isinstance(result, Abort):
            return result
        is_float64_stream = matrix.source is None and problem.tolerance.bits == 64
        if not strategy.solver.resolves_each_column and is_graded(
            result,
            matrix.standardization,
            problem,
            is_iterative=strategy.solver.is_iterative,
            requires_relative_accuracy=options.requires_relative_accuracy or is_float64_stream,
        ):
            if create_graded_plan(data, options, strategy):
                message = "The columns differ too much in scale for its smallest components."
                return Abort(
                    "insufficient_precision",
                    message,
                    result.iteration_count,
                    remedy="graded_solver",
                )
            values, floor = result.eigenvalues, problem.tolerance.floor
            counts = np.count_nonzero(values > floor**2 * values[..., :1], axis=-1)
            result = result._replace(max_whitening_count=int(np.min(counts)))
        attempts = *self._attempts, self._describe_attempt(result.iteration_count)
        report = FitReport(attempts, get_kernel_failures(matrix.backend))
        return build_model(result, matrix, options, problem.tolerance, report)

    def _convert_range_error(self, error: RangeError) -> Abort:
        """Raise `error`, unless the fit can be repeated with a float64 result."""
        data = self._data
        if self._options.requires_float64_result or data.dtype == data.backend.accumulation_dtype:
            raise error
        message = "The result is outside the range of float32."
        return Abort("insufficient_precision", message, remedy="float64_result")

    def _describe_attempt(self, iteration_count: int, abort: Abort | None = None) -> SolverAttempt:
        strategy = self._plan[0]
        return SolverAttempt(
            solver=strategy.solver.name,
            operand=strategy.operand,
            outcome=abort.outcome if abort else "converged",
            iteration_count=iteration_count,
            pass_count=self._passes.count,
            dtype=f"float{strategy.kernels.backend.get_bits(strategy.kernels.dtype)}",
            kernels=strategy.kernels.name,
            message=abort.message if abort else "",
        )


def _find_norm_error(standardization: Standardization) -> RangeError | None:
    """Return the error if the size of the columns explains why the solvers have failed."""
    norms, bits = standardization.compute_unscaled_norms(), standardization.statistics.bits
    smallest, lower_limit = norms.min(where=norms > 0, initial=1.0), LIMITS[bits].min_divisor
    return find_magnitude_error(
        bits, largest=norms.max(), smallest=smallest, lower_limit=lower_limit
    )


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
        is_per_column = options.standardize or strategy.solver.resolves_each_column
        statistics = compute_statistics(
            data, kernels, with_scatter=with_scatter, is_per_column=is_per_column
        )
        passes.count += statistics.pass_count
        validate_row_count(statistics.row_count, statistics.weight_sum)
    if options.requires_float64_result:
        statistics = replace(statistics, bits=64)
    scales = (
        compute_column_scales(statistics, center=options.center) if options.standardize else None
    )
    standardization = Standardization(statistics, center=options.center, column_scales=scales)
    return CenteredMatrix(source, standardization, kernels, strategy.is_transposed, passes=passes)


def _create_problem(matrix: CenteredMatrix, options: Options, strategy: Strategy) -> EigenProblem:
    statistics, n_components = matrix.standardization.statistics, options.n_components
    row_count, feature_count = statistics.row_count, statistics.mean_high.shape[-1]
    count = n_components if isinstance(n_components, int) else min(row_count, feature_count)
    if count > row_count:
        raise TooFewRowsError(
            f"n_components={count} exceeds n_samples={row_count}. "
            f"Pass n_components <= {row_count}, or None."
        )
    if n_components == "mle" and statistics.weight_sum < feature_count:
        raise TooFewRowsError(
            f"n_components='mle' requires at least as many rows as columns, but X has "
            f"{convert_to_sample_count(statistics.weight_sum)} and {feature_count}. Pass an "
            "integer or a variance ratio."
        )
    max_discarded = None
    if isinstance(n_components, float):
        fraction = compute_discarded_fraction(n_components, statistics.bits)
        max_discarded = fraction * float(matrix.standardization.trace)
    if max_discarded == 0:  # one component explains all the variance of constant data
        count, max_discarded = 1, None
    tolerance = get_tolerance(statistics.bits, has_only_scatter=matrix.source is None)
    seed = _derive_seed(options.seed, statistics) if strategy.solver.is_iterative else options.seed
    return EigenProblem(
        tolerance=tolerance,
        component_count=count,
        max_discarded_sum_of_squares=max_discarded,
        tol=options.tol,
        seed=seed,
        budget_seconds=strategy.budget_seconds,
    )


def _derive_seed(seed: int, statistics: SufficientStatistics) -> int:
    """Mix in the data, so that no matrix can be orthogonal to a fixed start block."""
    # Only three digits count, so that rounding error or a finite difference keeps the seed.
    squares, mean = (
        float(v.flat[v.size // 2]) for v in (statistics.sums_of_squares, statistics.mean_high)
    )
    ratios = squares / (float(statistics.sums_of_squares.max()) or 1), mean * mean / (squares or 1)
    return seed ^ zlib.crc32(" ".join(f"{ratio:.2e}" for ratio in ratios).encode())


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


def _fit_batches(source: DenseSource, options: Options) -> Model:
    """Fit each matrix of an array of shape (..., n, d), a few blocks of matrices at a time."""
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
        # The rows of weight zero have been replaced already.
        return LocalSource.attach_weights(
            part, backend.xp.reshape(weights, (-1, row_count))[indices, ...]
        )

    try:
        models = backend.executor.reduce_blocks(
            lambda indices: [_FitRun(select_part(indices), options).compute_model()],
            split_range(batch_size, min(max(part_size, 1), MAX_BATCH_SIZE)),
            operator.iadd,
        )
    except NonFiniteError:
        source.validate_finite()  # a part knows only its own indices
        raise
    if len({part.dtype for part in models}) > 1:  # the result of some matrices requires float64
        return _fit_batches(source, options._replace(requires_float64_result=True))
    return concatenate_batches(models, tuple(batch_shape))
