"""A bit-exact model of how an NVIDIA Hopper tensor core accumulates in float32.

One instruction adds 16 exact products to the accumulator. It aligns all 17 addends to the largest
exponent, which for a product is the sum of the exponents of its factors, and truncates each of them
to 25 fraction bits. It then truncates their sum to float32.
"""

import numpy as np

_PRODUCTS_PER_INSTRUCTION = 16
_MAX_TEMPORARY_ELEMENTS = 1 << 17
_EXPONENT_MASK = np.uint64(0x7FF << 52)
_FLOAT32_MASK = ~np.uint64((1 << 29) - 1)


def _apply_mask(values, mask):
    return (values.view(np.uint64) & mask).view(np.float64)


def multiply_like_tensor_cores(left, right):
    """Return `left @ right` in float32, for float64 arrays of 16-bit values with three axes."""
    batch_size, row_count, length = left.shape
    elements_per_row = _PRODUCTS_PER_INSTRUCTION * batch_size * right.shape[2]
    if row_count > 1 and row_count * elements_per_row > _MAX_TEMPORARY_ELEMENTS:
        parts = [multiply_like_tensor_cores(part, right) for part in np.array_split(left, 2, 1)]
        return np.concatenate(parts, axis=1)
    left = np.ascontiguousarray(left.transpose(2, 0, 1))[..., :, None]
    right = np.ascontiguousarray(right.transpose(1, 0, 2))[..., None, :]
    left_powers, right_powers = (_apply_mask(x, _EXPONENT_MASK) for x in (left, right))
    total = np.zeros((batch_size, row_count, right.shape[-1]))
    with np.errstate(all="ignore"):
        for start in range(0, length, _PRODUCTS_PER_INSTRUCTION):
            terms = slice(start, start + _PRODUCTS_PER_INSTRUCTION)
            power = (left_powers[terms] * right_powers[terms]).max(axis=0)
            unit = np.maximum(power, _apply_mask(total, _EXPONENT_MASK)).clip(2.0**-600) * 2.0**-25
            products = left[terms] * right[terms]
            products /= unit
            count = np.trunc(products, out=products).sum(axis=0) + np.trunc(total / unit)
            total = _apply_mask(count * unit, _FLOAT32_MASK)
        return total.astype(np.float32)
