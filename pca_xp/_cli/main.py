"""The argument parser and the entry point."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from pca_xp._backends.registry import LIBRARY_NAMES, enable_float64_by_default
from pca_xp._cli.bench import add_bench_arguments
from pca_xp._cli.commands import run_demo, run_fit, run_transform
from pca_xp._cli.outputs import handle_interrupts
from pca_xp._cli.reading import SUPPORTED_FORMATS
from pca_xp._cli.reading.options import add_read_options
from pca_xp._core.options import parse_n_components
from pca_xp._model.rotation import ROTATION_METHODS

_OUTPUT_FILE_HELP = "a .npy, Parquet, CSV or TSV file"


class _SingleLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pca-xp: {message}. See '{self.prog} --help'.\n")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib import metadata  # it is slow to import

        versions = (package.version for package in metadata.distributions(name="pca-xp"))
        print(f"pca-xp {next(versions, '(not installed)')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _create_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a column name may not be encodable
        sys.stdout.reconfigure(errors="backslashreplace")
    enable_float64_by_default()
    try:
        with handle_interrupts():
            arguments.run_command(arguments)
    except KeyboardInterrupt:
        print("pca-xp: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # redirect stdout, or its flush at exit would raise again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        print(f"pca-xp: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
    return 0


def _create_parser() -> argparse.ArgumentParser:
    parser = _SingleLineErrorParser(
        prog="pca-xp", description="Exact, fast principal component analysis."
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version")
    add_parser = parser.add_subparsers(dest="command", required=True).add_parser
    _configure_fit(add_parser("fit", help="fit a file and print the variance table"))
    _configure_transform(add_parser("transform", help="apply a saved model to a file"))
    add_bench_arguments(add_parser("bench", help="time every installed backend and peer"))
    _configure_demo(add_parser("demo", help="fit the wine table on each installed backend"))
    return parser


def _configure_fit(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run_command=run_fit)
    add_argument = parser.add_argument
    add_argument("file", type=Path, help=SUPPORTED_FORMATS)
    add_argument(
        "-k",
        type=_parse_n_components_argument,
        metavar="N|RATIO",
        help="components to keep: a count, a variance ratio such as 0.9, mle, parallel (Horn's "
        "parallel analysis) or all (default)",
    )
    add_argument("--no-center", action="store_true", help="do not subtract the column means")
    add_argument("--standardize", action="store_true", help="scale each column to unit variance")
    add_argument("--whiten", action="store_true", help="scale each score to unit variance")
    add_argument(
        "--missing",
        choices=["error", "impute"],
        default="error",
        help="impute estimates missing values by regularized iterative PCA; it requires -k",
    )
    add_argument("--rotate", choices=ROTATION_METHODS, help="rotate the scores and the loadings")
    add_argument("-o", "--output", type=Path, metavar="MODEL", help="save the model")
    add_argument("--scores", type=Path, metavar="FILE", help=_OUTPUT_FILE_HELP)
    add_argument("--loadings", type=Path, metavar="FILE", help=_OUTPUT_FILE_HELP)
    add_argument("--plot", type=Path, metavar="FILE", help="plot to a .png, .svg or .pdf file")
    add_argument("--report", type=Path, metavar="FILE", help="write a self-contained .html page")
    _add_backend_options(parser)
    add_read_options(parser)


def _configure_transform(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run_command=run_transform)
    parser.add_argument("model", type=Path, help="written by 'fit -o' or PCA.save")
    parser.add_argument("file", type=Path, help=SUPPORTED_FORMATS)
    parser.add_argument("-o", "--output", type=Path, required=True, help=_OUTPUT_FILE_HELP)
    parser.add_argument("--rotate", choices=ROTATION_METHODS, help="write the rotated scores")
    _add_backend_options(parser)
    add_read_options(parser)


def _configure_demo(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run_command=run_demo)
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="the plot file (default: pca-xp-demo.png, numbered if that exists)",
    )


def _add_backend_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=LIBRARY_NAMES, help="default: numpy, or on a GPU torch or cupy"
    )
    parser.add_argument("--device", help="such as cpu, cuda or cuda:1")


def _parse_n_components_argument(text: str) -> int | float | str | None:
    try:
        return parse_n_components(text)
    except ValueError as error:  # argparse would replace the message of a ValueError
        raise argparse.ArgumentTypeError(str(error)) from None
