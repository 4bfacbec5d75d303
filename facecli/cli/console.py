"""Messages and progress on standard error. The rich library is loaded only for a terminal."""

import sys
from contextlib import suppress
from functools import cache

lazy from rich import progress
lazy from rich.console import Console
lazy from rich.progress import Progress

from facecli.formatting import escape_control_characters
from facecli.types import Observer, Row

_progress: Progress | None = None  # the bar that is on screen


def is_terminal() -> bool:
    """Return whether standard error is a terminal."""
    return sys.stderr is not None and sys.stderr.isatty()


@cache
def get_console() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def print_message(message: str, style: str = "") -> None:
    """Print one escaped line on standard error. The rich `style` applies only in a terminal."""
    with suppress(OSError, AttributeError):  # a closed stream must not change the exit code
        if is_terminal():
            get_console().print(escape_control_characters(message), style=style, soft_wrap=True)
        else:
            sys.stderr.write(escape_control_characters(message) + "\n")
            sys.stderr.flush()


def print_error(message: str) -> None:
    stop_progress()
    print_message(f"Error: {message}", "red")


def stop_progress() -> None:
    global _progress
    if _progress:
        _progress.stop()
    _progress = None


def _start_progress(description: str, total: int | None, *, is_download: bool = False) -> None:
    global _progress
    stop_progress()
    _progress = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if is_download else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn(),
        progress.TextColumn("left" if total else ""),
        console=get_console(),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    _progress.add_task(description, total=total)
    _progress.start()


class ConsoleObserver(Observer):
    """Prints each distinct warning once, and shows a progress bar in a terminal.

    Attributes:
        processed_count: The number of files that the current task has completed.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self.counts_first = is_terminal()
        self.processed_count = 0
        self._printed_messages: set[str] = set()
        self._current_task: tuple[str, int | None] | None = None
        self._download_name: str | None = None

    def note(self, message: str) -> None:
        if not self._quiet and message not in self._printed_messages:
            self._printed_messages.add(message)
            print_message(message, "yellow")

    def warn_if_skipped(self, row: Row) -> None:
        if not row:
            self.note(f"Skipped {row.path}: {row.reason}.")

    def begin(self, task: str, photos: int | None) -> None:
        self._current_task = task, photos
        self.processed_count = 0
        if is_terminal() and not self._quiet and photos != 1:
            _start_progress(task, photos)

    def advance(self, photos: int) -> None:
        self.processed_count += photos
        if _progress:
            _progress.advance(_progress.task_ids[0], photos)

    def download(self, name: str, done: int, total: int) -> None:
        self.note(f"Downloading {name} to the cache.")
        if not is_terminal() or self._quiet:
            return
        if name != self._download_name:
            self._download_name = name
            _start_progress("Downloading", total, is_download=True)
        if _progress:
            _progress.update(_progress.task_ids[0], completed=done)
        if done >= total:
            stop_progress()
            if self._current_task:  # restore the bar that the download replaced
                self.begin(*self._current_task)
