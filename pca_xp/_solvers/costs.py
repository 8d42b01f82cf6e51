"""Rough running times, in multiplications and additions of a large matrix product.

Only their ratios matter. They were fitted on a CPU; `benchmarks/planner.py` checks them.
"""

CALL = 4e5  # of one small operation, whatever its size


def eigh(size: int) -> float:
    return 9 * size**3 + 5000 * size**2 + 10 * CALL


def block_width(count: int, *, sparse: bool = False) -> int:
    """Columns in a Krylov block. Wider ones use BLAS better, but need more products in all."""
    if sparse:
        return 8 if count <= 96 else 16
    return 8 if count <= 8 else 16 if count <= 96 else 32


def product(entries: float, width: int) -> float:
    """Multiplying a block by a matrix, once."""
    return entries * (2 * width + 28)


def krylov_step(entries: float, size: int, width: int, basis: int) -> float:
    """One product with an operator of that many entries, and extending the basis."""
    return product(entries + 5 * size * basis, width) + 2 * eigh(width) + 40 * CALL


def krylov_check(basis: int) -> float:
    """Finding the Ritz pairs, and comparing their residuals with the promise."""
    return eigh(basis) + 40 * CALL


def krylov(entries: float, size: int, count: int, bits: int) -> float:
    """A whole iteration, for a spectrum that falls as real data's do."""
    width = block_width(count)
    steps = (4.5 if bits == 32 else 8) + 2 * count / width
    basis = int(steps * width)
    return steps * krylov_step(entries, size, width, basis // 2) + 5 * eigh(basis)


def top_eigh(size: int, count: int, bits: int) -> float:
    """The leading eigenpairs of a formed matrix, by the cheaper method."""
    return min(eigh(size), krylov(size**2, size, count, bits))
