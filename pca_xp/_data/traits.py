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
    is_dense: bool = False  # whether its blocks are dense arrays on one device
    is_plain: bool = False  # see `Backend.can_use_fast_kernels`
    is_small: bool = False  # see `LocalSource.is_small`
    is_sparse: bool = False
    is_centered: bool = False  # whether the mean has been subtracted already
    is_lazy: bool = False  # each pass reads or computes the data again
    read_seconds_per_element: float = 0.0  # of loading the data again for each pass
    requires_centering: bool = True  # whether each product makes a centered copy of the data
    sparse_gram_flop_count: float = math.inf  # of XᵀX from sparse products
