"""Tables for a terminal."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from facecli.cli import console
from facecli.formatting import OutputRecord, escape_control_characters
from facecli.types import Box

STATUS_STYLES = {
    "match": "green",
    "enrolled": "green",
    "unchanged": "dim",
    "error": "red",
    "no_match": "red",
}
MAX_RICH_ROW_COUNT = 300  # rich takes about 1 ms for each row, so longer tables are plain text
MAX_TABLE_WIDTH = 120  # in terminal columns, like all widths here
COLUMN_GAP = 2
STATUS_WIDTH = len("unchanged")
NUMBER_WIDTH = len("-0.1234")
COORDINATE_WIDTH = 5
EMBEDDING_PREVIEW_WIDTH = 40
NAME_WIDTH_FRACTION = 0.35  # of the width that the name and the path share


def print_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a complete table. None is an empty cell, and a tuple is a cell of several lines."""
    if len(rows) > MAX_RICH_ROW_COUNT:
        _print_plain_table(headers, rows)
        return
    table = _create_table(*(Column(header, overflow="fold") for header in headers))
    for row in rows:
        table.add_row(*(Text("\n".join(_format_lines(value))) for value in row))
    _get_stdout_console().print(table)


def shorten_path(path: str, max_width: int) -> str:
    """Replace leading directories by an ellipsis until `path` fits. The file name stays whole."""
    parts = path.split(os.sep)  # noqa: PTH206 - a Path would normalize the spelling
    for first_index in range(1, len(parts)):
        if cell_len(path) <= max_width:
            break
        path = os.sep.join(["…", *parts[first_index:]])  # noqa: PTH118
    return path


def get_table_width() -> int:
    return min(_get_stdout_console().width, MAX_TABLE_WIDTH)


class _StreamingTable(ABC):
    """A table with fixed column widths, so that it can be printed row by row.

    A row's notes follow it on indented lines of the table's full width.
    """

    def __init__(self, text_widths: dict[str, int], number_widths: dict[str, int]) -> None:
        """Lay out the path, then text and number columns with these headers and widths."""
        self._column_widths = text_widths | number_widths
        self._number_fields = list(number_widths)
        fixed_width = sum(width + COLUMN_GAP for width in self._column_widths.values())
        self._path_width = max(1, get_table_width() - fixed_width)
        self._is_header_printed = False

    def print_records(self, records: Iterable[OutputRecord]) -> None:
        stdout = _get_stdout_console()
        for record in records:
            with stdout:  # buffers the output, so that a progress bar is redrawn once
                stdout.print(self._create_row(record))
                for note in filter(None, self._list_notes(record)):
                    text = Text(_format_value(note), "dim", overflow="fold")
                    stdout.print(Padding.indent(text, COLUMN_GAP), width=get_table_width())
            self._is_header_printed = True

    @abstractmethod
    def _list_notes(self, record: OutputRecord) -> list[object]:
        """Return the lines to print under the row. Empty values are skipped."""

    def _create_row(self, record: OutputRecord) -> Table:
        columns = [Column("photo", width=self._path_width, overflow="fold")]
        cells = [Text(shorten_path(_format_value(record["path"]), self._path_width))]
        for field, width in self._column_widths.items():
            is_number = field in self._number_fields
            justify: JustifyMethod = "right" if is_number else "left"
            columns.append(Column(field, width=width, justify=justify, overflow="fold"))
            cells.append(_format_cell(field, record.get(field)))
        table = _create_table(*columns, show_header=not self._is_header_printed)
        table.add_row(*cells)
        return table


class RowTable(_StreamingTable):
    """The table of `Row` records."""

    def __init__(self, extra_fields: Sequence[str], *, lists_candidates: bool) -> None:
        number_fields = ["score"]
        number_fields += [field for field in extra_fields if field not in ("time", "clock")]
        if "distance" in extra_fields:
            number_fields.append("threshold")
        number_widths = {field: max(NUMBER_WIDTH, len(field)) for field in number_fields}
        fixed_width = STATUS_WIDTH + sum(width + COLUMN_GAP for width in number_widths.values())
        name_width = max(1, round((get_table_width() - fixed_width) * NAME_WIDTH_FRACTION))
        super().__init__({"status": STATUS_WIDTH, "name": name_width}, number_widths)
        self._note_fields = ["clock", "reason"]
        if lists_candidates:
            self._note_fields.append("candidates")

    def _list_notes(self, record: OutputRecord) -> list[object]:
        return [record.get(field) for field in self._note_fields]


class DetectionTable(_StreamingTable):
    """The table of `detect`'s flat records. It omits the landmarks and abbreviates embeddings."""

    def __init__(self) -> None:
        fields = ("face", *Box._fields, "confidence")
        super().__init__({}, {field: max(COORDINATE_WIDTH, len(field)) for field in fields})

    def _list_notes(self, record: OutputRecord) -> list[object]:
        notes = [record["reason"], record.get("crop")]
        if record.get("start") is not None:
            notes.append(f"from {record['start']:.1f} s to {record['end']:.1f} s")
        if embedding := record.get("embedding"):
            notes.append(f"embedding: {str(embedding)[:EMBEDDING_PREVIEW_WIDTH]}…")
        return notes


@cache
def _get_stdout_console() -> Console:
    """Return the progress bar's console if it shares the terminal, so that rows print above it."""
    shares_terminal = sys.stdout.isatty() and console.is_terminal()
    return console.get_console() if shares_terminal else Console()


def _create_table(*columns: Column, show_header: bool = True) -> Table:
    return Table(
        *columns,
        box=box.SIMPLE_HEAD,
        padding=(0, COLUMN_GAP - 1, 0, 0),  # the box adds one space between columns
        pad_edge=False,
        show_edge=False,
        show_header=show_header,
    )


def _print_plain_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    columns = [
        [header, *_format_column([row[index] for row in rows])]
        for index, header in enumerate(headers)
    ]
    for column in columns[:-1]:
        width = max(map(len, column)) + COLUMN_GAP
        column[:] = [cell.ljust(width) for cell in column]
    print("\n".join(map(str.rstrip, map("".join, zip(*columns)))), flush=True)


def _format_column(values: Sequence[object]) -> list[str]:
    """Format each value on one line, with a fast path for integers and printable text."""
    if set(map(type, values)) <= {str, int}:
        cells = list(map(str, values))
        if "".join(cells).isprintable():
            return cells
    return [" ".join(_format_lines(value)) for value in values]


def _format_value(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if isinstance(value, float) else escape_control_characters(str(value))


def _format_lines(value: object) -> list[str]:
    values = value if isinstance(value, tuple) else (value,)
    return [_format_value(line) for line in values if line is not None]


def _format_cell(field: str, value: object) -> Text:
    if field == "status":
        return Text(str(value), STATUS_STYLES.get(str(value), "yellow"))
    is_time = isinstance(value, float) and field in ("start", "end")
    return Text(f"{value:.1f}" if is_time else _format_value(value))
