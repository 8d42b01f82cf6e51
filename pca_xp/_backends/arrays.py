"""The array types, index ranges, and the one definition of centering, scaling and weighting."""

from typing import Any, NamedTuple, Protocol

type Array = Any
type DType = Any

_LOW_BITS_MASK = 2047  # without these 11 bits, a 64-bit integer is exact in float64


class ElementwiseOps(Protocol):
    """The operations that `preprocess` uses. Every backend provides them."""

    def cast(self, x: Array, dtype: DType) -> Array: ...
    def subtract(self, x: Array, mean: Array) -> Array: ...
    def describe_dtype(self, dtype: DType) -> tuple[str, int]: ...


class Block(NamedTuple):
    """A block of raw data, and its position in the whole matrix."""

    values: Array
    sqrt_weights: Array | None = None  # shape (rows, 1)
    row_offset: int = 0
    columns: slice | None = None  # None for all columns


class Preprocessing(NamedTuple):
    """`(x − mean_high − mean_low) / scale`, in the dtype of `mean_high`. Each term is a row."""

    mean_high: Array
    mean_low: Array | None = None
    scale: Array | None = None
    # False where integers near the mean are known to be exact in the dtype of `mean_high`.
    requires_integer_split: bool = True
    # ‖mean‖ over the largest column deviation: the precision lost by centering after a product.
    mean_to_deviation_ratio: float = 0.0

    @property
    def rows(self) -> tuple[Array, Array | None, Array | None]:
        return self.mean_high, self.mean_low, self.scale

    def select_columns(self, columns: slice | None) -> "Preprocessing":
        if columns is None or columns.stop - columns.start == self.mean_high.shape[-1]:
            return self
        high, low, scale = (None if row is None else row[..., columns] for row in self.rows)
        return self._replace(mean_high=high, mean_low=low, scale=scale)


class AffineTransform(NamedTuple):
    """`(x − mean) / scale @ matrix @ second_factor + bias`, in the dtype of `matrix`."""

    mean: Array | None  # None where the mean is small enough to be part of `bias`
    matrix: Array
    second_factor: Array | None  # of a low-rank map with many outputs
    bias: Array
    scale: Array | None = None  # present only where its reciprocal would overflow `matrix`

    @property
    def output_size(self) -> int:
        return self.bias.shape[-1]


def preprocess(ops: ElementwiseOps, block: Block, preprocessing: Preprocessing) -> Array:
    """Return the centered, scaled and weighted block as a new array.

    The control flow depends on dtypes only, so that a compiler can trace it.
    """
    if block.columns is not None:
        preprocessing = preprocessing.select_columns(block.columns)
    mean_high, mean_low, scale, requires_split, _ = preprocessing
    values, dtype = block.values, mean_high.dtype
    kind, bits = ops.describe_dtype(values.dtype)
    if requires_split and kind == "int" and bits >= ops.describe_dtype(dtype)[1]:
        # Integers such as nanosecond timestamps have more digits than `dtype`.
        low_bits = values & _LOW_BITS_MASK
        centered = ops.subtract(values ^ low_bits, mean_high) + ops.cast(low_bits, dtype)
    else:
        centered = ops.subtract(values, mean_high)
    if mean_low is not None:
        centered -= mean_low
    if scale is not None:
        centered /= scale
    if block.sqrt_weights is not None:
        centered *= ops.cast(block.sqrt_weights, dtype)
    return centered


def center_input(ops: ElementwiseOps, values: Array, transform: AffineTransform) -> Array:
    """Return the left operand of `transform.matrix`."""
    if transform.mean is None:
        return ops.cast(values, transform.matrix.dtype)
    return preprocess(ops, Block(values), Preprocessing(transform.mean, scale=transform.scale))


def split_range(length: int, step: int) -> list[slice]:
    """Return consecutive slices of `step` indices. The last one may be shorter."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def split_range_evenly(length: int, count: int) -> list[slice]:
    """Return at least one and at most `count` slices, whose lengths differ by at most one."""
    count = max(min(count, length), 1)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
