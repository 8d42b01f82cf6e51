"""From a path and the command's options to a `Table`.

`text` and `parquet` open a file as a `TableSource`, and `assembly` makes a `Table` of it.
"""

from pathlib import Path

import numpy as np

from pca_xp._cli.reading.options import ReadOptions
from pca_xp._cli.reading.table import Table, create_array_table
from pca_xp._core.errors import import_optional_dependency

STANDARD_INPUT = Path("-")
PARQUET_SUFFIXES = (".parquet", ".pq")
_ARROW_SUFFIXES = (".feather", ".arrow", ".arrows", ".ipc")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BINARY_SUFFIXES = (".npy", *PARQUET_SUFFIXES, *_ARROW_SUFFIXES, *_SPREADSHEET_SUFFIXES)
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_BINARY_SUFFIXES, *_COMPRESSIONS)
# Any other suffix is read as text.
_UNSUPPORTED_SUFFIXES = frozenset(
    ".json .jsonl .ndjson .xml .html .pdf .docx .zip .tar .7z .xz .npz .h5 .hdf5 .h5ad .nc .mat "  # noqa: SIM905
    ".mtx .rds .rdata .sav .dta .sas7bdat .pkl .pickle .pt .safetensors .sqlite .db .orc".split()
)
SUPPORTED_FORMATS = (
    "delimited or whitespace-separated text (also .gz, .zst or .bz2, or - for standard input), "
    ".xlsx, .xls, .ods, Parquet (a file or a directory), Feather or .npy"
)


def format_input_name(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_table(path: Path, options: ReadOptions) -> Table:
    """Read a file in one of the `SUPPORTED_FORMATS`. Raises ValueError or OSError."""
    if path != STANDARD_INPUT and not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    name = format_input_name(path)
    try:
        return _read_file(path, options)
    except UnicodeError as error:
        location = f" ({error})" if type(error) is UnicodeError else ""
        raise ValueError(
            f"{name} is not {options.encoding} text{location}. Pass its --encoding (cp1252 and "
            f"utf-16 are common), or a file in a supported format: {SUPPORTED_FORMATS}."
        ) from error
    except (ValueError, EOFError) as error:
        raise ValueError(f"{name}: {error}") from error
    except OSError as error:
        raise OSError(f"{name}: {error}") from error


def _read_file(path: Path, options: ReadOptions) -> Table:
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    inner_suffix = Path(path.stem).suffix.lower() if suffix in _COMPRESSIONS else ""
    if {suffix, inner_suffix} & _UNSUPPORTED_SUFFIXES or inner_suffix in _BINARY_SUFFIXES:
        raise ValueError(
            f"the format {inner_suffix}{suffix} is not supported. Pass {SUPPORTED_FORMATS}."
        )
    if options.sheet is not None and suffix not in _SPREADSHEET_SUFFIXES:
        raise ValueError("--sheet requires a spreadsheet. Omit it.")
    if suffix == ".npy":
        return create_array_table(np.lib.format.open_memmap(path, "r"), options)
    import_optional_dependency("pyarrow", "cli")
    from pca_xp._cli.reading import assembly, parquet, text  # they import PyArrow

    if suffix in _SPREADSHEET_SUFFIXES:
        return assembly.assemble_table(text.open_spreadsheet(path, options), options)
    if suffix in _BINARY_SUFFIXES:
        source = parquet.open_dataset(path, is_parquet=suffix in PARQUET_SUFFIXES)
        return assembly.assemble_table(source, options)
    file_path = None if path == STANDARD_INPUT else path
    with text.open_text(file_path, _COMPRESSIONS.get(suffix), options) as source:
        return assembly.assemble_table(source, options)
