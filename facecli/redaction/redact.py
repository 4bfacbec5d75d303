"""The `redact` task: media files in, redacted copies and rows out."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from facecli.embedding.records import NO_FACE
from facecli.errors import FacecliError
from facecli.export.outputs import is_fatal_write_error
from facecli.formatting import format_count
from facecli.identification.rows import build_sample_rejection_row
from facecli.media import files
from facecli.media.source import MediaSource
from facecli.options import RedactionStyle
from facecli.parallel import map_ordered
from facecli.pipeline.session import Session
from facecli.redaction import output_paths
from facecli.redaction.image import redact_image
from facecli.redaction.visibility import VisibilityPolicy
from facecli.types import Observer, Row
lazy from facecli.redaction.video import redact_video

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RedactionJob:
    """One source and the path of its copy. With an `error_reason`, nothing may be written."""

    source: MediaSource
    output_path: Path
    error_reason: str | None = None


def redact_sources(
    sources: Sequence[MediaSource],
    output_directory: Path,
    policy: VisibilityPolicy,
    *,
    input_directories: Sequence[str],
    style: RedactionStyle,
    session: Session,
) -> Iterator[Row]:
    """Write a redacted copy of each source, and yield its rows once the copy is complete.

    Every earlier copy of these sources is deleted before the first new one is written, so neither
    a failure nor an interruption leaves a copy that was made under an earlier selection of people.

    Args:
        sources: The images and videos.
        output_directory: Created if it is missing.
        policy: Decides which faces stay visible.
        input_directories: The directories that were searched for `sources`.
        style: How to fill a mask.
        session: Provides the thread count and the observer.

    Raises:
        FacecliError: `output_directory` is an input directory, or cannot be written at all.
    """
    output_paths.validate_output_directory(output_directory, input_directories)
    jobs = _create_jobs(sources, input_directories, output_directory)
    session.observer.begin("Redacting", len(jobs))
    run_job = partial(_run_job, policy=policy, style=style, job_count=session.job_count)
    for is_video, group in groupby(jobs, lambda job: job.source.is_video):
        group_jobs = list(group)
        if is_video:  # a video takes every core for itself
            results: Iterable[list[Row]] = map(run_job, group_jobs)
        else:
            results = map_ordered(run_job, group_jobs, session.job_count, prefetch_count=4)
        for rows in results:
            yield from rows
            session.observer.advance(1)
    _report_other_media(output_directory, jobs, session.observer)


def _create_jobs(
    sources: Sequence[MediaSource], input_directories: Sequence[str], output_directory: Path
) -> list[_RedactionJob]:
    """List the sources once each, assign their output paths, and delete their earlier copies."""
    unique_sources: dict[object, MediaSource] = {}
    for index, source in enumerate(sources):
        if not output_paths.is_earlier_output(source, output_directory):
            is_file = source.in_memory_data is None
            key = os.path.abspath(source.path) if is_file else index  # noqa: PTH100
            unique_sources.setdefault(key, source)
    sources = list(unique_sources.values())
    files.create_directory(output_directory)
    real_input_paths = {
        os.path.realpath(source.path) for source in sources if os.path.lexists(source.path)
    }
    jobs = []
    paths = output_paths.assign_output_paths(sources, input_directories, output_directory)
    for source, path in zip(sources, paths):
        try:
            output_paths.remove_earlier_copy(path, real_input_paths)
            jobs.append(_RedactionJob(source, path))
        except FacecliError as error:
            jobs.append(_RedactionJob(source, path, str(error).removesuffix(".")))
    return jobs


def _run_job(
    job: _RedactionJob, *, policy: VisibilityPolicy, style: RedactionStyle, job_count: int
) -> list[Row]:
    source, output_path = job.source, job.output_path
    if job.error_reason:
        return [Row(source.path, "error", reason=job.error_reason)]
    logger.debug("Redacting %s to %s", source.path, output_path)
    try:
        if source.is_video:
            rows = redact_video(source, output_path, policy, style=style, job_count=job_count)
        else:
            rows = redact_image(source, output_path, policy, style=style)
    except FacecliError as error:
        if is_fatal_write_error(error):
            raise
        return [Row(source.path, "error", reason=str(error).removesuffix("."))]
    rows = rows or [build_sample_rejection_row(source.path, NO_FACE)]
    return [replace(row, output=os.fspath(output_path)) for row in rows]


def _report_other_media(
    output_directory: Path, jobs: Iterable[_RedactionJob], observer: Observer
) -> None:
    """Warn of files that would be published with the copies, such as a deleted source's copy."""
    written_paths = {job.output_path for job in jobs if not job.error_reason}
    if paths := output_paths.list_other_media(output_directory, written_paths):
        observer.note(
            f"{output_directory} also holds {format_count(len(paths), 'media file')} "
            f"that this run did not write, such as {paths[0]}: check before publishing it."
        )
