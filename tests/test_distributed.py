"""Three gloo processes on loopback."""

import datetime
import os
import pickle
import socket

import numpy as np
import pytest

import pca_xp
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
X = make_matrix_with_spectrum(500, 10, np.logspace(0, -4, 10), offset=1e3, dtype="f4")
SHARDS = np.split(X, [0, 37])  # empty, small and large


def get_result_or_error_message(function):
    try:
        return function()
    except ValueError as error:
        return str(error)


def fit_through_hooks(shard):
    """Collect the input of a model whose buffers are broadcast before each forward pass."""
    model = torch.nn.Linear(10, 2)
    model.pca = layer = pca_xp.nn.PCA(10, 4)
    model.register_forward_pre_hook(lambda _, x: layer.partial_fit(x[0]) if len(x[0]) else None)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for batch in shard.tensor_split(3):
        wrapped(batch).sum().backward()
        wrapped.state_dict()  # a checkpoint fills the buffers with this rank's fit
    for _ in range(2):
        layer.finalize(process_group=torch.distributed.group.WORLD)
    return layer(torch.tensor(X))


def run_rank(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    dist = torch.distributed
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, world_size=3, rank=rank)
    shard = torch.tensor(SHARDS[rank])
    shard_with_nan = shard * (np.nan if rank == 1 else 1)
    all_reduce, subgroup = pca_xp.distributed.all_reduce, dist.new_group([1, 2])

    def fit_layer(batches):
        return pca_xp.nn.PCA(10, 4).fit(batches, process_group=dist.group.WORLD)

    refinalized = fit_layer(shard.split(20)).finalize(process_group=dist.group.WORLD)
    assert refinalized.n_samples == len(X)
    results = {
        "NaN batches": get_result_or_error_message(lambda: fit_layer(shard_with_nan.split(20))),
        "NaN rows": get_result_or_error_message(lambda: all_reduce(shard_with_nan)),
        "feature counts": get_result_or_error_message(
            lambda: all_reduce(pca_xp.moments(shard[:, rank:]))
        ),
        "tensors": all_reduce(pca_xp.moments(shard)),
        "arrays": all_reduce(pca_xp.moments(np.asfortranarray(SHARDS[rank]))),
        "scores": fit_layer(shard.split(20) if rank else [])(torch.tensor(X)),
        "hooks": fit_through_hooks(shard),
        "subgroup": all_reduce(shard, subgroup).count if rank else None,
    }
    (directory / str(rank)).write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def assert_moments_cover_all_rows(results_by_rank, input_kind):
    for results in results_by_rank:
        assert isinstance(results[input_kind].mean, torch.Tensor) == (input_kind == "tensors")
        assert (results[input_kind].covariance == results_by_rank[0][input_kind].covariance).all()
        assert_accuracy_guarantee(pca_xp.PCA().fit(results[input_kind]), X, X)
    assert [results["subgroup"] for results in results_by_rank] == [None, 500, 500]


def assert_layers_equal(results_by_rank, key):
    np.testing.assert_allclose(results_by_rank[0][key], pca_xp.PCA(4).fit_transform(X), atol=1e-4)
    assert all(torch.equal(results[key], results_by_rank[0][key]) for results in results_by_rank)


def assert_errors_reach_all_ranks(results_by_rank):
    for rank, results in enumerate(results_by_rank):
        for message in results["NaN batches"], results["NaN rows"]:
            assert "NaN at row 0" in message
            assert rank == 1 or "Rank 1" in message
        assert "cannot be merged" in results["feature counts"]


def test_every_rank_gets_the_same_result(tmp_path):
    # One test, so that only one xdist worker starts the processes.
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=3)
    results_by_rank = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(3)]
    for input_kind in "tensors", "arrays":
        assert_moments_cover_all_rows(results_by_rank, input_kind)
    for key in "scores", "hooks":
        assert_layers_equal(results_by_rank, key)
    assert_errors_reach_all_ranks(results_by_rank)
