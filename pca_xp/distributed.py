"""One PCA of the rows of all ranks of a `torch.distributed` group."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.entry import entry_point
from pca_xp._core.options import Options
from pca_xp._data.factor import certify_scatter_matrix
from pca_xp._estimator.moments import Moments
from pca_xp._estimator.moments import moments as compute_moments
from pca_xp._fit.state import FitState
from pca_xp._fit.stream import StatisticsAccumulator, merge_budgets

__all__ = ["all_reduce"]


@entry_point
def all_reduce(moments: Any, group: Any = None) -> Moments:
    """Return the moments of the rows of all ranks. Every rank of `group` must call it.

    Parameters
    ----------
    moments : Moments or array of shape (n, d)
        This rank's moments, or its rows. With rows, invalid data on one rank raise an error
        on all of them.
    group : process group, optional
        The default is the group of all ranks.

    Returns
    -------
    Moments
        The same on every rank.

    Raises
    ------
    ValueError
        If the columns differ between ranks, or some rows are invalid.
    """
    is_summary = isinstance(moments, Moments)
    return _merge_moments(lambda: moments if is_summary else compute_moments(moments), group)


def get_rank_among_several() -> int | None:
    """Return the rank of this process if the default group has more than one; otherwise None."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.get_rank() if is_distributed else None


def merge_streams(get_stream: Callable[[], FitState], options: Options, group: Any) -> FitState:
    """Return one stream of the rows of all ranks. An error of `get_stream` raises on each."""
    budgets = []

    def get_local_moments() -> Moments:
        stream = get_stream()
        assert stream.accumulator is not None
        flushed = stream.accumulator.flush_buffer()
        budgets.append(flushed.error_budget)
        return Moments(flushed.get_statistics(), stream.feature_names)

    merged = _merge_moments(get_local_moments, group)
    statistics, names = merged.statistics, merged.feature_names
    budget = merge_budgets(statistics, gather_objects(budgets[0], group), options)
    accumulator = StatisticsAccumulator(options, statistics, error_budget=budget)
    return FitState(
        feature_count=statistics.feature_count, feature_names=names, accumulator=accumulator
    )


def _merge_moments(compute_local_moments: Callable[[], Moments], group: Any) -> Moments:
    # All-gather the means and error messages first, so that an exception on one rank cannot
    # deadlock `all_reduce` on the others.
    failure, message = None, None
    try:
        own = compute_local_moments()
        local = own.statistics
        vectors = replace(local, backend=NUMPY_BACKEND, scatter_matrix=None, factor=None)
        message = Moments(vectors, own.feature_names)
    except Exception as error:
        failure = error
    messages = gather_objects(message or f"{type(failure).__name__}: {failure}", group)
    if failure is not None:
        raise failure
    for rank, received in enumerate(messages):
        if isinstance(received, str):
            raise ValueError(f"Rank {rank} could not summarize its rows. {received}")
    merged = functools.reduce(operator.add, messages)
    total, feature_names = merged.statistics, merged.feature_names

    backend, transport = local.backend, _select_transport(group, local.backend)
    # The tensor must be contiguous: gloo adds strided ones incorrectly, without an error.
    scatter_matrix = transport.zeros((total.feature_count, total.feature_count), torch.float64)
    if local.row_count:
        origin = get_backend(local.scatter_matrix)
        with origin.enforce_full_precision():
            contribution = local.compute_scatter_contribution(total)
            scatter_matrix += transport.transfer_array(contribution, origin, torch.float64)
    dist.all_reduce(scatter_matrix, group=group)
    owner = backend if backend.supports_float64 else NUMPY_BACKEND
    scatter_matrix = owner.transfer_array(scatter_matrix, transport, owner.accumulation_dtype)
    bits = backend.get_bits(backend.get_float_dtype(total.bits))
    total = certify_scatter_matrix(replace(total, bits=bits, scatter_matrix=scatter_matrix))
    if any(gather_objects(bits == 64 and not total.has_small_components, group)):
        # The sum has lost small components, which the factors of the ranks still have.
        host_moments = Moments(replace(local, backend=NUMPY_BACKEND))
        total = functools.reduce(operator.add, gather_objects(host_moments, group)).statistics
    return Moments(replace(total.move_scatter_matrix(backend), backend=backend), feature_names)


def gather_objects(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _select_transport(group: Any, backend: Backend) -> Backend:
    """Return the backend whose tensors the group can add. NCCL and XCCL take no CPU tensors."""
    config = dist.get_backend_config(group)
    device_type = "cuda" if "nccl" in config else "xpu" if "xccl" in config else "cpu"
    is_there = isinstance(backend.device, torch.device) and backend.device.type == device_type
    return backend if is_there else get_backend(torch.empty(0, device=device_type))
