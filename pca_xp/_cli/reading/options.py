"""The options for reading a file, and the columns that they refer to."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from pca_xp._data.frames import format_names

WHITESPACE = " "  # as a delimiter: any run of spaces and tabs
_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", r"\t": "\t"} | dict.fromkeys(
    ("space", "whitespace"), WHITESPACE
)


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. A column is specified by its name or its number, counted from 1."""

    label_column: str | None = None
    skipped_columns: Sequence[str] = ()
    selected_columns: Sequence[str] = ()  # lists of columns and ranges; empty selects all numeric
    missing_policy: Literal["error", "drop", "keep"] = "error"  # "keep" returns NaN
    imputation_hint: str = ""  # how the subcommand can estimate a missing value, if it can
    keeps_empty_rows: bool = False  # False drops rows such as ",,", which often only space a table
    keeps_totals: bool = False
    transpose: bool = False
    sheet: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None  # None detects it
    decimal_mark: str | None = None  # None detects it
    header_line: int | None = None  # None detects it; 0 means that there is no header
    data_line: int | None = None  # the first line below the header and its annotations
    feature_names: Sequence[str] | None = None  # those of a model
    feature_count: int | None = None  # that of a model

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        """Return the options that `add_read_options` defines."""
        names = (option.name for option in fields(cls) if option.name in arguments)
        return cls(**{name: getattr(arguments, name) for name in names})


def add_read_options(parser: argparse.ArgumentParser) -> None:
    """Add the options from which `ReadOptions.from_arguments` creates its result."""
    group = parser.add_argument_group("reading tables (COLUMN is a name or a number from 1)")

    def add_option(flag: str, destination: str, metavar: str, text: str, **options: Any) -> None:
        group.add_argument(flag, dest=destination, metavar=metavar, help=text, **options)

    repeatable: dict[str, Any] = {"action": "append", "default": []}
    add_option("--columns", "selected_columns", "LIST", "use only these: a,b or 2-5", **repeatable)
    add_option("--skip", "skipped_columns", "LIST", "exclude these; repeatable", **repeatable)
    add_option("--label", "label_column", "COLUMN", "copy to the scores and color the plot by it")
    group.add_argument("--transpose", action="store_true", help="the file's columns are samples")
    group.add_argument(
        "--drop-missing",
        dest="missing_policy",
        action="store_const",
        const="drop",
        default="error",
        help="drop rows that have missing values",
    )
    group.add_argument(
        "--keep-totals",
        dest="keeps_totals",
        action="store_true",
        help="use a row that is the sum or the mean of the others as data",
    )
    add_option("--sheet", "sheet", "SHEET", "a name or a number (default: the first visible one)")
    add_option("--header-line", "header_line", "N", "0 for no header", type=_parse_line_number)
    add_option("--data-line", "data_line", "N", "the first line of data", type=_parse_line_number)
    add_option("--delimiter", "delimiter", "CHAR", "or tab or whitespace", type=_parse_delimiter)
    add_option("--decimal", "decimal_mark", "MARK", ". or , (default: detect)", choices=[".", ","])
    add_option("--encoding", "encoding", "NAME", "such as cp1252 (default: utf-8)", default="utf-8")


def find_index(names: list[str], text: str, option_name: str, noun: str = "column") -> int:
    """Return the index for a name, or else for a number counted from 1."""
    if text in names:
        return names.index(text)
    if text.isdecimal() and 1 <= int(text) <= len(names):
        return int(text) - 1
    raise ValueError(
        f"{option_name} {text} matches no {noun}. Pass a number from 1 to {len(names)}, or one "
        f"of {format_names(names)}."
    )


def select_columns(names: list[str], options: ReadOptions) -> tuple[list[int], dict[int, str]]:
    """Return the indices that --columns and --skip leave, and the reason for each other index."""
    selected = _find_indices(names, options.selected_columns, "--columns") or range(len(names))
    reasons = dict.fromkeys(sorted({*range(len(names))} - {*selected}), "not in --columns")
    reasons |= dict.fromkeys(_find_indices(names, options.skipped_columns, "--skip"), "--skip")
    if len(reasons) == len(names):
        raise ValueError("--skip excludes every column. Skip fewer.")
    return [index for index in selected if index not in reasons], reasons


def _find_indices(names: list[str], selections: Sequence[str], option_name: str) -> list[int]:
    """Return the indices for lists such as "a,b", "2-5", "a:d" or "3-"."""

    def expand_item(item: str) -> Sequence[int]:
        for separator in () if item in names else re.finditer("[-:]", item):
            ends = item[: separator.start()] or names[0], item[separator.end() :] or names[-1]
            if all(end in names or end.isdecimal() for end in ends):
                first, last = (find_index(names, end, option_name) for end in ends)
                if first > last:
                    raise ValueError(f"{option_name} {item} is an empty range. Swap its ends.")
                return range(first, last + 1)
        return [find_index(names, item, option_name)]

    items = (i for text in selections for i in ([text] if text in names else text.split(",")))
    return list(dict.fromkeys(index for item in items for index in expand_item(item.strip())))


def _parse_line_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer >= 0")
    return int(text)


def _parse_delimiter(text: str) -> str:
    delimiter = _DELIMITER_NAMES.get(text, text)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        names = ", ".join(_DELIMITER_NAMES)
        raise argparse.ArgumentTypeError(f"{text!r} is not one ASCII character or one of {names}")
    return delimiter
