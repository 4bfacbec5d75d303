"""Face detection without identification, and the face crop files of `detect`.

Faces are found and ordered by the same `Pipeline.detect_faces` call as for `enroll`, `verify` and
`reject`, so a face's number here is the one that their `face` argument takes.
"""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from facecli.arrays import FloatArray, l2_normalize
from facecli.embedding.base import Embedding
from facecli.embedding.records import NO_FACE, SampleRejection
from facecli.errors import PhotoError
from facecli.gallery.snapshot import GalleryProvider
from facecli.media import files, provenance
from facecli.media.source import MediaSource
from facecli.options import DetectorName
from facecli.parallel import FLUSH, Flush, map_ordered
from facecli.pipeline.face_pipeline import align_face
from facecli.types import Box, DetectedFace, DetectionRow
lazy from facecli.pipeline.face_crops import extract_face_crop, extract_face_crops
lazy from facecli.pipeline.video_analysis import analyze_video

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionOptions:
    """The options of `FaceLister`.

    Attributes:
        detector: Replaces the gallery's detector, or the default one.
        with_embeddings: Whether the rows have embeddings.
        crop_directory: Where to write a crop of each face, or None to write nothing.
    """

    detector: DetectorName | None = None
    with_embeddings: bool = False
    crop_directory: Path | None = None


class FaceLister:
    """Lists the faces in media sources, with the gallery's models or else the default ones."""

    def __init__(self, gallery_provider: GalleryProvider, options: DetectionOptions) -> None:
        spec = gallery_provider.get_snapshot_or_empty().settings.spec
        spec = replace(spec, detector=options.detector or spec.detector)
        self._session = gallery_provider.session
        self._pipeline = self._session.get_pipeline(spec)
        self._options = options
        if options.crop_directory:
            create_crop_directory(options.crop_directory)

    def iterate_rows(self, sources: Iterable[MediaSource | Flush]) -> Iterator[DetectionRow]:
        """Yield each source's rows in input order, and report the progress to the observer."""
        self._load_models()
        for is_video, run in groupby(sources, lambda item: item is not FLUSH and item.is_video):
            row_lists: Iterator[list[DetectionRow]]
            if is_video:  # one at a time, since a video uses every core
                row_lists = (self._detect_in_video(item) for item in run if item is not FLUSH)
            else:
                row_lists = map_ordered(self._detect_in_image, run, self._session.job_count)
            for rows in row_lists:
                self._session.observer.advance(1)
                yield from rows

    def list_faces(self, source: MediaSource) -> list[DetectedFace]:
        """Return the faces of one image. This requires `with_embeddings`.

        Raises:
            PhotoError: If `source` cannot be decoded.
        """
        self._load_models()
        faces = []
        for row in self._detect_in_image(source):
            if row.status == "error":
                raise PhotoError(f"Cannot use {source.path}: {row.reason}.")
            if row.status == "detected":
                faces.append(_convert_to_detected_face(row))
        return faces

    def _load_models(self) -> None:
        if self._options.with_embeddings:
            self._pipeline.load_models()
        else:
            self._pipeline.load_detector()

    def _detect_in_image(self, source: MediaSource) -> list[DetectionRow]:
        options = self._options
        try:
            with source.open_image() as image:
                detections = self._pipeline.detect_faces(image)
                boxes = [detection.compute_box(image) for detection in detections]
                aligned_faces, crops = [], []
                for detection, box in zip(detections, boxes):
                    if options.with_embeddings:
                        aligned_faces.append(align_face(detection, image))
                    if options.crop_directory:
                        crops.append(extract_face_crop(image, box, detection.landmarks))
        except PhotoError as error:
            return [DetectionRow(source.path, "error", reason=str(error))]
        logger.debug("Analyzed %s: faces=%d", source.path, len(detections))
        rows = []
        for index, (detection, box) in enumerate(zip(detections, boxes)):
            row = _build_row(
                source,
                index + 1,
                box,
                landmarks=detection.landmarks,
                confidence=detection.confidence,
            )
            if options.with_embeddings:
                row = _add_embedding(row, self._pipeline.embed_face(aligned_faces[index]).embedding)
            if options.crop_directory:
                row = replace(row, crop=write_crop(crops[index], row, options.crop_directory))
            rows.append(row)
        return rows or [_build_rejection_row(source, NO_FACE)]

    def _detect_in_video(self, source: MediaSource) -> list[DetectionRow]:
        """Return a row for each track, in the order of `identify`, and one for any failure."""
        options, job_count = self._options, self._session.job_count
        analyses = list(analyze_video(source, self._pipeline, job_count, keep_trajectories=False))
        faces = [face for analysis in analyses for face in analysis.faces]
        rows = []
        for face_number, face in enumerate(faces, 1):
            assert face.interval is not None
            row = replace(
                _build_row(
                    source,
                    face_number,
                    face.box,
                    landmarks=face.landmarks,
                    confidence=face.confidence,
                ),
                start=round(face.interval.start, 3),
                end=round(face.interval.end, 3),
                time=round(face.interval.time, 3),
            )
            rows.append(_add_embedding(row, face.embedding) if options.with_embeddings else row)
        rejection = analyses[-1].sample_rejection
        if options.crop_directory and faces:
            indices = sorted(range(len(rows)), key=lambda index: rows[index].time or 0)
            try:
                crops = extract_face_crops(source, [faces[index] for index in indices])
                for index, crop in zip(indices, crops):
                    crop_path = write_crop(crop, rows[index], options.crop_directory)
                    rows[index] = replace(rows[index], crop=crop_path)
            except PhotoError as error:
                rejection = SampleRejection("error", str(error))
        return [*rows, _build_rejection_row(source, rejection)] if rejection else rows


def _build_row(
    source: MediaSource, face_number: int, box: Box, *, landmarks: FloatArray, confidence: float
) -> DetectionRow:
    points = tuple((x, y) for x, y in landmarks.tolist())
    return DetectionRow(
        source.path,
        "detected",
        face=face_number,
        box=box,
        confidence=float(confidence),
        landmarks=points,
    )


def _build_rejection_row(source: MediaSource, rejection: SampleRejection) -> DetectionRow:
    is_error = rejection.rejection_type == "error"
    return DetectionRow(source.path, "error" if is_error else "no_face", reason=rejection.reason)


def _add_embedding(row: DetectionRow, embedding: Embedding) -> DetectionRow:
    unit_vector = l2_normalize(embedding.unit_vector.astype(np.float32))
    return replace(row, embedding=unit_vector, distance_scale=float(embedding.distance_scale))


def _convert_to_detected_face(row: DetectionRow) -> DetectedFace:
    assert row.box and row.landmarks and row.confidence is not None
    assert row.embedding is not None and row.distance_scale is not None
    return DetectedFace(row.box, row.landmarks, row.confidence, row.embedding, row.distance_scale)


def create_crop_directory(directory: Path) -> None:
    """Create `directory`, and mark it if it is empty, so that its crops can be used as input.

    A search skips the crops in an unmarked directory, so they never mix with the user's images.
    """
    files.create_directory(directory)
    with files.translate_write_errors(directory):
        is_empty = not any(directory.iterdir())
    if is_empty:
        files.replace_file(directory / provenance.FACE_DIRECTORY_MARKER_FILE, b"", private=True)


def write_crop(crop: Image.Image, row: DetectionRow, directory: Path) -> str:
    """Write `crop` as STEM-faceN-HASH.jpg, unless that exists, and return its path.

    The hash covers the pixels and the source's path, so different faces never share a file.

    Raises:
        FacecliError: If the file cannot be written.
    """
    source_path = Path(row.path)
    fingerprint = hashlib.sha256(crop.tobytes())
    fingerprint.update(os.fsencode(source_path.absolute()))
    stem = files.sanitize_file_name(source_path.stem)
    crop_path = directory / f"{stem}-face{row.face}-{fingerprint.hexdigest()[:10]}.jpg"
    if not files.is_complete_jpeg(crop_path, "face"):
        files.write_jpeg(crop_path, crop, "face", private=True)
    return str(crop_path)
