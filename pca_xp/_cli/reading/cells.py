"""Classification of text cells as numbers, missing values or text."""

import re
from collections import Counter

MISSING_VALUE_TOKENS = frozenset(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", ".", "..", "***"]
)
MINUS_SIGNS = "\u2212\u2013"
_GROUPING_CHARACTERS = "' \u00a0\u202f\u2019"

# Both are keyed by decimal mark. The syntax is valid for both `re` and Arrow.
THOUSANDS_SEPARATORS = {".": f"[,{_GROUPING_CHARACTERS}]", ",": f"[.{_GROUPING_CHARACTERS}]"}
NUMBER_PATTERNS = {
    mark: (
        rf"^[-+{MINUS_SIGNS}]?(([1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+|[0-9]+)(\{mark}[0-9]*)?"
        rf"|\{mark}[0-9]+)([eE][-+]?[0-9]+)?$"
    )
    for mark, separator in THOUSANDS_SEPARATORS.items()
}
ANY_NUMBER_PATTERN = "|".join(NUMBER_PATTERNS.values())
_match_number = re.compile(ANY_NUMBER_PATTERN).match
_match_placeholder = re.compile(
    r"n\.? ?[ad]\.?|n/d|<? ?(bdl|lo[dq])|missing|unknown|error|-+|[-+]?inf(inity)?|#\S+[!?]"
    r"|[<>≤≥] ?[\d.,]+",
    re.IGNORECASE,
).fullmatch
# A number with a unit or a prefix, or several numbers that the delimiter did not separate.
_match_malformed_number = re.compile(
    r"(?!\d+\.\d+\.\d+$|\d+[A-H]$)"  # 31.12.2024 and 1A are names
    r"[-+(]?([$€£¥<>≤≥~]?) ?[-+]?\d[\d.,]*+(?:[\s;|]++[-+]?[\d.,][-+\d.,eE]*+)* ?([^\d.,\s]{0,6})"
).fullmatch


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_VALUE_TOKENS


def is_number(cell: str) -> bool:
    return bool(_match_number(cell.strip()))


def is_name(cell: str) -> bool:
    """Return whether `cell` is text other than a substitute for a number, such as n.d. or <0.5."""
    return not (is_missing(cell) or is_number(cell) or _match_placeholder(cell.strip()))


def is_mostly_numeric(cells: list[str]) -> bool:
    """Return whether at least half of `cells` are numbers, counting one unit such as % or kg."""
    names = [cell.strip() for cell in cells if is_name(cell)]
    if not names:
        return any(map(is_number, cells))
    unit_counts = Counter(match.groups() for match in map(_match_malformed_number, names) if match)
    return 2 * (len(names) - max(unit_counts.values(), default=0)) <= len(cells)
