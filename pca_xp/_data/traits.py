"""What the planner knows about a source."""

import math
from typing import NamedTuple


class SourceTraits(NamedTuple):
    batch_size: int
    row_count: int
    feature_count: int
    bits: int  # of the dtype in which the data are fitted
    element_count: float  # dense elements that cost as much as one product with the data
    prefers_transposed: bool  # whether an iteration on the data should use XXᵀ instead of XᵀX
    is_dense: bool = False  # one array on one device, which every kernel can read
    is_small: bool = False  # see `LocalSource.is_small`
    is_sparse: bool = False
    is_lazy: bool = False  # each pass reads or computes the data again
    requires_centering: bool = True  # whether each product makes a centered copy of the data
    sparse_gram_flop_count: float = math.inf  # of XᵀX from sparse products
