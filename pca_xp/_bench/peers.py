"""pca_xp and its peers, each as a function from data and k to a `FitResult`."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pca_xp import PCA
from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._bench.devices import is_gpu, to_numpy
from pca_xp._bench.workloads import ComponentRequest, Workload, scale_columns

OWN_NAME = "pca_xp"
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
    library: str
    module: str  # which `fit` imports
    method: str  # which determines what it supports, and what would take it too long
    solver: str | None = None  # the `svd_solver` argument, if the name includes it

    @property
    def name(self) -> str:
        return f"{self.library} {self.solver}" if self.solver else self.library

    def fit(self, x: Array, k: ComponentRequest, *, standardize: bool = False) -> FitResult:
        if self.library == OWN_NAME:
            return _fit_own(self.method, x, k, standardize)
        if standardize:  # no peer has that option, so it gets a copy
            result = self.fit(scaled := scale_columns(promote_half_precision(x)), k)
            return result._replace(transform=lambda _: result.transform(scaled))
        if self.method == "recipe":
            return fit_plain_recipe(x, k)
        if self.method == "lowrank":
            return _fit_lowrank(x, k)
        return _fit_estimator(self.module, self.solver or "full", x, k)

    def create_record(self, device: str) -> dict[str, Any]:
        """Return the fields that identify this implementation in a record."""
        return {
            "name": self.name,
            "library": self.library,
            "device": device,
            "requested_solver": "auto" if self.method == "auto" else self.solver,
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


def list_candidates(device: str) -> list[Implementation]:
    """Return pca_xp first, then every peer that accepts input on `device`. Nothing is imported."""
    found = [Implementation(library=OWN_NAME, module="pca_xp", method="auto")]

    def add_solvers(library: str, module: str, *solvers: str) -> None:
        for solver in solvers:
            found.append(
                Implementation(library=library, module=module, method=solver, solver=solver)
            )

    solvers = "full", "covariance_eigh", "randomized"
    if device == "numpy-cpu":
        add_solvers("scikit-learn", "sklearn.decomposition", "auto", *solvers, "arpack")
        add_solvers("intelex", "sklearnex.decomposition", "auto", "covariance_eigh")
    if device.startswith(("torch", "cupy")):
        add_solvers("scikit-learn", "sklearn.decomposition", "auto", *solvers)
    if device.startswith("torch"):
        found.append(Implementation(library="torch.pca_lowrank", module="torch", method="lowrank"))
    if device.startswith(("numpy", "torch")):
        add_solvers("torch-pca", "torch_pca", *solvers)
    if device == "cupy-cuda":
        module = "cuml.decomposition"
        found.append(Implementation(library="cuML", module=module, method="covariance_eigh"))
    if is_gpu(device):
        found.append(Implementation(library=PLAIN_RECIPE_NAME, module="pca_xp", method="recipe"))
    return found


@functools.cache
def find_import_error(module: str) -> str | None:
    """Import `module`, and return the message of its ImportError, if any."""
    try:
        importlib.import_module(module)
    except ImportError as error:  # scikit-learn-intelex raises it for an unsupported scikit-learn
        return str(error) or type(error).__name__
    return None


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


def _fit_own(solver: Any, x: Array, k: ComponentRequest, standardize: bool) -> FitResult:
    pca = PCA(k, svd_solver=solver, standardize=standardize).fit(x)
    attempt = pca.fit_report_.attempts[-1]
    description = f"{attempt.solver} ({attempt.operand}, {attempt.kernels})"
    return FitResult(variances=pca.explained_variance_, solver=description, transform=pca.transform)


def _fit_estimator(module: str, solver: str, x: Array, k: ComponentRequest) -> FitResult:
    """Fit the `PCA` of a `module` that has scikit-learn's interface."""

    def call_method(method: Callable[[Array], Any], rows: Array) -> Any:
        context = contextlib.nullcontext()
        if module == "torch_pca":
            rows = importlib.import_module("torch").as_tensor(rows)
        elif module.startswith("sklearn.") and not isinstance(rows, np.ndarray) and is_array(rows):
            context = importlib.import_module("sklearn").config_context(array_api_dispatch=True)
        with context:
            return method(promote_half_precision(rows))

    pca = call_method(importlib.import_module(module).PCA(k, svd_solver=solver).fit, x)
    return FitResult(
        variances=pca.explained_variance_,
        solver=getattr(pca, "_fit_svd_solver", None),
        transform=functools.partial(call_method, pca.transform),
    )


def _fit_lowrank(x: Array, k: Any) -> FitResult:
    pca_lowrank = importlib.import_module("torch").pca_lowrank
    rank = min(2 * k + 10, *x.shape)
    _, singular_values, axes = pca_lowrank(promote_half_precision(x), q=rank, niter=7)
    variances = singular_values[..., :k] ** 2 / (x.shape[-2] - 1)
    return _create_result(x, variances, lambda _: axes[:, :k])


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

    return _create_result(x, variances[:k], compute_axes)


def _create_result(x: Array, variances: Array, compute_axes: Callable[[Array], Array]) -> FitResult:
    """The transform is `(rows - mean) @ axes`. Its warm-up computes both, outside the timed fit."""
    parameters: list[Array] = []

    def transform_rows(rows: Array) -> Array:
        if not parameters:
            mean = get_backend(x).xp.mean(promote_half_precision(x), axis=0)
            parameters.extend((mean, compute_axes(mean)))
        return (promote_half_precision(rows) - parameters[0]) @ parameters[1]

    return FitResult(variances=variances, solver=None, transform=transform_rows)
