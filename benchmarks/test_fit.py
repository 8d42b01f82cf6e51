"""`fit` on each workload and device, against every peer."""

import pytest

from benchmarks.peers import list_implementations
from benchmarks.report import BARE_PRODUCT_NAME
from benchmarks.workloads import compute_variance_error, load_data
from pca_xp import PCA
from pca_xp._bench.devices import get_device_backend, is_gpu
from pca_xp._bench.peers import OWN_NAME, promote_half_precision
from pca_xp._bench.report import MAX_ACCURATE_ERROR

pytestmark = pytest.mark.target


def pytest_generate_tests(metafunc):
    config, cases = metafunc.config, []
    baselines = [] if config.option.targets else [BARE_PRODUCT_NAME]
    for device in config.devices:
        max_flops = config.size.adapt_to(device).max_flops
        for index, workload in enumerate(config.list_workloads(device)):
            selected = list_implementations(
                workload, max_flops, device, with_own_solvers=bool(config.custom_workload)
            )
            cases += [(index, workload, device, i) for i in [*selected, *baselines]]
    # The CPU devices share each matrix, which is generated once.
    cases = [case[1:] for case in sorted(cases, key=lambda c: (c[2] if is_gpu(c[2]) else "", c[0]))]
    ids = [f"{w.name}-{device}-{getattr(i, 'name', i)}" for w, device, i in cases]
    metafunc.parametrize(("workload", "device", "implementation"), cases, ids=ids)


def create_bare_product(x, k, device):
    """Return one plain call for the Gram matrix, or for one product of an iteration on the data."""
    is_on_data = PCA(k).fit(x).fit_report_.attempts[-1].operand == "data"
    x = promote_half_precision(x)
    if is_on_data:
        return lambda: get_device_backend(device).linalg.apply_gram_matrix(x, x[:16, :])
    return (lambda: x.T @ x) if x.shape[0] >= x.shape[1] else (lambda: x @ x.T)


def test_fit(measure, workload, device, implementation):
    x, k = load_data(workload, device), workload.k
    if implementation == BARE_PRODUCT_NAME:
        measure(create_bare_product(x, k, device), "fit", workload.name, implementation, device)
        return

    def describe_result(result):
        error = compute_variance_error(workload, device, result.variances)
        assert error < MAX_ACCURATE_ERROR or not name.startswith(OWN_NAME)
        fields = {"error": error, "solver": result.solver, "shape": str(workload)}
        return implementation.create_record(device) | fields

    name, fit = implementation.name, implementation.fit
    measure(lambda: fit(x, k), "fit", workload.name, name, device, describe_result)
