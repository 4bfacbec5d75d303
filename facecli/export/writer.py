"""The protocol that every file output of `identify` implements."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from facecli.embedding.records import SourceAnalysis
from facecli.export.ownership import Ownership
from facecli.formatting import format_count
from facecli.media.foreign_directories import is_in_photo_library
from facecli.types import Observer, Row


@dataclass(frozen=True, slots=True)
class FileResult:
    """The complete result for one image or video.

    Attributes:
        analysis: The source, its faces and its content digest.
        rows: One for each face, in order, then one for a sample rejection. `only` is not applied.
        ownership: What the run may add, change or remove for this file.
    """

    analysis: SourceAnalysis
    rows: Sequence[Row]
    ownership: Ownership

    @property
    def has_error(self) -> bool:
        """Whether the rows may be incomplete, in which case nothing may be removed."""
        return any(row.status == "error" for row in self.rows)


class OutputWriter(Protocol):
    """One kind of output. Subclass it to inherit the defaults.

    Attributes:
        item_noun: What the count of removals counts, in the singular, such as "tag".
        is_parallel: Whether `write` runs on worker threads, for several files at once. Otherwise
            it runs on the caller's thread, in input order.
    """

    item_noun: str
    is_parallel: bool

    def write(self, result: FileResult) -> int:
        """Update the output for one file, and return the number of items removed.

        Raises:
            OutputError: No further file can be written, which ends the run, as a full disk does.
            FacecliError: This file failed. It becomes an error row, and the run continues.
        """

    def finish(self, ownership: Ownership) -> int:
        """Clean up after the last file of a complete run; return the number of items removed."""
        return 0

    def close(self) -> None:
        """Save pending state and release resources, however the run ended."""
        return


class PhotoLibraryGuard(OutputWriter):
    """Withholds the files of a photo library from a writer that writes next to its input."""

    def __init__(self, writer: OutputWriter, observer: Observer) -> None:
        self._writer, self._observer = writer, observer
        self.item_noun, self.is_parallel = writer.item_noun, writer.is_parallel
        self._is_in_photo_library = lru_cache(256)(is_in_photo_library)
        self._skipped_paths: list[str] = []

    def write(self, result: FileResult) -> int:
        path = result.analysis.source.path
        if not self._is_in_photo_library(os.path.split(path)[0]):
            return self._writer.write(result)
        if any(result.rows):
            self._skipped_paths.append(path)
        return 0

    def finish(self, ownership: Ownership) -> int:
        if self._skipped_paths:
            self._observer.note(
                f"Wrote no {self.item_noun}s for "
                f"{format_count(len(self._skipped_paths), 'file')} inside "
                "another program's photo library, which only that program may change."
            )
        return self._writer.finish(ownership)

    def close(self) -> None:
        self._writer.close()
