"""Runs the output writers of `identify` on each file's result, and filters the rows."""

import errno
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from facecli.errors import FacecliError, OutputError
from facecli.export.ownership import Ownership
from facecli.export.writer import FileResult, OutputWriter, PhotoLibraryGuard
from facecli.formatting import format_count
from facecli.gallery.snapshot import GalleryProvider
from facecli.identification.identify import IdentificationResult
from facecli.identification.query import FileQuery, filter_results
from facecli.media import files
from facecli.names import compute_name_key
from facecli.parallel import FLUSH, Flush, map_ordered
from facecli.pipeline.session import Session
from facecli.types import Row
lazy from facecli.export.albums.entries import CopyEntryType, SymlinkEntryType
lazy from facecli.export.albums.writer import AlbumWriter
lazy from facecli.export.annotate import annotate_image
lazy from facecli.export.annotate_video import annotate_video
lazy from facecli.export.sidecars import SidecarWriter

logger = logging.getLogger(__name__)

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@dataclass(frozen=True)
class OutputOptions:
    """The output options of `identify`.

    Attributes:
        only: The people whose rows and items are written. If it is empty, all people's are.
        query: Selects the files. No output of any other file is written, changed or removed.
        searched_directories: The input directories. It is read after the last file, so it may grow
            during the run.
    """

    only: Sequence[str] = ()
    query: FileQuery = field(default_factory=FileQuery)
    annotate_directory: Path | None = None
    xmp: bool = False
    link_directory: Path | None = None
    copy_directory: Path | None = None
    searched_directories: Sequence[str] = ()

    @cached_property
    def selected_keys(self) -> frozenset[str] | None:
        return frozenset(map(compute_name_key, self.only)) or None


@dataclass
class _WriteJob:
    """The state of one file while the writers process it."""

    result: FileResult
    removal_counts: Counter[str]
    error_reasons: list[str]


def write_outputs(
    results: Iterable[IdentificationResult | Flush],
    output_options: OutputOptions,
    gallery_provider: GalleryProvider,
) -> Iterator[Row]:
    """Yield the selected rows and every error row, each once its file's outputs are written."""
    session, query = gallery_provider.session, output_options.query
    removal_counts: Counter[str] = Counter()
    with ExitStack() as stack:
        stack.callback(_report_removals, removal_counts, session)
        writers = [
            stack.enter_context(closing(writer))
            for writer in _create_writers(output_options, session)
        ]
        logger.debug("Output writers: %s", [writer.item_noun for writer in writers])
        if writers or query.has_names:
            results = _merge_video_parts(results)
        jobs = _create_jobs(filter_results(results, query, session.observer), output_options)
        if parallel_writers := [writer for writer in writers if writer.is_parallel]:
            jobs = map_ordered(partial(_run_writers, parallel_writers), jobs, session.job_count)
        serial_writers = [writer for writer in writers if not writer.is_parallel]
        for job in jobs:
            if job is FLUSH:
                continue
            _run_writers(serial_writers, job)
            removal_counts.update(job.removal_counts)
            ownership = job.result.ownership
            for row in job.result.rows:
                if row.status == "error" or ownership.is_selected(row.name):
                    yield row
            if job.error_reasons:
                reason = "; ".join(dict.fromkeys(job.error_reasons))
                yield Row(job.result.analysis.source.path, "error", reason=reason)
        # A writer cannot tell a deleted file from one that was moved and then filtered out.
        is_filtered = query.has_names or query.has_dates
        selected_keys = frozenset() if is_filtered else output_options.selected_keys
        for writer in writers:
            ownership = Ownership(gallery_provider.get_snapshot_or_empty().identity, selected_keys)
            removal_counts[writer.item_noun] += writer.finish(ownership)


def is_fatal_write_error(error: FacecliError) -> bool:
    """Return whether `error` ends the run, because no further file could be written either."""
    is_disk_full = getattr(error.__cause__, "errno", None) in _DISK_FULL_ERRNOS
    return is_disk_full or isinstance(error, OutputError)


def _create_writers(output_options: OutputOptions, session: Session) -> Iterator[OutputWriter]:
    if output_options.annotate_directory:
        yield AnnotationWriter(output_options.annotate_directory)
    if output_options.xmp:
        yield PhotoLibraryGuard(SidecarWriter(), session.observer)
    inputs, observer = output_options.searched_directories, session.observer
    if output_options.link_directory:
        yield AlbumWriter(output_options.link_directory, SymlinkEntryType(), inputs, observer)
    if output_options.copy_directory:
        yield AlbumWriter(output_options.copy_directory, CopyEntryType(), inputs, observer)


def _create_jobs(
    results: Iterable[IdentificationResult | Flush], output_options: OutputOptions
) -> Iterable[_WriteJob | Flush]:
    for result in results:
        if result is FLUSH:
            yield FLUSH
        else:
            ownership = Ownership(result.identity, output_options.selected_keys)
            yield _WriteJob(FileResult(result.analysis, result.rows, ownership), Counter(), [])


def _run_writers(writers: Sequence[OutputWriter], job: _WriteJob) -> _WriteJob:
    for writer in writers:
        try:
            if removal_count := writer.write(job.result):
                job.removal_counts[writer.item_noun] += removal_count
        except FacecliError as error:
            if is_fatal_write_error(error):
                raise
            job.error_reasons.append(str(error).removesuffix("."))
    return job


def _report_removals(removal_counts: Counter[str], session: Session) -> None:
    if totals := [format_count(total, noun) for noun, total in removal_counts.items() if total]:
        session.observer.note(f"Removed {' and '.join(totals)} that this gallery wrote earlier.")


def _merge_video_parts(
    results: Iterable[IdentificationResult | Flush],
) -> Iterator[IdentificationResult | Flush]:
    """Yield one result per video, because a writer needs all the rows of a file at once."""
    parts: list[IdentificationResult] = []
    for result in results:
        if result is FLUSH or not result.analysis.source.is_video:
            yield result
            continue
        faces = tuple(replace(face, crop=None) for face in result.analysis.faces)
        parts.append(replace(result, analysis=replace(result.analysis, faces=faces)))
        if result.analysis.is_last:
            faces = tuple(face for part in parts for face in part.analysis.faces)
            rows = [row for part in parts for row in part.rows]
            yield replace(result, analysis=replace(result.analysis, faces=faces), rows=rows)
            yield FLUSH
            parts = []


class AnnotationWriter(OutputWriter):
    """Writes an annotated copy of each image or video that has a selected face."""

    item_noun = "annotated copy"
    is_parallel = True

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        files.create_directory(output_directory)

    def write(self, result: FileResult) -> int:
        source, faces = result.analysis.source, result.analysis.faces
        indices = [
            index
            for index, row in enumerate(result.rows[: len(faces)])
            if result.ownership.is_selected(row.name)
        ]
        if not indices:
            return 0
        rows = [result.rows[index] for index in indices]
        if source.is_video:
            intervals = [faces[index].interval for index in indices]
            tracks = [
                (row, interval.trajectory) for row, interval in zip(rows, intervals) if interval
            ]
            annotate_video(tracks, self._output_directory)
        else:
            face_numbers = [index + 1 for index in indices] if len(faces) > 1 else None
            annotate_image(
                rows, source.read_data(), self._output_directory, face_numbers=face_numbers
            )
        return 0
