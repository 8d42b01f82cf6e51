import dataclasses
import functools
import importlib.util
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import ThreadpoolController

from pca_xp._backends import cost_model
from tests.support.libraries import FAST_KERNEL_LIBRARIES, GPU_LIBRARIES, LIBRARIES, open_library

# Compiling takes most of the time of the JAX tests.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

LIBRARY_FIXTURES = "xp", "torch_xp", "sparse_xp", "fast_xp"


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail, instead of skipping, the cases that need CuPy or PyTorch on a GPU",
    )


def pytest_collection_modifyitems(items):
    """Keep one shape of each test for JAX, which compiles every operation for each shape."""
    first_shapes = {}

    def is_kept(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        is_jax = any(isinstance(value, str) and value == "jax" for value in parameters.values())
        if "shape" not in parameters or not is_jax:
            return True
        return first_shapes.setdefault(item.function, parameters["shape"]) == parameters["shape"]

    items[:] = filter(is_kept, items)


def open_or_skip(config, name):
    try:
        return open_library(name)
    except (ImportError, RuntimeError) as error:
        if name.partition(":")[0] in GPU_LIBRARIES and config.getoption("--require-gpu"):
            pytest.fail(f"{name}: {error}")
        pytest.skip(f"{name}: {error}")


def activate_library(request):
    library = open_or_skip(request.config, request.param)
    with library.activate():
        yield library


@pytest.fixture
def require_library(request):
    """A function that returns the library of a name, or skips the test."""
    return functools.partial(open_or_skip, request.config)


@pytest.fixture(params=LIBRARIES)
def xp(request):
    """Each array library and device."""
    yield from activate_library(request)


@pytest.fixture(params=["torch", "torch-cuda"])
def torch_xp(request):
    yield from activate_library(request)


@pytest.fixture(params=["numpy", "torch", *GPU_LIBRARIES])
def sparse_xp(request):
    yield from activate_library(request)


@pytest.fixture(params=FAST_KERNEL_LIBRARIES)
def fast_xp(request):
    """Each set of fast kernels, on a GPU or simulated."""
    yield from activate_library(request)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def apply_reference_costs(request, monkeypatch):
    """Give a test with the marker `reference_costs` the same plans on every processor."""
    if request.node.get_closest_marker("reference_costs"):
        parameters = getattr(getattr(request.node, "callspec", None), "params", {})
        for name in {"numpy", "torch", parameters.get("xp")} & {"numpy", "torch", "jax", "strict"}:
            backend = open_or_skip(request.config, name).backend
            monkeypatch.setattr(backend, "cost_model", cost_model.CPU)


@pytest.fixture
def set_block_bytes(request, monkeypatch):
    """A function that sets the block size of the CPU backends and of the test's library."""
    names = [name for name in LIBRARY_FIXTURES if name in request.fixturenames]
    libraries = [request.getfixturevalue(name) for name in names]
    libraries += [open_library(n) for n in ("numpy", "torch") if importlib.util.find_spec(n)]

    def set_size(size):
        sizes = {"block_bytes": size, "max_block_bytes": 16 * size, "stream_buffer_bytes": 8 * size}
        for backend in (library.backend for library in libraries):
            model = dataclasses.replace(backend.cost_model, max_small_input_elements=0, **sizes)
            monkeypatch.setattr(backend, "cost_model", model)

    # Threads process the blocks only if BLAS has several.
    pools = ThreadpoolController().select(user_api="blas").lib_controllers
    thread_counts = {pool: pool.num_threads for pool in pools}
    set_thread_counts({pool: max(count, 2) for pool, count in thread_counts.items()})
    yield set_size
    set_thread_counts(thread_counts)


def set_thread_counts(counts):
    """Use a temporary thread: while the one that set a count is alive, no other can change it."""
    with ThreadPoolExecutor(1) as executor:
        for pool, count in counts.items():
            executor.submit(pool.set_num_threads, count).result()


@pytest.fixture
def small_blocks(set_block_bytes):
    """Make small data take many blocks."""
    set_block_bytes(1 << 13)


@pytest.fixture
def default_sigint_handler():
    """Let SIGINT interrupt, also in a background job, which inherits ignoring it."""
    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original)
