"""Reading the pickles of release 0.1.0, which name private modules that no longer exist."""

import importlib
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from pca_xp._backends.registry import get_backend
from pca_xp._data.frames import NonStringLabel
from pca_xp._estimator.moments import Moments
from pca_xp._estimator.pca import PCA
from pca_xp._estimator.summary import Summary
from pca_xp._storage.files import PathLike
from pca_xp._storage.legacy import LegacyRecord

__all__ = ["load_pickle"]

_lock = threading.RLock()


def load_pickle(path: PathLike, load: Callable[[IO[bytes]], Any] = pickle.load) -> Any:
    """Return the object in a pickle of any release, with every pca_xp object in it upgraded.

    Like `pickle.load`, it runs code from the file, so use it only on files that you trust.

    Parameters
    ----------
    path : str or path
        The file.
    load : callable, default `pickle.load`
        The function that reads the open file, such as `joblib.load` or a partial of
        `torch.load`.
    """
    with _lock, _provide_legacy_names(), Path(path).open("rb") as file:
        return load(file)


_LEGACY_NAMES: dict[tuple[str, str], object] = {
    ("pca_xp._estimator", "PCA"): PCA,
    ("pca_xp._data.moments", "Moments"): Moments,
    ("pca_xp._data.stream", "Stream"): LegacyRecord,
    ("pca_xp._model", "Model"): LegacyRecord,
    ("pca_xp._options", "Options"): LegacyRecord,
    ("pca_xp._backends", "backend_of"): get_backend,
    ("pca_xp._tables", "_Label"): NonStringLabel,
    ("pca_xp._summary", "Summary"): Summary,
}


@contextmanager
def _provide_legacy_names() -> Iterator[None]:
    """Add the old names for the duration of the block, where any unpickler looks for them."""
    with ExitStack() as stack:
        for (module_name, name), value in _LEGACY_NAMES.items():
            try:
                module = importlib.import_module(module_name)
            except ModuleNotFoundError:
                module = sys.modules[module_name] = ModuleType(module_name)
                stack.callback(sys.modules.pop, module_name)
            setattr(module, name, value)
            stack.callback(delattr, module, name)
        yield
