"""The order in which solvers are tried, each with its operand, kernels and budget."""

import functools
import math
from typing import NamedTuple

from pca_xp._backends.base import Backend
from pca_xp._backends.cost_model import CostModel
from pca_xp._backends.kernels import BlockKernels, get_fast_kernels, get_portable_kernels
from pca_xp._backends.registry import get_backend
from pca_xp._core.options import AUTOMATIC_SOLVERS, Options, validate_parameters
from pca_xp._core.report import Operand
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.source import BY_ROWS, Partition, Source, SourceTraits
from pca_xp._data.statistics import SufficientStatistics
from pca_xp._data.validation import can_allocate, validate_memory
from pca_xp._solvers import GRADED_SOLVER, SOLVER_NAMES, SOLVERS, get_solver
from pca_xp._solvers.costs import OperatorTraits
from pca_xp._solvers.problem import EigenProblem, Solver

_MIN_REQUESTED_BUDGET_SECONDS = 0.1  # for an iteration that `svd_solver` names
# A variance ratio may require many components. An iteration that finds this out may cost this
# fraction of the direct solver.
_RATIO_BUDGET_FRACTION = 0.12
# Forecasts for slow spectra are pessimistic, and aborting discards the work done so far.
_DATA_BUDGET_FACTOR = 1.4
_MAX_UNCOUNTED_FEATURES = 4096  # up to here, one pass without a row count is faster than two
_MAX_OPTIONAL_SECONDS = 2.0  # of a graded solve that whitening does not require
_MAX_ARPACK_DIRECT_SECONDS = 0.25
# Sparse data have few components above their noise, and fewer once their columns are standardized.
# An iteration then takes this many times as many steps as on a decaying spectrum, by `standardize`.
_SPARSE_STEP_FACTORS = {False: 2.0, True: 5.0}
_SHUFFLED_PASS_COUNT = 30  # what the passes by columns over lazy data cost, in ordinary passes


create_options = functools.partial(validate_parameters, solver_names=SOLVER_NAMES)


class Strategy(NamedTuple):
    solver: Solver
    operand: Operand
    kernels: BlockKernels
    is_transposed: bool
    partition: Partition | None  # of the dominant pass; None if there is only one block
    operand_seconds: float  # of the passes before and after the solve
    solve_seconds: float
    byte_count: float
    eigh_size: int
    budget_seconds: float = math.inf

    @property
    def seconds(self) -> float:
        return self.operand_seconds + self.solve_seconds

    @property
    def matrix_key(self) -> tuple[object, ...]:
        """Strategies with equal keys can share their statistics and their formed matrix."""
        return self.operand, self.kernels, self.is_transposed


type Plan = tuple[Strategy, ...]


class _Request(NamedTuple):
    """Everything that a plan depends on."""

    backend: Backend
    cost_model: CostModel
    fast_kernels: tuple[BlockKernels, ...]
    traits: SourceTraits
    options: Options  # without the seed
    requires_float64_products: bool
    is_stream: bool
    rounds_float32: bool  # whether the library is set to round the operands of float32 products


def create_plan(
    data: Source | SufficientStatistics,
    options: Options,
    *,
    requires_float64_products: bool = False,
) -> Plan:
    """Return the strategies to try in order. Raises MemoryError if the first one cannot fit."""
    return _rank_strategies(_create_request(data, options, requires_float64_products))  # type: ignore[arg-type]


def create_graded_plan(
    data: Source | SufficientStatistics, options: Options, previous: Strategy
) -> Plan:
    """Return the strategy for graded columns, unless it is too large, or slow and not required."""
    request = _create_request(data, options, requires_float64_products=True)
    traits = request.traits
    # A float64 Gram matrix resolves each column to the floor of float32, but not to its own.
    is_precise = traits.bits == 32 and request.backend.supports_float64
    is_formed = is_precise and traits.row_count >= traits.feature_count
    if isinstance(data, SufficientStatistics):
        is_formed = not data.has_small_components
    strategy = _create_strategy(request, GRADED_SOLVER, "covariance" if is_formed else "data")
    is_fast = strategy.seconds < _MAX_OPTIONAL_SECONDS + 10 * min(previous.seconds, 1e6)
    is_worthwhile = is_fast or options.requires_relative_accuracy
    return (strategy,) if is_worthwhile and _is_feasible(request, strategy) else ()


def _create_request(
    data: Source | SufficientStatistics, options: Options, requires_float64_products: bool
) -> _Request:
    backend, is_stream = data.backend, isinstance(data, SufficientStatistics)
    if isinstance(data, SufficientStatistics):
        validate_stream_options(options)
        backend = get_backend(data.scatter_matrix)
        traits = _create_tall_traits(data.feature_count, data.bits)
    elif (
        math.isnan(data.known_shape[-2])
        and data.known_shape[-1] <= _MAX_UNCOUNTED_FEATURES
        and options.svd_solver in ("auto", "covariance_eigh")
    ):
        traits = _create_tall_traits(data.known_shape[-1], backend.get_bits(data.dtype))
    else:
        traits = data.traits
    if options.requires_float64_result:
        traits = traits._replace(bits=64)
    return _Request(
        backend=backend,
        cost_model=backend.cost_model,
        fast_kernels=get_fast_kernels(backend),
        traits=traits,
        options=options._replace(seed=0) if options.seed else options,
        requires_float64_products=requires_float64_products or is_stream,
        is_stream=is_stream,
        rounds_float32=traits.bits == 32
        and backend.linalg.get_product_dtype(backend.float32) != backend.float32,
    )


def _is_feasible(request: _Request, strategy: Strategy) -> bool:
    is_within_limit = strategy.eigh_size <= request.cost_model.max_eigh_size
    return is_within_limit and can_allocate(request.backend, strategy.byte_count)


def validate_stream_options(options: Options) -> None:
    if options.batched:
        raise ValueError("A stream is one PCA, so batched=True cannot apply. Use fit for batches.")
    if options.missing == "impute" or options.n_components == "parallel":
        name = "missing" if options.missing == "impute" else "n_components"
        raise ValueError(
            f"{name}={getattr(options, name)!r} reads the rows repeatedly, but a stream keeps "
            "only their covariance. Pass all rows to fit."
        )
    is_named = options.svd_solver not in AUTOMATIC_SOLVERS
    if is_named and "covariance" not in get_solver(options.svd_solver).operands:
        raise ValueError(
            f"svd_solver={options.svd_solver!r} requires the data, but a stream keeps only their "
            "covariance. Use svd_solver='auto'."
        )


def select_gram_kernels(
    candidates: list[BlockKernels], length: int, size: int, component_count: int
) -> BlockKernels:
    """Return the fastest of `candidates` that resolves `component_count` eigenvalues like 1/i."""
    accurate = _filter_accurate(candidates, component_count, is_formed=True)
    return min(accurate, key=lambda kernels: kernels.estimate_gram_seconds(length, size, 1))


def _create_tall_traits(feature_count: int, bits: int) -> SourceTraits:
    """Describe data that are read once, and whose row count does not affect the plan."""
    row_count = 1000 * feature_count
    element_count = row_count * feature_count
    return SourceTraits(
        row_count=row_count,
        feature_count=feature_count,
        bits=bits,
        element_count=element_count,
        prefers_transposed=False,
        is_lazy=True,
    )


@functools.lru_cache(maxsize=256)  # so that a small fit has a constant plan
def _rank_strategies(request: _Request) -> Plan:
    traits, backend = request.traits, request.backend
    request.options.validate_feature_count(traits.feature_count)
    smaller_operand: Operand = "covariance" if traits.row_count >= traits.feature_count else "gram"
    candidates = [
        _create_strategy(request, solver, operand)
        for solver in SOLVERS
        for operand in solver.operands
        if operand == smaller_operand or (operand == "data" and not request.is_stream)
    ]
    direct = sorted((s for s in candidates if not s.solver.is_iterative), key=lambda s: s.seconds)
    feasible = [s for s in direct if _is_feasible(request, s)]
    direct_seconds = feasible[0].seconds if feasible else math.inf
    iterative = [
        s._replace(budget_seconds=_compute_budget(request, s, candidates, direct[0]))
        for s in candidates
        if s.solver.is_iterative
    ]
    is_ratio = isinstance(request.options.n_components, float)

    def compute_rank(strategy: Strategy) -> float:
        factor = 1 / _RATIO_BUDGET_FRACTION if is_ratio else 1
        if strategy.operand == "data":
            return factor * strategy.seconds
        return strategy.operand_seconds + factor * strategy.solve_seconds

    max_data_count = min(traits.row_count, traits.feature_count) / 4
    plan = [
        s
        for s in sorted(iterative, key=compute_rank)
        if compute_rank(s) < direct_seconds and _is_feasible(request, s)
        if s.operand != "data" or _create_problem(request).initial_component_count < max_data_count
    ]
    plan += feasible
    first = plan[0] if plan else direct[0]
    if request.options.svd_solver == "arpack" and direct_seconds < _MAX_ARPACK_DIRECT_SECONDS:
        first = feasible[0]  # ARPACK's vectors are accurate to rounding, beyond the guarantee
    elif request.options.svd_solver not in AUTOMATIC_SOLVERS:
        first = _create_requested_strategy(request, iterative, direct[0])
        plan = [s for s in plan if s.operand != "data" or not s.solver.is_iterative]
    subject = (
        f"Solving {traits.row_count:,} × {traits.feature_count:,} data with {first.solver.name!r}"
    )
    remedy = "Decrease n_components" + (
        "." if request.options.svd_solver == "auto" else ", or use 'auto'."
    )
    validate_memory(backend, first.byte_count, subject, remedy)
    if not _is_feasible(request, first):
        raise MemoryError(
            f"{subject} needs a workspace beyond the 32-bit index of the library, which limits "
            f"eigh to a size of {request.cost_model.max_eigh_size:,}. {remedy}"
        )
    return first, *(s for s in plan if (s.solver, s.operand) != (first.solver, first.operand))


def _create_requested_strategy(
    request: _Request, iterative: list[Strategy], direct: Strategy
) -> Strategy:
    solver = get_solver(request.options.svd_solver)
    if not solver.is_iterative:
        operand = direct.operand if direct.operand in solver.operands else solver.operands[0]
        return _create_strategy(request, solver, operand)
    strategy = min(
        (s for s in iterative if s.solver is solver),
        key=lambda s: (not _is_feasible(request, s), s.seconds),
        default=_create_strategy(request, solver, solver.operands[0])._replace(budget_seconds=0),
    )
    budget_seconds = max(strategy.budget_seconds, direct.seconds, _MIN_REQUESTED_BUDGET_SECONDS)
    return strategy._replace(budget_seconds=budget_seconds)


def _compute_budget(
    request: _Request, strategy: Strategy, candidates: list[Strategy], direct: Strategy
) -> float:
    """Return the estimated time after which an iteration falls back to the `direct` solver."""
    traits, is_ratio = request.traits, isinstance(request.options.n_components, float)
    if not _is_feasible(request, direct):
        return math.inf
    if strategy.operand != "data":
        return direct.solve_seconds * (_RATIO_BUDGET_FRACTION if is_ratio else 1)
    # A spectrum that slows the iteration on the data slows that on the formed matrix as much.
    formed_size = traits.batch_size * min(traits.row_count, traits.feature_count) ** 2
    saving = max(1 - formed_size / (2 * max(traits.element_count, 1)), 1e-9)
    if is_ratio:
        return direct.seconds * (_RATIO_BUDGET_FRACTION if saving > 0.5 else 1)
    formed_seconds = min(s.seconds for s in candidates if s.operand != "data")
    return _DATA_BUDGET_FACTOR * min(formed_seconds / saving, direct.seconds)


def _create_problem(request: _Request) -> EigenProblem:
    traits, n_components = request.traits, request.options.n_components
    count = max(min(traits.row_count, traits.feature_count), 1)
    count = min(count, n_components) if isinstance(n_components, int) else count
    max_discarded = 1.0 if isinstance(n_components, float) else None
    return EigenProblem(
        tolerance=get_tolerance(traits.bits),
        component_count=count,
        max_discarded_sum_of_squares=max_discarded,
    )


def _create_strategy(request: _Request, solver: Solver, operand: Operand) -> Strategy:
    traits, model, problem = request.traits, request.cost_model, _create_problem(request)
    is_transposed = operand == "gram"
    if operand == "data" and not solver.resolves_each_column:
        is_wide = traits.row_count < traits.feature_count
        is_transposed = traits.prefers_transposed if solver.is_iterative else is_wide
    length, size = max(traits.row_count, 1), traits.feature_count
    if is_transposed:
        length, size = size, length
    kernels = _select_kernels(request, solver, operand, length, size)
    bits, count = request.backend.get_bits(kernels.dtype), problem.initial_component_count

    pass_seconds = traits.read_seconds_per_element * traits.element_count
    is_shuffled = operand == "gram" and not traits.prefers_transposed
    seconds = pass_seconds * (_SHUFFLED_PASS_COUNT if is_shuffled else 1)
    if operand != "covariance":  # the statistics take a pass of their own
        seconds += 0.7 * kernels.estimate_product_seconds(traits.element_count, 0)
    if is_transposed:
        seconds += kernels.estimate_product_seconds(traits.element_count, count)
    partition = Partition.for_gram_matrix(size, length, by_columns=is_transposed)
    if operand == "data":
        operator = OperatorTraits.for_data(kernels, size, traits)
        partition = BY_ROWS if solver.is_iterative else partition
    else:
        operator = OperatorTraits.for_formed_matrix(kernels, size, traits.batch_size)
        sparse_flop_count = math.inf if is_transposed else traits.sparse_gram_flop_count
        dense_seconds = kernels.estimate_gram_seconds(length, size, traits.batch_size)
        seconds += min(dense_seconds, sparse_flop_count / model.flop_rates[bits])
    resources = solver.estimate_resources(operator, problem)
    element_count = resources.element_count + 2 * count * traits.feature_count
    element_count += 0 if operand == "data" else size**2
    byte_count = element_count * operator.bits / 8
    byte_count += model.batched_eigh_workspace_bytes if traits.batch_size > 1 else 0
    factor = 1.0
    if traits.is_sparse and solver.is_iterative:
        factor = _SPARSE_STEP_FACTORS[request.options.standardize]
    elif not request.options.center:  # such a dense matrix typically holds weights, not samples
        factor = solver.slow_decay_factor
    return Strategy(
        solver=solver,
        operand=operand,
        kernels=kernels,
        is_transposed=is_transposed,
        partition=None if traits.is_small else partition,
        operand_seconds=seconds,
        solve_seconds=resources.seconds * factor,
        byte_count=traits.batch_size * byte_count,
        eigh_size=resources.eigh_size,
    )


def _select_kernels(
    request: _Request, solver: Solver, operand: Operand, length: int, size: int
) -> BlockKernels:
    backend, traits, problem = request.backend, request.traits, _create_problem(request)
    float64_kernels = get_portable_kernels(backend, backend.accumulation_dtype)
    if traits.bits == 64 or request.requires_float64_products:
        return float64_kernels
    portable = (
        float64_kernels
        if request.rounds_float32
        else get_portable_kernels(backend, backend.float32)
    )
    if operand == "data" and not solver.is_iterative:
        return portable  # such a solver forms no Gram product
    # The smallest singular values of a nearly square matrix are always tiny.
    is_ill_conditioned = request.options.n_components in (None, "mle") and length < 3 * size
    is_small = traits.is_small and request.options.svd_solver == "auto"
    if is_ill_conditioned or (operand == "covariance" and (is_small or traits.is_lazy)):
        return float64_kernels
    if not traits.is_plain or traits.batch_size > 1 or not request.fast_kernels:
        return portable
    candidates = [portable, float64_kernels, *request.fast_kernels]
    if operand != "data":
        count = problem.component_count // (
            2 if isinstance(request.options.n_components, float) else 1
        )
        return select_gram_kernels(candidates, length, size, max(count, 1))
    if request.rounds_float32 and not solver.has_float64_vectors:
        return float64_kernels
    count = problem.initial_component_count
    return min(
        _filter_accurate(candidates, count, is_formed=False),
        key=lambda kernels: kernels.estimate_gram_product_seconds(traits.element_count, 2 * count),
    )


def _filter_accurate(
    candidates: list[BlockKernels], component_count: int, *, is_formed: bool
) -> list[BlockKernels]:
    tolerance = get_tolerance(32).compute_eigenvalue_tolerance(1 / component_count, 1.0)
    return [
        kernels
        for kernels in candidates
        if kernels.get_error_bound(is_formed=is_formed).per_eigenvalue <= tolerance
    ]
