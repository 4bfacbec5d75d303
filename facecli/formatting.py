"""Text formatting: counts, rates, and records as escaped TSV, CSV and JSON Lines."""

import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
lazy import csv

from facecli.types import Box, Row

OutputRecord = Mapping[str, object]
ROW_COLUMNS = (
    "path",
    "status",
    "name",
    "score",
    "threshold",
    "left",
    "top",
    "width",
    "height",
    "reason",
)
TIME_COLUMNS = ("start", "end", "time")
VERIFICATION_COLUMNS = (*ROW_COLUMNS[:4], "distance", *ROW_COLUMNS[4:])
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)

# Control characters, line breaks, and bidirectional overrides, which reorder displayed text.
_CONTROL_CHARACTER_PATTERN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"
)
_SURROGATE_PATTERN = re.compile("[\udc80-\udcff]")
# The characters that start a spreadsheet formula, with their full-width and small forms.
_FORMULA_PREFIX = "[-=+@\uff0d\uff1d\uff0b\uff20\ufe63\ufe66\ufe62\ufe6b]"
# A spreadsheet whose list separator is ";" or a tab starts a new cell here, even within quotes.
_EMBEDDED_FORMULA_PATTERN = re.compile(rf'(?<=[;\t\r\n])(?=[\s"]*{_FORMULA_PREFIX})')
# A formula, or what a spreadsheet would turn into a date or an altered number.
_COERCED_CELL_PATTERN = re.compile(
    rf"\s*{_FORMULA_PREFIX}.*|[\t\r].*|(?![1-9]\d{{0,10}}$)\d[-\d/.,:e+% ]*|true|false",
    re.DOTALL | re.IGNORECASE,
)


def convert_row_to_record(
    row: Row, *, flat: bool, extra_fields: Sequence[str] = ()
) -> OutputRecord:
    """Convert `row` to a mapping from output field names to values.

    Args:
        row: The row to convert. A row from a video always gets `TIME_COLUMNS`.
        flat: Whether every value must be a scalar, as in TSV and CSV.
        extra_fields: Attributes of `row` to add after the standard fields.
    """
    record: dict[str, object] = {
        "path": row.path,
        "status": row.status,
        "name": row.name,
        "score": row.score,
        "threshold": row.threshold,
        "box": row.box,
        "reason": row.reason,
    }
    if flat:
        record |= zip(Box._fields, row.box or ())
        record["candidates"] = "; ".join(
            [f"{candidate.name} ({candidate.score})" for candidate in row.candidates]
        )
    else:
        record["candidates"] = [
            {"name": candidate.name, "score": candidate.score} for candidate in row.candidates
        ]
        record["reason_code"] = row.reason_code
        if row.liveness is not None:
            record["liveness"] = row.liveness
        record["taken"] = row.taken
    if row.start is not None:
        extra_fields = (*extra_fields, *TIME_COLUMNS)
    for field in extra_fields:
        record[field] = getattr(row, field)
    return record


def escape_control_characters(text: str) -> str:
    """Replace control characters and undecodable bytes by backslash escapes, for a terminal."""
    return _SURROGATE_PATTERN.sub(
        lambda match: f"\\x{ord(match[0]) - 0xDC00:02x}", _escape_unsafe_characters(text)
    )


def sanitize_xml_text(text: str) -> str:
    """Escape the characters that XML 1.0 forbids, and strip the whitespace that readers trim."""
    return escape_control_characters(text).translate({0xFFFE: "?", 0xFFFF: "?"}).strip()


def format_tsv_line(values: Iterable[object]) -> str:
    """Format one TSV line with backslash escapes. None is an empty cell."""
    cells = ("" if value is None else str(value) for value in values)
    if os.sep != "\\":  # Windows paths keep their single backslashes
        cells = (cell.replace("\\", "\\\\") for cell in cells)
    return "\t".join(map(_escape_unsafe_characters, cells)) + "\n"


def format_tsv_lines(rows: Sequence[Sequence[object]]) -> str:
    """Like `format_tsv_line` for rows of equal length, with a fast path if nothing is escaped."""
    if not rows:
        return ""
    line_template = "\t".join(["%s"] * len(rows[0])) + "\n"
    text = line_template * len(rows) % tuple(chain.from_iterable(rows))
    separator_count = text.count("\t") + text.count("\n")
    cell_count = len(rows) * len(rows[0])
    content = text.replace("\t", "").replace("\n", "")
    is_plain = content.isprintable() and "\\" not in content and "None" not in content
    if is_plain and separator_count == cell_count:
        return text
    return "".join(map(format_tsv_line, rows))


def format_csv_line(values: Iterable[object]) -> str:
    """Format one CSV line in which a spreadsheet reads every string as text."""
    cells = [_escape_csv_cell(value) if isinstance(value, str) else value for value in values]
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def format_json_line(record: OutputRecord) -> str:
    """Format one JSON line, in which only control characters and surrogates are escaped."""
    line = _JSON_ENCODER.encode(record)
    if line.isascii() and "\x7f" not in line:
        return line + "\n"
    for pattern in (_CONTROL_CHARACTER_PATTERN, _SURROGATE_PATTERN):
        line = pattern.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
    return line + "\n"


def _escape_unsafe_characters(text: str) -> str:
    return _CONTROL_CHARACTER_PATTERN.sub(
        lambda match: match[0].encode("unicode_escape").decode(), text
    )


def _escape_csv_cell(text: str) -> str:
    """Escape control characters, and put an apostrophe before what a spreadsheet would evaluate.

    Tabs and line breaks are kept, since CSV quoting preserves them.
    """
    if not text.isprintable():
        parts = re.split("([\t\r\n])", text)
        text = "".join(
            part if part in "\t\r\n" else escape_control_characters(part) for part in parts
        )
    prefix = "'" if _COERCED_CELL_PATTERN.fullmatch(text) else ""
    return prefix + _EMBEDDED_FORMULA_PATTERN.sub("'", text)


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format a count with its noun, such as "1,200 faces". `plural` defaults to adding "s"."""
    noun = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,} {noun}"


def format_person_count(count: int) -> str:
    return format_count(count, "person", "people")


def format_one_in(rate: float) -> str:
    """Format a rate such as 0.001 as "1 in 1,000"."""
    return f"1 in {round(1 / rate):,}"


def format_percent(rate: float | None) -> str:
    """Format a rate in [0, 1] as a percentage. None is a rate that could not be measured."""
    return "too few trials" if rate is None else f"{100 * rate:.4g}%"
