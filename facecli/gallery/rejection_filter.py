"""Applying a gallery's rejections to the candidates for a probe face."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from facecli.arrays import FloatArray, l2_normalize
from facecli.detection.face_identity import FaceIdentity
from facecli.embedding.records import AnalyzedFace
from facecli.errors import PhotoError
from facecli.gallery.rejections import FaceRejection
from facecli.gallery.store import Gallery
from facecli.matching.decision_policy import MatchDecision
from facecli.matching.duplicate_thresholds import MIN_REJECTED_COPY_COSINE
from facecli.matching.scores import compute_score_matrix, scale_embeddings
from facecli.matching.search import Neighbor
from facecli.matching.trained_matcher import Projection
from facecli.media.source import MediaSource
from facecli.types import Reason


def compute_digest(source: MediaSource) -> bytes:
    """Return the SHA-256 of the source's content, or empty bytes if it cannot be read."""
    try:
        if not source.is_video:
            return source.compute_digest()
        with Path(source.path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except PhotoError, OSError:
        return b""


def get_face_identity(face: AnalyzedFace, digest: bytes) -> FaceIdentity:
    return FaceIdentity(digest, face.box, face.interval.time if face.interval else None)


def create_rejected_decision(name: str, *, is_same_face: bool) -> MatchDecision:
    subject = "it" if is_same_face else "it is more similar to a face that"
    return MatchDecision(False, reason=Reason("rejected", f"{subject} was rejected as {name}"))


@dataclass(frozen=True)
class _PersonRejections:
    rejections: Sequence[FaceRejection]
    enrolled_embeddings: FloatArray  # of shape (n_images, n_dimensions)
    projection: Projection

    @cached_property
    def rejected_vectors(self) -> FloatArray | None:
        embeddings = [
            rejection.embedding for rejection in self.rejections if rejection.embedding is not None
        ]
        return self.projection.project_embeddings(np.stack(embeddings)) if embeddings else None

    @cached_property
    def enrolled_vectors(self) -> FloatArray:
        return self.projection.project_embeddings(self.enrolled_embeddings)

    def is_duplicate(self, face: AnalyzedFace, rejections: Sequence[FaceRejection]) -> bool:
        """Return whether `face` is a copy of one of `rejections`, rather than of an enrolled face.

        It compares embeddings before the projection, which can amplify small alignment errors.
        """
        embeddings = [
            rejection.embedding for rejection in rejections if rejection.embedding is not None
        ]
        if not embeddings:
            return False
        probes = l2_normalize(scale_embeddings([face.embedding, face.best_embedding])).T
        cosine = (l2_normalize(np.stack(embeddings)) @ probes).max()
        return bool(
            cosine >= MIN_REJECTED_COPY_COSINE
            and cosine > (l2_normalize(self.enrolled_embeddings) @ probes).max()
        )


@dataclass(frozen=True)
class RejectionFilter:
    """An immutable view of the active rejections, by the name as the gallery spells it."""

    _people: Mapping[str, _PersonRejections] = field(default_factory=dict)

    @classmethod
    def from_gallery(cls, gallery: Gallery, projection: Projection) -> RejectionFilter:
        store = gallery.rejections
        return cls(
            {
                name: _PersonRejections(
                    store.list_rejections(name), gallery.load_embeddings(row_id), projection
                )
                for row_id, name in store.list_people()
            }
        )

    def __bool__(self) -> bool:
        return bool(self._people)

    def is_rejected(self, name: str, face: AnalyzedFace, source: MediaSource | None) -> bool:
        """Return whether this exact face, in `source` or a copy of it, was rejected as `name`.

        The file is hashed only if a rejected face has the same position and the embeddings are
        inconclusive, so an indexed run reads almost no files.
        """
        if (person := self._people.get(name)) is None:
            return False
        position = get_face_identity(face, b"")
        overlapping = [
            rejection
            for rejection in person.rejections
            if rejection.identity.is_same_position(position)
        ]
        if not overlapping:
            return False
        if person.is_duplicate(face, overlapping):
            return True
        return source is not None and compute_digest(source) in {
            rejection.identity.digest for rejection in overlapping
        }

    def is_nearer_to_rejection(self, candidate: Neighbor, face: AnalyzedFace) -> bool:
        """Return whether a rejected face scores above the candidate's templates and images.

        Single enrolled images count too, so that a rejection never outscores an enrolled face.
        """
        person = self._people.get(candidate.name)
        if person is None or person.rejected_vectors is None:
            return False
        probe = person.projection.project_embeddings(scale_embeddings([face.best_embedding]))
        rejected_score = compute_score_matrix(probe, person.rejected_vectors).max()
        person_score = compute_score_matrix(probe, person.enrolled_vectors).max(
            initial=candidate.score
        )
        return bool(rejected_score > person_score) or person.is_duplicate(face, person.rejections)
