"""`pca-xp demo`."""

import argparse
import itertools
from pathlib import Path

from pca_xp._backends.registry import get_backend_by_name, list_installed_libraries
from pca_xp._cli.outputs import validate_suffix
from pca_xp._cli.plots import PLOT_SUFFIXES, write_plots
from pca_xp._core.atomic_write import write_atomically
from pca_xp._estimator.pca import PCA
from pca_xp._wine import load_wine


def run_demo(arguments: argparse.Namespace) -> None:
    """Fit the wine table on each installed backend, and plot the last fit."""
    validate_suffix(arguments.plot, PLOT_SUFFIXES)
    wine = load_wine()
    print("Wine (Forina et al.): 178 wines, 13 measurements, standardized")
    for library_name in list_installed_libraries():
        try:
            backend = get_backend_by_name(library_name)
        except (ValueError, ImportError) as error:
            print(f"\n{library_name} is installed, but not usable: {error}")
            continue
        pca = PCA(standardize=True).fit(backend.from_host(wine.data, backend.accumulation_dtype))
        print(f"\n{library_name} on {backend.device}\n{pca.summary()}")
    plot_path = arguments.plot or _find_unused_plot_path()
    try:
        with write_atomically(plot_path) as temporary_path:
            write_plots(temporary_path, pca, wine.data, wine.cultivar, wine.feature_names)
        print(f"\nThe plots are in {plot_path}")
    except ModuleNotFoundError as error:
        if arguments.plot:
            raise
        print(f"\nNo plots were drawn. {error}")


def _find_unused_plot_path() -> Path:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(f"pca-xp-demo{suffix}.png") for suffix in suffixes)
    return next(path for path in paths if not path.exists())
