"""Parallel analysis of many images and videos, with the face index as an optional cache."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from facecli.embedding.records import (
    NO_FACE,
    AlignedFace,
    AnalyzedFace,
    SampleRejection,
    SourceAnalysis,
)
from facecli.embedding.spec import ModelSpec
from facecli.errors import PhotoError
from facecli.media.source import MediaSource
from facecli.parallel import FLUSH, Flush, Precomputed, map_batches
from facecli.pipeline.capture_dates import CaptureDateReader, stat_regular_file
from facecli.pipeline.face_pipeline import Pipeline
from facecli.pipeline.index import FaceIndex, get_stat_signature
from facecli.pipeline.session import Session
lazy from facecli.pipeline.video_analysis import analyze_video

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnalysisOptions:
    """The options of `analyze_sources`.

    Attributes:
        index_path: The face index, or None to analyze every file.
        keep_trajectories: Record each track's boxes. The index does not store them, so videos are
            then always analyzed.
        digests: Set `SourceAnalysis.digest` even without an index.
        searched_directories: The input directories, whose deleted files leave the index. It is
            read after the last source, so it may grow during the run.
        date_filter: Receives each file's capture date. A file that it refuses is not decoded, and
            its analysis has neither faces nor a rejection.
    """

    index_path: Path | None = None
    keep_trajectories: bool = False
    digests: bool = False
    searched_directories: Sequence[str] = ()
    date_filter: Callable[[str | None], bool] | None = None


class _IndexEntry(NamedTuple):
    """A file's key in the index."""

    path: str
    stat_signature: str


class _Job(NamedTuple):
    """A source to analyze. It has an `entry` if it is a regular file and there is an index."""

    source: MediaSource
    entry: _IndexEntry | None
    capture_date: str | None


_Faces = list[AlignedFace] | tuple[AnalyzedFace, ...] | SampleRejection
_DetectionStageResult = tuple[_Job, bytes | None, _Faces]
_EmbeddingStageResult = tuple[SourceAnalysis, _IndexEntry | None]


def analyze_sources(
    sources: Iterable[MediaSource | Flush],
    session: Session,
    spec: ModelSpec,
    options: AnalysisOptions,
) -> Iterator[list[SourceAnalysis] | Flush]:
    """Detect and embed the faces of `sources` with the models of `spec`.

    Yields:
        Batches of analyses in input order: one for an image, and several for a video, of which the
        last has `is_last`. Each `FLUSH` of `sources` is yielded after the results that precede it.

    Raises:
        IndexFileError: The index is damaged or not writable. An unreadable source raises nothing;
            its analysis has an "error" rejection.
    """
    pipeline = session.get_pipeline(spec)
    if options.index_path is None:
        pipeline.load_models()
        analyzer = _BatchAnalyzer(pipeline, session.job_count, None, options)
        yield from analyzer.analyze_sources(sources)
        return
    logger.debug("Using the index %s", options.index_path)
    with FaceIndex(options.index_path, spec) as index:
        analyzer = _BatchAnalyzer(pipeline, session.job_count, index, options)
        yield from analyzer.analyze_sources(sources)
        # A skipped file may have been moved, in which case only its former path holds its entry.
        if not analyzer.has_skipped_files:
            roots = filter(os.path.isdir, analyzer.input_roots.union(options.searched_directories))
            index.remove_deleted_files(map(os.path.realpath, roots), analyzer.seen_paths)


class _BatchAnalyzer:
    def __init__(
        self, pipeline: Pipeline, job_count: int, index: FaceIndex | None, options: AnalysisOptions
    ) -> None:
        self._pipeline, self._job_count, self._index = pipeline, job_count, index
        self._keep_trajectories, self._needs_digests = options.keep_trajectories, options.digests
        self._resolve_directory: Callable[[str], str] = lru_cache(256)(os.path.realpath)
        self._date_reader, self._date_filter = CaptureDateReader(index), options.date_filter
        self.has_skipped_files = False
        self.input_roots: set[str] = set()
        self.seen_paths: set[str] = set()

    def analyze_sources(
        self, sources: Iterable[MediaSource | Flush]
    ) -> Iterator[list[SourceAnalysis] | Flush]:
        # Images are analyzed concurrently. A video uses every worker thread on its own.
        for is_image, consecutive_sources in groupby(sources, _is_image):
            if is_image:
                yield from self._analyze_images(consecutive_sources)
                continue
            for source in consecutive_sources:
                if source is FLUSH:
                    yield FLUSH
                else:
                    yield from ([part] for part in self._analyze_video(source))

    def _analyze_images(
        self, sources: Iterable[MediaSource | Flush]
    ) -> Iterator[list[SourceAnalysis]]:
        jobs = (self._create_image_job(source) for source in sources if source is not FLUSH)
        for batch in map_batches(self._detect_faces, self._embed_faces, jobs, self._job_count):
            for analysis, entry in batch:
                logger.debug("Analyzed %s: faces=%d", analysis.source.path, len(analysis.faces))
                self._store_in_index(analysis, entry)
            yield [analysis for analysis, _ in batch]

    def _resolve_path(self, path: str) -> str:
        directory, name = os.path.split(path)
        return self._resolve_directory(directory).rstrip(os.sep) + os.sep + name

    def _create_job(self, source: MediaSource) -> _Job | SourceAnalysis:
        """Return the job for `source`, or an empty analysis if the date filter excludes it."""
        status = stat_regular_file(source.path) if source.in_memory_data is None else None
        entry = self._create_entry(source, status)
        try:
            path = entry.path if entry else source.path
            capture_date = self._date_reader.read_date(source, path, status)
        except PhotoError:  # the analysis reports the cause
            return _Job(source, entry, None)
        if self._date_filter and not self._date_filter(capture_date):
            self.has_skipped_files = True
            return SourceAnalysis(source, capture_date=capture_date)
        return _Job(source, entry, capture_date)

    def _create_image_job(self, source: MediaSource) -> _Job | Precomputed[_EmbeddingStageResult]:
        job = self._create_job(source)
        if isinstance(job, SourceAnalysis):
            return Precomputed((job, None))
        if cached := self._find_cached(job):
            return Precomputed((_create_analysis(job, *cached), None))
        return job

    def _find_cached(self, job: _Job) -> tuple[bytes, tuple[AnalyzedFace, ...]] | None:
        return self._index.find_by_stat_signature(*job.entry) if self._index and job.entry else None

    def _create_entry(
        self, source: MediaSource, status: os.stat_result | None
    ) -> _IndexEntry | None:
        if self._index is None or source.in_memory_data is not None:
            return None
        self.input_roots.add(source.input_path)
        if status is None:  # reading the file reports the cause
            return None
        self.seen_paths.add(path := self._resolve_path(source.path))
        return _IndexEntry(path, get_stat_signature(status))

    def _detect_faces(self, job: _Job) -> _DetectionStageResult:
        source = job.source
        if job.entry is None and not self._needs_digests:
            return job, None, self._pipeline.detect_and_align_faces(source)
        try:
            source = replace(source, in_memory_data=source.read_data())
        except PhotoError as error:
            return job, None, SampleRejection("error", str(error))
        digest = source.compute_digest()
        if self._index and job.entry and (faces := self._index.find_by_digest(digest)) is not None:
            return job, digest, faces
        return job, digest, self._pipeline.detect_and_align_faces(source)

    def _embed_faces(self, result: _DetectionStageResult) -> _EmbeddingStageResult:
        job, digest, faces = result
        if isinstance(faces, SampleRejection):
            return replace(_create_analysis(job, digest, ()), sample_rejection=faces), job.entry
        if isinstance(faces, list):
            faces = tuple(map(self._pipeline.embed_face, faces))
            if job.entry:
                # The index stores no crop, so flip TTA cannot wait for a borderline score.
                faces = tuple(map(self._pipeline.apply_flip_tta, faces))
        return _create_analysis(job, digest, faces), job.entry

    def _store_in_index(self, analysis: SourceAnalysis, entry: _IndexEntry | None) -> None:
        is_error = analysis.sample_rejection and analysis.sample_rejection.rejection_type == "error"
        if self._index and entry and analysis.digest and not is_error:
            self._index.add_file(*entry, analysis.digest, analysis.faces)

    def _analyze_video(self, source: MediaSource) -> Iterator[SourceAnalysis]:
        job = self._create_job(source)
        if isinstance(job, SourceAnalysis):
            yield job
            return
        entry, cached = job.entry, self._find_cached(job)
        if cached and not self._keep_trajectories:
            yield _create_analysis(job, *cached)
            return
        digest, faces = cached[0] if cached else None, None
        if digest is None and (entry or self._needs_digests):
            digest = _hash_file(source.path)
        if self._index and digest and not self._keep_trajectories:
            faces = self._index.find_by_digest(digest)
        parts: Iterable[SourceAnalysis]
        if faces is None:
            parts = analyze_video(
                source, self._pipeline, self._job_count, keep_trajectories=self._keep_trajectories
            )
        else:
            parts = [_create_analysis(job, digest, faces)]
        indexed_faces: list[AnalyzedFace] = []
        for part in (replace(part, digest=digest, capture_date=job.capture_date) for part in parts):
            indexed_faces += [replace(face, crop=None) for face in part.faces if entry]
            if part.is_last:
                self._store_in_index(replace(part, faces=tuple(indexed_faces)), entry)
            yield part


def _is_image(source: MediaSource | Flush) -> bool:
    return source is not FLUSH and not source.is_video


def _create_analysis(
    job: _Job, digest: bytes | None, faces: tuple[AnalyzedFace, ...]
) -> SourceAnalysis:
    rejection = None if faces else NO_FACE
    return SourceAnalysis(
        job.source, faces, rejection, digest=digest, capture_date=job.capture_date
    )


def _hash_file(path: str) -> bytes | None:
    """Return the SHA-256 of a regular file, or None if it is a stream or is unreadable."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None
