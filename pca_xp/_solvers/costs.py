"""The estimated running times of the solvers, and the block sizes that follow from them.

They are in terms of a device's `CostModel`, and assume eigenvalues that fall like 1/i.
"""

import math
from typing import NamedTuple

from pca_xp._backends.arrays import DType, round_up
from pca_xp._backends.cost_model import CostModel
from pca_xp._backends.kernels import BlockKernels
from pca_xp._core.tolerance import Tolerance
from pca_xp._data.source import SourceTraits

MIN_OVERSAMPLING = 8  # the vectors of a subspace iteration beyond the requested ones
JACOBI_SECONDS_PER_CUBE = 2e-9  # of the SVD on the host
_OVERSAMPLING_FACTORS = 1.5, 2, 3, 5, 10
_SHIFTED_STEPS_PER_DIGIT = 2.5
_CALLS_PER_STEP = 40  # of a Lanczos step, and of its convergence check


class OperatorTraits(NamedTuple):
    """What the cost of a solver depends on. It is known before the operator exists."""

    cost_model: CostModel
    size: int
    batch_size: int
    bits: int  # of the vectors
    source: SourceTraits | None = None  # None for a formed matrix, like `kernels`
    kernels: BlockKernels | None = None

    @classmethod
    def for_formed_matrix(
        cls, kernels: BlockKernels, size: int, batch_size: int
    ) -> "OperatorTraits":
        bits = kernels.backend.get_bits(get_formed_dtype(kernels))
        return cls(kernels.backend.cost_model, size, batch_size, bits)

    @classmethod
    def for_data(cls, kernels: BlockKernels, size: int, traits: SourceTraits) -> "OperatorTraits":
        backend = kernels.backend
        bits = backend.get_bits(kernels.dtype)
        return cls(backend.cost_model, size, traits.batch_size, bits, traits, kernels)

    def estimate_product_seconds(self, vector_count: int) -> float:
        """Estimate one product of the operator with a block of vectors."""
        traits, kernels, model = self.source, self.kernels, self.cost_model
        if traits is None or kernels is None:
            return self.estimate_matmul_seconds(self.size, vector_count)
        if traits.requires_centering or kernels.requires_scaling:
            seconds = kernels.estimate_gram_product_seconds(traits.element_count, vector_count)
        else:
            seconds = 2 * model.estimate_product_seconds(
                traits.element_count, vector_count, self.bits
            )
        seconds += traits.read_seconds_per_element * traits.element_count
        return seconds + 8 * model.call_seconds

    def estimate_matmul_seconds(self, row_count: float, vector_count: int) -> float:
        """Estimate the product of a block of vectors with `row_count` vectors."""
        element_count = self.batch_size * row_count * self.size
        return self.cost_model.estimate_product_seconds(element_count, vector_count, self.bits)

    def estimate_eigh_seconds(self, size: int) -> float:
        return self.cost_model.estimate_eigh_seconds(size, self.bits, self.batch_size)


def get_formed_dtype(kernels: BlockKernels) -> DType:
    backend = kernels.backend
    if backend.cost_model.min_solver_bits == 64:
        return backend.accumulation_dtype
    return backend.linalg.get_product_dtype(kernels.dtype)


def select_lanczos_block_size(operator: OperatorTraits, component_count: int) -> int:
    """A larger block uses BLAS better, but needs more products with vectors in all."""
    if operator.source and operator.source.is_sparse:
        return 8 if component_count <= 96 else 16
    # A pass over the data is bound by memory, so further vectors cost little.
    max_count = 96 if operator.source is None else 36
    return 8 if component_count <= 8 else 16 if component_count <= max_count else 32


def estimate_lanczos_seconds(operator: OperatorTraits, count: int, bits: int) -> float:
    """Estimate a solve for `count` components, within the tolerance of `bits` bits."""
    block_size = select_lanczos_block_size(operator, count)
    step_count = (4.5 if bits == 32 else 8) + 2 * count / block_size
    basis_size = int(step_count * block_size)
    step_seconds = estimate_lanczos_step_seconds(operator, block_size, basis_size // 2)
    return step_count * step_seconds + 5 * operator.estimate_eigh_seconds(basis_size)


def estimate_lanczos_step_seconds(
    operator: OperatorTraits, block_size: int, basis_size: int
) -> float:
    model = operator.cost_model
    return (
        operator.estimate_product_seconds(block_size)
        + operator.estimate_matmul_seconds(5 * basis_size, block_size)
        + 2 * (operator.estimate_eigh_seconds(block_size) + model.read_seconds)
        + _CALLS_PER_STEP * model.call_seconds
    )


def estimate_lanczos_check_seconds(operator: OperatorTraits, basis_size: int) -> float:
    call_seconds = _CALLS_PER_STEP * operator.cost_model.call_seconds
    return operator.estimate_eigh_seconds(basis_size) + call_seconds


def count_shifted_steps(
    model: CostModel, shape: tuple[int, ...], bits: int, block_size: int, rtol: float
) -> int:
    """Return how many Lanczos steps cost as much as a direct solve; 0 if too few for `rtol`."""
    element_count, batch_size, rank = math.prod(shape), math.prod(shape[:-2]), min(shape[-2:])
    direct_seconds = model.estimate_product_seconds(element_count, rank, bits) / 2
    direct_seconds += model.estimate_eigh_seconds(rank, bits, batch_size)
    step_count = math.ceil(-_SHIFTED_STEPS_PER_DIGIT * math.log10(rtol))
    element_count += 3 * batch_size * step_count * block_size * shape[-1]  # of the basis
    step_seconds = 2 * model.estimate_product_seconds(element_count, block_size, bits)
    step_seconds += model.estimate_eigh_seconds(step_count * block_size // 2, 64)
    max_step_count = min(int(direct_seconds / step_seconds), rank // block_size - 2)
    return max_step_count if max_step_count >= step_count else 0


def select_subspace_block_size(
    operator: OperatorTraits, tolerance: Tolerance, count: int
) -> tuple[float, int]:
    """Return the estimated seconds and the size of the best block, for eigenvalues like 1/i."""
    sizes = {
        round_up(max(int(f * count), count + MIN_OVERSAMPLING), 16) for f in _OVERSAMPLING_FACTORS
    }
    candidates = []
    for block_size in (size for size in sizes if size < operator.size):
        degree = math.ceil(
            math.log(1 + 20 / tolerance.rtol) / math.acosh(2 * block_size / count - 1)
        )
        cycle_count = min(degree, 3) if operator.bits > tolerance.bits else (degree + 1) // 2
        degrees = [1.0, 1.0, *[degree / cycle_count] * cycle_count]
        candidates.append(
            (estimate_subspace_round_seconds(operator, block_size, degrees), block_size)
        )
    return min(candidates, default=(math.inf, operator.size))


def estimate_subspace_round_seconds(
    operator: OperatorTraits, block_size: int, degrees: list[int] | list[float]
) -> float:
    model = operator.cost_model
    product_seconds = operator.estimate_product_seconds(block_size) + 2 * model.call_seconds
    qr_seconds = 2 * _estimate_block_product_seconds(operator, block_size) + 6 * model.call_seconds
    qr_seconds += model.cholesky_seconds_per_row * block_size
    # A small factorization reaches about a tenth of the rate of a large product.
    qr_seconds += 20 * operator.batch_size * block_size**3 / model.flop_rates[64]
    filter_seconds = sum(degrees) * product_seconds + len(degrees) * qr_seconds
    ritz_seconds = 4 * _estimate_block_product_seconds(operator, block_size)
    ritz_seconds += model.estimate_eigh_seconds(block_size, 64, operator.batch_size)
    return filter_seconds + ritz_seconds + 50 * model.call_seconds + 2 * model.read_seconds


def _estimate_block_product_seconds(operator: OperatorTraits, block_size: int) -> float:
    return operator._replace(bits=64).estimate_matmul_seconds(block_size, block_size)
