"""The layer under PyTorch's wrappers and distributed checkpoints, on two gloo processes."""

import datetime
import os
import socket

import numpy as np
import pytest

from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
import torch.distributed as dist
from torch.testing import assert_close

import pca_xp
from pca_xp.nn import PCA

X = torch.tensor(make_matrix_with_spectrum(400, 10, offset=1e3, dtype="f4"))


def create_model(layer):
    torch.manual_seed(0)
    return torch.nn.Sequential(layer, torch.nn.Linear(3, 2, dtype=layer.components.dtype))


def assert_fit(layer, x):
    assert_close(layer(x), pca_xp.PCA(3).fit_transform(x), atol=2e-4, rtol=0)


def check_finalize_requires_a_group(rank, directory):
    layer = PCA(10, 3)
    layer.partial_fit(X[rank::2])
    for call in layer.finalize, lambda: layer(X):
        with pytest.raises(ValueError, match=r"process_group=torch.*process_group='local'"):
            call()
    assert_fit(layer.finalize(process_group="local", keep_statistics=True), X[rank::2])
    assert_fit(layer.finalize(process_group=dist.group.WORLD), X)


def check_a_broadcast_replaces_the_fit(rank, directory):
    layers = [PCA(10, 3).fit(X - X.mean(0) if rank else X), PCA(10, 3, dtype=torch.float64)]
    if not rank:
        layers[1].fit(X.double())
    for layer in layers:
        x = X.to(layer.components.dtype)
        torch.nn.parallel.DistributedDataParallel(create_model(layer))(x).sum().backward()
        assert_fit(layer, x)
    with pytest.raises(ValueError, match=r"dtype=torch\.float64 on every rank"):
        PCA(10, 3).fit(X.double())
    assert_fit(PCA(10, 3).fit(X.double()[rank::2], process_group=dist.group.WORLD), X.double())


def check_fsdp_does_not_round_silently(rank, directory):
    from torch.distributed import fsdp

    def wrap_model(**precision):
        return fsdp.FullyShardedDataParallel(
            create_model(PCA(10, 3).fit(X)),
            device_id=torch.device("cpu"),
            mixed_precision=fsdp.MixedPrecision(**precision),
        )

    expected = create_model(PCA(10, 3).fit(X))(X)
    assert_close(wrap_model()(X), expected)
    with pytest.raises(ValueError, match="buffer_dtype=None"):
        wrap_model(buffer_dtype=torch.bfloat16)(X)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    assert_close(fsdp.fully_shard(create_model(PCA(10, 3).fit(X)), mesh=mesh)(X), expected)


def check_distributed_checkpoints(rank, directory):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    def transfer_state(source, target, name):
        saved = state_dict.get_model_state_dict(create_model(source))
        checkpoint.save(saved, checkpoint_id=directory / name)
        state = state_dict.get_model_state_dict(model := create_model(target))
        checkpoint.load(state, checkpoint_id=directory / name)
        state_dict.set_model_state_dict(model, state)
        return target

    assert_fit(transfer_state(PCA(10, 3).fit(X), PCA(10, 3), "float32"), X)
    precise, rounded = PCA(10, 3, dtype=torch.float64).fit(X.double()), PCA(10, 3)
    assert_fit(transfer_state(precise, PCA(10, 3, dtype=torch.float64), "float64"), X.double())
    with pytest.raises(RuntimeError, match=r"rounded to torch\.float32"):
        transfer_state(precise, rounded, "rounded")
    with pytest.raises(ValueError, match=r"rounded to torch\.float32"):
        rounded(X)

    stream, resumed = PCA(10, 3), PCA(10, 3)
    stream.partial_fit(X[rank:300:2])
    with pytest.raises(RuntimeError, match=r"open stream.*empty batch"):
        transfer_state(stream, PCA(10, 3), "dropped")
    resumed.partial_fit(X[:0])
    transfer_state(stream, resumed, "stream").partial_fit(X[300 + rank :: 2])
    assert_fit(resumed.finalize(process_group=dist.group.WORLD), X)
    states = [None, None]
    dist.all_gather_object(states, stream.state_dict())
    with pytest.raises(RuntimeError, match=f"stream of rank{1 - rank}"):
        PCA(10, 3).load_state_dict(states[1 - rank])


def check_all_reduce_keeps_a_tiny_component(rank, directory):
    x = make_matrix_with_spectrum(400, 3, [1, 1e-4, 1e-8], offset=0.01)
    pca = pca_xp.PCA().fit(pca_xp.distributed.all_reduce(torch.tensor(x[rank::2])))
    np.testing.assert_allclose(pca.singular_values_, pca_xp.PCA().fit(x).singular_values_, 1e-6)


def check_a_collector_merges_the_ranks(rank, directory):
    model = torch.nn.ModuleDict({name: torch.nn.Identity() for name in ("all", "one", "nan")})
    with pca_xp.nn.ActivationCollector(model, "?*", 3) as saved:
        model["all"](X[rank::2])
        model["nan"](X / rank)
        if rank:
            model["one"](X)
    collector = pca_xp.nn.ActivationCollector(model, "?*", 3)
    collector.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match=r"Module 'nan': .*NaN or infinity"):
        collector.compute_fits(process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="different modules"):
        collector.compute_fits(["all", "one"][rank], process_group=dist.group.WORLD)
    fits = collector.compute_fits(["all", "one"], process_group=dist.group.WORLD)
    assert_fit(fits["all"].transform, X)
    assert_fit(fits["one"].transform, X)
    assert_fit(collector.compute_fits("all")["all"].transform, X[rank::2])
    states = [None, None]
    dist.all_gather_object(states, saved.state_dict())
    with pytest.raises(ValueError, match=f"stream of rank{1 - rank}"):
        collector.load_state_dict(states[1 - rank])


def run_rank(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, world_size=2, rank=rank)
    checks = [function for name, function in globals().items() if name.startswith("check_")]
    for check in checks:
        check(rank, directory)
    (directory / f"rank{rank}").write_text(str(len(checks)))
    dist.destroy_process_group()


def test_wrappers_and_checkpoints_keep_the_fit(tmp_path):
    # One test, so that only one xdist worker starts the processes.
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(2)] == ["6", "6"]
