"""The implementations that the suite can time in its own process."""

from pca_xp._bench.peers import OWN_NAME, Implementation, find_import_error, list_candidates
from pca_xp._solvers import SOLVER_NAMES

OWN_SOLVERS = [
    Implementation(library=OWN_NAME, module="pca_xp", method=solver, solver=solver)
    for solver in SOLVER_NAMES
]


def list_implementations(workload, max_flops, device, *, with_own_solvers=False):
    """Return pca_xp first, then every importable peer that can fit `workload` on `device`."""
    own, *peers = list_candidates(device)
    return [
        candidate
        for candidate in [own, *(OWN_SOLVERS if with_own_solvers else ()), *peers]
        if not candidate.find_skip_reason(workload, max_flops, device)
        and not find_import_error(candidate.module)
    ]
