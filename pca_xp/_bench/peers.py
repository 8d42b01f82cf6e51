"""pca_xp and its peers, each as a function from data and k to a `FitResult`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pca_xp import PCA
from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import get_backend
from pca_xp._bench.devices import is_gpu, to_numpy
from pca_xp._bench.workloads import ComponentRequest, Workload, scale_columns
from pca_xp._solvers import SOLVER_NAMES

OWN_NAME = "pca_xp"
DEFAULT_PEER_NAME = "scikit-learn auto"
PLAIN_RECIPE_NAME = "center, covariance, eigh"
_TRUNCATED_METHODS = ("arpack", "randomized", "subspace_iteration", "lowrank")
_SPARSE_METHODS = ("auto", "arpack", "covariance_eigh")  # of scikit-learn
# A GPU runs a large product about this many times faster than the steps of an SVD.
_GPU_SVD_PENALTY = 100


class FitResult(NamedTuple):
    variances: Array
    solver: str | None  # the one that ran, if the library reports it
    transform: Callable[[Array], Array]


@dataclass(frozen=True)
class Implementation:
    name: str
    library: str
    module: str  # which `fit` imports
    method: str  # which determines what it supports, and what would take it too long
    fit: Callable[[Array, ComponentRequest], FitResult]

    def fit_standardized(self, x: Array, k: ComponentRequest) -> FitResult:
        """Like `fit`, for columns of unit variance. No peer has that option, so it gets a copy."""
        if self.library == OWN_NAME:
            return _fit_own(self.method, x, k, standardize=True)
        scaled = scale_columns(promote_half_precision(x))
        result = self.fit(scaled, k)
        return result._replace(transform=lambda _: result.transform(scaled))

    def create_record(self, device: str) -> dict[str, Any]:
        """Return the fields that identify this implementation in a record."""
        requested_solver = self.method if self.name != self.library else None
        return {
            "name": self.name,
            "library": self.library,
            "device": device,
            "requested_solver": "auto" if self.method == "auto" else requested_solver,
        }

    def find_skip_reason(self, workload: Workload, max_flops: float, device: str) -> str | None:
        """Return why this implementation is not to be timed on `workload`, or None."""
        n, d, k = workload.row_count, workload.column_count, workload.k
        size = min(n, d)
        if self.method in _TRUNCATED_METHODS and not (isinstance(k, int) and k < size):
            return f"requires an integer k below {size:,}"
        is_scipy_peer = self.library == "scikit-learn" and device == "numpy-cpu"
        accepts_sparse = is_scipy_peer and self.method in _SPARSE_METHODS
        if workload.is_sparse and not (accepts_sparse or self.library == OWN_NAME):
            return "does not accept sparse data"
        flop_counts = {
            "full": (6 * n * d * size + 30 * size**3) * (_GPU_SVD_PENALTY if is_gpu(device) else 1),
            "covariance_eigh": n * d**2 + 10 * d**3,
            "gram_eigh": d * n**2 + 10 * n**3,
        }
        return "too slow at this size" if flop_counts.get(self.method, 0) > max_flops else None

    def can_run(self, workload: Workload, max_flops: float, device: str = "numpy-cpu") -> bool:
        return self.find_skip_reason(workload, max_flops, device) is None


def compute_competitive_flops(workload: Workload) -> float:
    """Return a limit above which a solver cannot beat `eigh` of the smaller Gram matrix."""
    size = min(workload.row_count, workload.column_count)
    return 3 * (workload.row_count * workload.column_count * size + 10 * size**3) + 1e8


def promote_half_precision(x: Array) -> Array:
    """Return `x` in at least float32, as every peer requires."""
    if hasattr(x, "nnz"):  # a sparse workload is float32 or float64
        return x
    backend = get_backend(x)
    return backend.cast(x, backend.get_working_dtype(x.dtype))


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


@functools.cache
def find_import_error(module: str) -> str | None:
    """Import `module`, and return the message of its ImportError, if any."""
    try:
        importlib.import_module(module)
    except ImportError as error:  # scikit-learn-intelex raises it for an unsupported scikit-learn
        return str(error) or type(error).__name__
    return None


def list_implementations(device: str, *, with_own_solvers: bool = False) -> list[Implementation]:
    """Return pca_xp first, then every importable peer that accepts input on `device`."""
    candidates = list_candidates(device, with_own_solvers=with_own_solvers)
    return [candidate for candidate in candidates if not find_import_error(candidate.module)]


def list_candidates(device: str, *, with_own_solvers: bool = False) -> list[Implementation]:
    """Return pca_xp first, then every peer that accepts input on `device`. Nothing is imported."""
    own_fit = functools.partial(_fit_own, "auto")
    found = [Implementation(OWN_NAME, OWN_NAME, "pca_xp", "auto", own_fit)]

    def add_solvers(
        library: str, module: str, function: Callable[..., FitResult], solvers: Sequence[str]
    ) -> None:
        for solver in solvers:
            fit = functools.partial(function, solver)
            found.append(Implementation(f"{library} {solver}", library, module, solver, fit))

    solvers = ["full", "covariance_eigh", "randomized"]
    if with_own_solvers:
        add_solvers(OWN_NAME, "pca_xp", _fit_own, SOLVER_NAMES)
    if device == "numpy-cpu":
        for library, module, own_solvers in [
            ("scikit-learn", "sklearn.decomposition", [*solvers, "arpack"]),
            ("intelex", "sklearnex.decomposition", ["covariance_eigh"]),
        ]:
            fit = functools.partial(_fit_like_sklearn, module)
            add_solvers(library, module, fit, ["auto", *own_solvers])
    if device.startswith(("torch", "cupy")):
        add_solvers("scikit-learn", "sklearn", _fit_with_dispatch, ["auto", *solvers])
    if device.startswith("torch"):
        name = "torch.pca_lowrank"
        found.append(Implementation(name, name, "torch", "lowrank", _fit_lowrank))
    if device.startswith(("numpy", "torch")):
        add_solvers("torch-pca", "torch_pca", _fit_torch_pca, solvers)
    if device == "cupy-cuda":
        fit = functools.partial(_fit_like_sklearn, "cuml.decomposition", "full")
        found.append(Implementation("cuML", "cuML", "cuml", "covariance_eigh", fit))
    if is_gpu(device):
        name = PLAIN_RECIPE_NAME
        found.append(Implementation(name, name, "pca_xp", "recipe", fit_plain_recipe))
    return found


def _fit_own(solver: Any, x: Array, k: ComponentRequest, *, standardize: bool = False) -> FitResult:
    pca = PCA(k, svd_solver=solver, standardize=standardize).fit(x)
    attempt = pca.fit_report_.attempts[-1]
    description = f"{attempt.solver} ({attempt.operand}, {attempt.kernels})"
    return FitResult(pca.explained_variance_, description, pca.transform)


def _fit_like_sklearn(module: str, solver: str, x: Array, k: ComponentRequest) -> FitResult:
    pca = importlib.import_module(module).PCA(k, svd_solver=solver).fit(promote_half_precision(x))
    return FitResult(
        pca.explained_variance_,
        getattr(pca, "_fit_svd_solver", None),
        lambda rows: pca.transform(promote_half_precision(rows)),
    )


def _fit_with_dispatch(solver: str, x: Array, k: ComponentRequest) -> FitResult:
    config_context = importlib.import_module("sklearn").config_context
    with config_context(array_api_dispatch=True):
        result = _fit_like_sklearn("sklearn.decomposition", solver, x, k)

    def transform_rows(rows: Array) -> Array:
        with config_context(array_api_dispatch=True):
            return result.transform(rows)

    return FitResult(result.variances, result.solver, transform_rows)


def _fit_torch_pca(solver: str, x: Array, k: ComponentRequest) -> FitResult:
    as_tensor = importlib.import_module("torch").as_tensor
    variances, description, transform = _fit_like_sklearn("torch_pca", solver, as_tensor(x), k)
    return FitResult(variances, description, lambda rows: transform(as_tensor(rows)))


def _fit_lowrank(x: Array, k: Any) -> FitResult:
    pca_lowrank = importlib.import_module("torch").pca_lowrank
    rank = min(2 * k + 10, *x.shape)
    _, singular_values, axes = pca_lowrank(promote_half_precision(x), q=rank, niter=7)
    variances = singular_values[..., :k] ** 2 / (x.shape[-2] - 1)
    return FitResult(variances, None, _create_projection(x, lambda _: axes[:, :k]))


def fit_plain_recipe(x: Array, k: ComponentRequest) -> FitResult:
    xp, promoted = get_backend(x).xp, promote_half_precision(x)
    centered, is_tall = promoted - xp.mean(promoted, axis=0), len(x) >= x.shape[1]
    gram_matrix = centered.T @ centered if is_tall else centered @ centered.T
    eigenvalues, eigenvectors = xp.linalg.eigh(gram_matrix)
    variances = xp.flip(eigenvalues) / (len(x) - 1)
    if isinstance(k, float):
        cumulative = np.cumsum(to_numpy(variances))
        k = int(np.searchsorted(cumulative, k * cumulative[-1])) + 1

    def compute_axes(mean: Array) -> Array:
        axes = xp.flip(eigenvectors, axis=1)[:, :k]
        if is_tall:
            return axes
        axes = (promote_half_precision(x) - mean).T @ axes
        return axes / xp.linalg.vector_norm(axes, axis=0)

    return FitResult(variances[:k], None, _create_projection(x, compute_axes))


def _create_projection(
    x: Array, compute_axes: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """Return `(rows - mean) @ axes`. Its warm-up call computes both, outside the timed fit."""
    parameters: list[Array] = []

    def transform_rows(rows: Array) -> Array:
        if not parameters:
            mean = get_backend(x).xp.mean(promote_half_precision(x), axis=0)
            parameters.extend((mean, compute_axes(mean)))
        return (promote_half_precision(rows) - parameters[0]) @ parameters[1]

    return transform_rows
