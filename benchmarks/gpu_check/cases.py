"""What the check times. Each case yields a record for pca_xp, and then one for each peer."""

import functools
import math

import pca_xp
from benchmarks.gpu_check.timing import measure_seconds, profile_kernels
from benchmarks.peers import list_implementations
from benchmarks.workloads import GPU_WORKLOADS, Workload, generate_device_data
from pca_xp._bench.devices import get_device_backend, is_gpu, to_device, to_numpy
from pca_xp._bench.peers import (
    OWN_NAME,
    PLAIN_RECIPE_NAME,
    compute_competitive_flops,
    fit_plain_recipe,
)
from pca_xp._bench.workloads import compute_max_relative_error, compute_true_variances
from tests.support.accuracy import TOLERANCES, compute_clause_ratios

STREAM_WORKLOAD = next(workload for workload in GPU_WORKLOADS if workload.name == "activations")
STREAM_BATCH_SIZES = 2048, 16_384
BATCHED_PROBLEMS = ((4096, 64, 16), 3), ((256, 512, 128), 8), ((32, 1369, 384), 3)
HOST_WORKLOAD = Workload("host", 1_000_000, 1_024, "float32", 256)
_DRY_RUN_SHRINK_FACTOR = 400


def list_cases(device, arguments):
    """Return the name of each case, with a function that returns its records."""
    factor, cases = _DRY_RUN_SHRINK_FACTOR if arguments.dry_run else 1, []

    def add_case(section, name, measure, *parameters):
        if section in arguments.sections:
            options = {"device": device, "with_peers": not arguments.no_peers}
            cases.append((name, functools.partial(measure, *parameters, **options)))

    for workload in GPU_WORKLOADS:
        if workload.name in (arguments.workloads or [workload.name]):
            add_case("fit", workload.name, measure_fit, workload.shrink(factor))
    for (batch_size, *shape), k in BATCHED_PROBLEMS:
        shape = max(batch_size // factor, 2), *shape
        add_case("batched", f"{' × '.join(map(str, shape))}, k = {k}", measure_batched, shape, k)
    for batch_size in STREAM_BATCH_SIZES if device.startswith("torch") else ():
        workload, name = STREAM_WORKLOAD.shrink(factor), f"batches of {batch_size:,}"
        add_case("stream", name, measure_stream, workload, max(batch_size // factor, 1))
    if device.startswith("torch"):  # with PyTorch installed, `device=` uses it
        workload = HOST_WORKLOAD.shrink(factor)
        add_case("host", str(workload), measure_host_fit, workload)
    return cases


def compare_functions(section, device, own_function, peers, describe=lambda result, name: {}):
    """Time `own_function`, and each function in `peers` by its name."""
    for name, function in {OWN_NAME: own_function, **peers}.items():
        is_peer = name != OWN_NAME
        try:
            result, seconds = measure_seconds(function, device, is_peer=is_peer)
        except Exception as error:
            if not is_peer:
                raise
            yield {"section": "skipped", "name": name, "message": repr(error)[:200]}
            continue
        record = {"section": section, "name": name, "seconds": seconds, **describe(result, name)}
        yield record if is_peer else record | profile_kernels(function, device)


def create_fit_checker(x, workload, device):
    """Return `describe` for a peer's variances, or for a `PCA`, which must keep the guarantee."""
    true_variances, backend = (
        compute_true_variances(x, workload, device),
        get_device_backend(device),
    )

    def describe_fit(result, name):
        if name != OWN_NAME:
            return {"error": compute_max_relative_error(result, true_variances)}
        data = backend.xp.astype(x, backend.accumulation_dtype)
        data -= backend.xp.mean(data, axis=0)
        components = to_numpy(result.components_)
        ratios = compute_clause_ratios(
            data,
            (true_variances.clip(0) * (len(x) - 1)) ** 0.5,
            to_numpy(result.singular_values_),
            to_device(components, device),
            *TOLERANCES["float64" if workload.dtype == "float64" else "float32"],
        )
        assert max(ratios.values()) <= 1, ratios
        return {
            "error": compute_max_relative_error(result.explained_variance_, true_variances),
            "tolerance_ratio": max(ratios.values()),
            "attempts": [attempt._asdict() for attempt in result.fit_report_.attempts],
            "kernel_failures": result.fit_report_.kernel_failures,
        }

    return describe_fit


def measure_fit(workload, *, device, with_peers):
    x, k = generate_device_data(workload, device), workload.k
    max_flops = compute_competitive_flops(workload)
    peers = {
        peer.name: lambda fit=peer.fit: fit(x, k).variances
        for peer in (list_implementations(workload, max_flops, device) if with_peers else ())
        # "auto" is pca_xp, or it selects one of the solvers that are timed by name.
        if peer.method != "auto"
    }
    describe_fit = create_fit_checker(x, workload, device)
    yield from compare_functions("fit", device, lambda: pca_xp.PCA(k).fit(x), peers, describe_fit)
    pca = pca_xp.PCA(k).fit(x)
    mean, components = pca.mean_, pca.components_
    peers = {"(x - mean) @ components.T": lambda: (x - mean) @ components.T}
    yield from compare_functions("transform", device, lambda: pca.transform(x), peers)


def measure_batched(shape, k, *, device, with_peers):
    xp, row_count = get_device_backend(device).xp, math.prod(shape[:2])
    x = generate_device_data(Workload("", row_count, shape[2], "float32", k), device).reshape(shape)

    def decompose_covariances(x=x):
        centered = x - xp.mean(x, axis=1, keepdims=True)
        return xp.flip(xp.linalg.eigh(centered.mT @ centered)[0], axis=1)[:, :k] / (shape[1] - 1)

    def fit_lowrank():
        values = xp.pca_lowrank(x, q=min(2 * k + 10, *shape[1:]), niter=7)[1]
        return values[:, :k] ** 2 / (shape[1] - 1)

    def describe_fit(result, name):
        variances = to_numpy(result.explained_variance_ if name == OWN_NAME else result)
        error = float(abs(variances[: len(expected)] / expected - 1).max())
        assert name != OWN_NAME or error < 2 * TOLERANCES["float32"][0], error
        return {"error": error}

    expected = to_numpy(decompose_covariances(xp.astype(x[:16], xp.float64)))
    peers = {"batched eigh": decompose_covariances}
    if device.startswith("torch"):
        peers["torch.pca_lowrank"] = fit_lowrank
    own_function = functools.partial(pca_xp.PCA(k, batched=True).fit, x)
    peers = peers if with_peers else {}
    yield from compare_functions("batched", device, own_function, peers, describe_fit)


def measure_stream(workload, batch_size, *, device, with_peers):
    import torch

    x = generate_device_data(workload, device)
    (row_count, size), batches = x.shape, x.split(batch_size)

    def fit_layer():
        return pca_xp.nn.PCA(size, workload.k, device=x.device).fit(batches)

    def fit_by_hand():
        gram_matrix, sums = (torch.zeros(s, device=x.device) for s in ((size, size), size))
        for batch in batches:
            batch = batch.float()
            gram_matrix.addmm_(batch.T, batch)
            sums += batch.sum(0)
        values, _ = torch.linalg.eigh(gram_matrix.addr_(sums, sums, alpha=-1 / row_count))
        return values.flip(0)[: workload.k] / (row_count - 1)

    def describe_stream(result, name):
        return describe_fit(result.to_estimator() if name == OWN_NAME else result, name)

    describe_fit = create_fit_checker(x, workload, device)
    peers = {"addmm_ and eigh": fit_by_hand} if with_peers else {}
    yield from compare_functions("stream", device, fit_layer, peers, describe_stream)


def measure_host_fit(workload, *, device, with_peers):
    x = generate_device_data(workload, device)
    host_array, device_type = (
        get_device_backend(device).to_host(x),
        "cuda" if is_gpu(device) else "cpu",
    )

    def fit_from_host():
        return pca_xp.PCA(workload.k, device=device_type).fit(host_array)

    def upload_and_fit():
        return fit_plain_recipe(to_device(host_array, device), workload.k).variances

    peers = {f"upload, {PLAIN_RECIPE_NAME}": upload_and_fit} if with_peers else {}
    describe_fit = create_fit_checker(x, workload, device)
    yield from compare_functions("host", device, fit_from_host, peers, describe_fit)
