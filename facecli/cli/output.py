"""Results on standard output, as a table, TSV, CSV or JSON Lines."""

import errno
import os
import stat
import sys
from collections.abc import Iterable, Sequence

from facecli import formatting
from facecli.cli import console
from facecli.formatting import OutputRecord
from facecli.types import Row
lazy from facecli.cli.tables import RowTable, print_table
lazy from facecli.media.formats import is_video

EXIT_MATCH, EXIT_NO_MATCH, EXIT_UNDECIDED = 0, 1, 3
BYTE_ORDER_MARK = "\ufeff"


def write_stdout(text: str) -> None:
    """Write and flush `text`.

    Raises:
        BrokenPipeError: If the reader has closed the pipe, on any platform.
    """
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        if error.errno == errno.EINVAL:  # Windows reports a closed pipe this way
            raise BrokenPipeError(errno.EPIPE, error.strerror) from error
        raise


class RecordWriter:
    """Streams records as TSV, CSV or JSON Lines. JSON ignores `columns` and has every field."""

    def __init__(self, output_format: str, columns: Sequence[str]) -> None:
        self._output_format = output_format
        self._columns = columns
        self._pending_header = ""
        if output_format == "csv":
            # Excel needs a byte order mark to read UTF-8, but it would disturb a script in a pipe.
            prefix = BYTE_ORDER_MARK if _is_stdout_new_file() else ""
            self._pending_header = prefix + formatting.format_csv_line(columns)

    def write_records(self, records: Iterable[OutputRecord]) -> None:
        """Write `records`. The first call also writes the CSV header, even with no records."""
        write_stdout(self._pending_header + "".join(map(self._format_record, records)))
        self._pending_header = ""

    def _format_record(self, record: OutputRecord) -> str:
        if self._output_format == "jsonl":
            return formatting.format_json_line(record)
        values = [record.get(column) for column in self._columns]
        if self._output_format == "csv":
            return formatting.format_csv_line(values)
        # TSV has no header, so a video whose path came from standard input can add its times.
        if "start" in record and "start" not in self._columns:
            values += [record[column] for column in formatting.TIME_COLUMNS]
        return formatting.format_tsv_line(values)


def print_records(
    output_format: str, columns: Sequence[str], records: Sequence[OutputRecord]
) -> None:
    """Print a complete list of records. JSON has every field, and other formats `columns`."""
    if output_format == "jsonl":
        console.stop_progress()
        RecordWriter(output_format, columns).write_records(records)
        return
    rows = [[record.get(column) for column in columns] for record in records]
    print_rows(output_format, columns, rows)


def print_rows(
    output_format: str, columns: Sequence[str], rows: Sequence[Sequence[object]]
) -> None:
    """Print a complete list of rows, each with one value for each of `columns`."""
    console.stop_progress()
    if output_format == "table":
        print_table([column.replace("_", " ") for column in columns], rows)
    elif output_format == "tsv":
        write_stdout(formatting.format_tsv_lines(rows))
    else:
        RecordWriter(output_format, columns).write_records(dict(zip(columns, row)) for row in rows)


class RowPrinter:
    """Streams `Row` results in any output format."""

    def __init__(
        self, output_format: str, extra_fields: Sequence[str] = (), *, top: int = 1
    ) -> None:
        """Create a printer.

        Args:
            output_format: "table", "tsv", "csv" or "jsonl".
            extra_fields: Attributes of `Row` to print after the standard columns.
            top: The number of candidates in a row. Above 1, they get a column.
        """
        self._extra_fields = extra_fields
        self._is_flat = output_format != "jsonl"
        if output_format == "table":
            self._write_records = RowTable(extra_fields, lists_candidates=top > 1).print_records
            return
        is_verification = "distance" in extra_fields
        columns = (
            [*formatting.VERIFICATION_COLUMNS] if is_verification else [*formatting.ROW_COLUMNS]
        )
        if top > 1:
            columns.append("candidates")
        columns += [field for field in extra_fields if field not in columns]
        self._write_records = RecordWriter(output_format, columns).write_records

    def print_header(self) -> None:
        """Print the CSV header unless it is printed already. Other formats print nothing."""
        self.print_rows([])

    def print_rows(self, rows: Iterable[Row]) -> None:
        self._write_records(
            formatting.convert_row_to_record(
                row, flat=self._is_flat, extra_fields=self._extra_fields
            )
            for row in rows
        )


def get_time_columns(paths: Sequence[str], include_videos: bool) -> Sequence[str]:
    """Return the time columns if the inputs can include a video, and otherwise none."""
    return formatting.TIME_COLUMNS if include_videos or any(map(is_video, paths)) else ()


def print_verification_row(output_format: str, row: Row, *, quiet: bool) -> int:
    """Print the row of `verify` or `compare`, and return its exit code."""
    is_decided = row.status in ("match", "no_match")
    if not quiet:
        RowPrinter(output_format, ["distance"]).print_rows([row])
        if not is_decided and output_format != "table":
            console.print_message(f"{row.path}: {row.reason}.", "yellow")
    if not is_decided:
        return EXIT_UNDECIDED
    return EXIT_MATCH if row else EXIT_NO_MATCH


def _is_stdout_new_file() -> bool:
    file_status = os.fstat(sys.stdout.fileno())
    return stat.S_ISREG(file_status.st_mode) and file_status.st_size == 0
