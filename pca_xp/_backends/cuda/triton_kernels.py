"""Triton kernels that preprocess, split and multiply without intermediate arrays.

`x` is a raw matrix with any strides. `mean_high`, `mean_low`, `scale` and `sqrt_weights` are the
terms of `preprocess` as contiguous vectors, and each may be None. Every step's 16-bit products
start from zero and are then added with rounding, so no truncating run is longer than one step.
"""

import triton
import triton.language as tl


@triton.jit
def _load_term(vector, indices, count, default: tl.constexpr):
    if vector is None:
        term = tl.full(indices.shape, default, tl.float32)
    else:
        term = tl.load(vector + indices, indices < count, default).to(tl.float32)
    return term


@triton.jit
def _load_column_terms(mean_high, mean_low, scale, columns, column_count):
    high = _load_term(mean_high, columns, column_count, 0.0)
    low = _load_term(mean_low, columns, column_count, 0.0)
    return high, low, tl.div_rn(1.0, _load_term(scale, columns, column_count, 1.0))


@triton.jit
def _preprocess(pointers, mask, mean_high, mean_low, inverse_scale, sqrt_weights):
    values = tl.load(pointers, mask).to(tl.float32)
    return tl.where(mask, (values - mean_high - mean_low) * inverse_scale * sqrt_weights, 0.0)


@triton.jit
def _split(values, dtype: tl.constexpr):
    high = values.to(dtype)
    return high, (values - high.to(tl.float32)).to(dtype)


@triton.jit(do_not_specialize=["row_count"])
def split_and_sum(
    x, mean_high, mean_low, scale, sqrt_weights, row_count, column_count, row_stride, column_stride,
    high, low, sums, squares,
    row_tile: tl.constexpr, column_tile: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    """Write the padded `high` and `low`, and each tile's `sums` and `squares`, unless None."""
    column_tile_count = tl.cdiv(column_count, column_tile)
    padded_count = column_tile_count * column_tile
    tile_index = (tl.program_id(0) // column_tile_count).to(tl.int64)
    flat_columns = tl.program_id(0) % column_tile_count * column_tile + tl.arange(0, column_tile)
    columns = flat_columns[None, :]
    terms = _load_column_terms(mean_high, mean_low, scale, columns, column_count)
    total = tl.zeros((step, column_tile), tl.float32)
    total_squares = tl.zeros((step, column_tile), tl.float32)
    for start in range(0, row_tile, step):
        rows = tile_index * row_tile + start + tl.arange(0, step)[:, None]
        weights = _load_term(sqrt_weights, rows, row_count, 1.0)
        pointers = x + rows * row_stride + columns.to(tl.int64) * column_stride
        mask = (rows < row_count) & (columns < column_count)
        values = _preprocess(pointers, mask, terms[0], terms[1], terms[2], weights)
        if high is not None:
            high_values, low_values = _split(values, high.dtype.element_ty)
            tl.store(high + rows * padded_count + columns, high_values)
            tl.store(low + rows * padded_count + columns, low_values)
        total += values * weights
        total_squares += values * values
    if sums is not None:
        tl.store(sums + tile_index * padded_count + flat_columns, tl.sum(total, 0))
    if squares is not None:
        tl.store(squares + tile_index * padded_count + flat_columns, tl.sum(total_squares, 0))


@triton.jit
def multiply_gram_tiles(
    high, low, partials, length, size, length_stride, size_stride, part_length,
    tile: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    """Write one part's Gram matrix of padded, split vectors, from the tiles of one triangle."""
    tile_row = ((tl.sqrt(8.0 * tl.program_id(0) + 1.5) - 1) / 2).to(tl.int32)
    tile_column = tl.program_id(0) - tile_row * (tile_row + 1) // 2
    left, right = tile_row * tile + tl.arange(0, tile), tile_column * tile + tl.arange(0, tile)
    left_offsets = tl.arange(0, step)[:, None] * length_stride + left * size_stride
    right_offsets = tl.arange(0, step)[:, None] * length_stride + right * size_stride
    first = tl.program_id(1) * part_length
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(first, tl.minimum(first + part_length, length), step):
        offset = tl.multiple_of(start, step) * length_stride
        left_high = tl.load(high + offset + left_offsets)
        right_high = tl.load(high + offset + right_offsets)
        left_low = tl.load(low + offset + left_offsets)
        right_low = tl.load(low + offset + right_offsets)
        cross_terms = tl.dot(left_high.T, right_low, tl.dot(left_low.T, right_high))
        total += tl.dot(left_high.T, right_high, cross_terms)
    partials += tl.program_id(1).to(tl.int64) * size * size
    tl.store(partials + left[:, None].to(tl.int64) * size + right, total)
    if tile_row != tile_column:
        tl.store(partials + left[:, None] + right.to(tl.int64) * size, total)


@triton.jit(do_not_specialize=["row_count"])
def multiply_narrow_gram(
    x, mean_high, mean_low, scale, sqrt_weights, row_count, column_count, row_stride, column_stride,
    partials, part_length, tile: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    """For one tile of columns, write highᵀ(high + 2 low), and the column sums as a further row."""
    flat_columns = tl.arange(0, tile)
    columns = flat_columns[None, :]
    terms = _load_column_terms(mean_high, mean_low, scale, columns, column_count)
    first = tl.program_id(0).to(tl.int64) * part_length
    total, sums = tl.zeros((tile, tile), tl.float32), tl.zeros((step, tile), tl.float32)
    for start in range(0, part_length, step):
        rows = first + start + tl.arange(0, step)[:, None]
        weights = _load_term(sqrt_weights, rows, row_count, 1.0)
        pointers = x + rows * row_stride + columns.to(tl.int64) * column_stride
        mask = (rows < row_count) & (columns < column_count)
        values = _preprocess(pointers, mask, terms[0], terms[1], terms[2], weights)
        sums += values * weights
        high, low = _split(values, tl.float16)
        total += tl.dot(high.T, high, tl.dot(high.T, low + low))
    partials += tl.program_id(0) * (tile + 1) * tile
    tl.store(partials + flat_columns[:, None] * tile + columns, total)
    tl.store(partials + tile * tile + flat_columns, tl.sum(sums, 0))


@triton.jit
def multiply_vectors(
    x, mean_high, mean_low, scale, sqrt_weights, row_count, column_count, row_stride, column_stride,
    high, low, bias, partials, vector_count, part_length, is_transposed: tl.constexpr,
    output_tile: tl.constexpr, vector_tile: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    """Write one part of X @ M + bias, or of Xᵀ @ M, where the padded M is `high + low`."""
    vector_tile_count = tl.cdiv(vector_count, vector_tile)
    first_output = (tl.program_id(0) // vector_tile_count).to(tl.int64) * output_tile
    outputs = first_output + tl.arange(0, output_tile)[:, None]
    vectors = (
        tl.program_id(0) % vector_tile_count * vector_tile + tl.arange(0, vector_tile)[None, :]
    )
    if is_transposed:
        output_count, length = column_count, row_count
        output_stride, length_stride = column_stride, row_stride
        terms = _load_column_terms(mean_high, mean_low, scale, outputs, column_count)
    else:
        output_count, length = row_count, column_count
        output_stride, length_stride = row_stride, column_stride
        weights = _load_term(sqrt_weights, outputs, row_count, 1.0)
    first = tl.program_id(1) * part_length
    total = tl.zeros((output_tile, vector_tile), tl.float32)
    for start in range(first, tl.minimum(first + part_length, length), step):
        indices = tl.multiple_of(start, step) + tl.arange(0, step)
        pointers = x + outputs * output_stride + indices[None, :].to(tl.int64) * length_stride
        mask = (outputs < output_count) & (indices[None, :] < length)
        if is_transposed:
            step_weights = _load_term(sqrt_weights, indices[None, :], row_count, 1.0)
            values = _preprocess(pointers, mask, terms[0], terms[1], terms[2], step_weights)
        else:
            step_terms = _load_column_terms(
                mean_high, mean_low, scale, indices[None, :], column_count
            )
            values = _preprocess(
                pointers, mask, step_terms[0], step_terms[1], step_terms[2], weights
            )
        left_high, left_low = _split(values, tl.bfloat16)
        offsets = indices[:, None].to(tl.int64) * (vector_tile_count * vector_tile) + vectors
        right_high, right_low = tl.load(high + offsets), tl.load(low + offsets)
        cross_terms = tl.dot(left_high, right_low, tl.dot(left_low, right_high))
        total += tl.dot(left_high, right_high, cross_terms)
    if bias is not None:
        total += tl.where(first == 0, _load_term(bias, vectors, vector_count, 0.0), 0.0)
    partials += (tl.program_id(1).to(tl.int64) * output_count + outputs) * vector_count + vectors
    tl.store(partials, total, (outputs < output_count) & (vectors < vector_count))
