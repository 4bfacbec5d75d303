"""Recognizing, during enrollment, a face that was rejected as the person."""

from collections.abc import Sequence
from pathlib import Path

from facecli.arrays import l2_normalize
from facecli.clustering.group_state import STATE_FILE, GroupState
from facecli.detection.face_identity import FaceIdentity
from facecli.enrollment.extraction import NewFace
from facecli.errors import FacecliError
from facecli.gallery.rejections import FaceRejection
from facecli.matching.duplicate_thresholds import MIN_CANDIDATE_COSINE, MIN_REJECTED_COPY_COSINE


class CropOrigins:
    """Traces crops in group directories to their source faces. Each state file is read once."""

    def __init__(self) -> None:
        self._identities_by_directory: dict[Path, dict[str | None, FaceIdentity | None]] = {}

    def is_crop_of(self, identity: FaceIdentity, path: str, digest: bytes) -> bool:
        """Return whether `group` wrote the file with this `path` and `digest` for `identity`."""
        for directory in Path(path).parents:
            if directory not in self._identities_by_directory:
                self._identities_by_directory[directory] = _read_identities(directory)
            if origin := self._identities_by_directory[directory].get(digest.hex()):
                return origin.is_same_face(identity)
        return False


def find_matching_rejections(
    face: NewFace, rejections: Sequence[FaceRejection], crop_origins: CropOrigins
) -> list[FaceRejection]:
    """Return the `rejections` of `face` itself, or of the face that it is a copy or crop of.

    A deleted crop's rejection matches only the face in the source file, since the user may have
    kept a near-duplicate or restored the crop.
    """
    stored, unit_vector = face.stored, l2_normalize(face.stored.vector)

    def is_similar(rejection: FaceRejection, min_cosine: float) -> bool:
        embedding = rejection.embedding
        return embedding is not None and float(l2_normalize(embedding) @ unit_vector) >= min_cosine

    def is_same_face(rejection: FaceRejection) -> bool:
        if face.box is not None:
            return rejection.identity.is_same_face(FaceIdentity(stored.digest, face.box))
        # A face from another gallery has no position, so its embedding identifies it in the file.
        return rejection.identity.digest == stored.digest and (
            rejection.embedding is None or is_similar(rejection, MIN_CANDIDATE_COSINE)
        )

    def is_copy(rejection: FaceRejection) -> bool:
        if rejection.crop_digest is not None:
            # The crop file was not restored if only another gallery still has it.
            return face.box is None and rejection.crop_digest == stored.digest
        is_crop = crop_origins.is_crop_of(rejection.identity, stored.path, stored.digest)
        return is_crop or is_similar(rejection, MIN_REJECTED_COPY_COSINE)

    return [rejection for rejection in rejections if is_same_face(rejection) or is_copy(rejection)]


def _read_identities(directory: Path) -> dict[str | None, FaceIdentity | None]:
    """Return the identity for each crop digest, or nothing if there is no readable state."""
    try:
        if (directory / STATE_FILE).exists():
            records = GroupState.from_directory(directory).records.values()
            return {record.crop_digest: record.identity for record in records}
    except FacecliError, OSError:
        pass  # the caller then relies on similarity
    return {}
