"""Immutable in-memory views of a gallery, cached until the gallery changes.

The `describe_` functions warn of a gallery without thresholds, or with a high false non-match rate.
"""

import logging
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from facecli.arrays import FloatArray
from facecli.embedding.base import Embedding
from facecli.embedding.quality import PROBE_QUALITY
from facecli.embedding.records import AnalyzedFace
from facecli.embedding.spec import ModelSpec
from facecli.errors import EmptyGalleryError, TooFewFacesError
from facecli.formatting import format_person_count
from facecli.gallery.identity import GalleryIdentity
from facecli.gallery.rejection_filter import RejectionFilter
from facecli.gallery.settings import GallerySettings, create_default_settings
from facecli.gallery.store import Gallery
from facecli.gallery.streaming_search import StreamingSearch, is_large_file
from facecli.hints import format_command
from facecli.matching.decision_policy import DecisionPolicy
from facecli.matching.scores import scale_embeddings
from facecli.matching.search import Neighbor, TemplateSearch
from facecli.matching.thresholds import MIN_PERSON_COUNT, VERIFY_COVARIATE_MARGIN
from facecli.media.source import MediaSource
from facecli.options import TrainOptions
from facecli.pipeline.session import Session
from facecli.types import Reason
lazy from facecli.gallery import updates

logger = logging.getLogger(__name__)

MAX_UNREPORTED_FNMR = 0.5  # above it, most faces of enrolled people are reported as unknown


@dataclass(frozen=True)
class Snapshot:
    """What matching needs from a gallery, as read in one transaction."""

    settings: GallerySettings
    search: TemplateSearch
    uncalibrated_reason: str | None = None  # the error message if there are no thresholds
    identity: GalleryIdentity = field(default_factory=GalleryIdentity)
    rejections: RejectionFilter = field(default_factory=RejectionFilter)

    @classmethod
    def from_gallery(cls, gallery: Gallery) -> Snapshot:
        settings = gallery.load_settings()
        uncalibrated_reason = (
            None if settings.matcher else describe_too_few_people(gallery, settings)
        )
        search = TemplateSearch(gallery.templates.iterate_blocks(settings.dimension_count))
        return cls(
            settings,
            search,
            uncalibrated_reason,
            identity=gallery.read_identity(search.name_blocks),
            rejections=RejectionFilter.from_gallery(gallery, settings.projection),
        )

    @classmethod
    def create_empty(cls, spec: ModelSpec) -> Snapshot:
        return cls(create_default_settings(spec, TrainOptions()), TemplateSearch([]))

    def create_policy(
        self,
        threshold_override: float | None,
        *,
        is_verification: bool = False,
        attempt_count: int = 1,
    ) -> DecisionPolicy:
        """Return the decision policy for this gallery.

        Args:
            threshold_override: A display score that replaces the tuned and the kin thresholds.
            is_verification: Whether a probe is compared with one claimed person, not with all.
            attempt_count: How many decisions on one face share the target FPIR.

        Raises:
            TooFewFacesError: The gallery has too few people to calibrate its encoder.
        """
        settings, encoder_class = self.settings, self.settings.spec.encoder_class
        if self.uncalibrated_reason and (
            threshold_override is None or encoder_class.is_pixel_based
        ):
            raise TooFewFacesError(self.uncalibrated_reason)
        if threshold_override is not None or not (settings.thresholds and settings.matcher):
            threshold = 1.0 if threshold_override is None else float(threshold_override)
            return DecisionPolicy(settings.projection, encoder_class, threshold, None)

        calibration, fmr = settings.matcher.calibration, settings.options.false_match_rate
        to_display = partial(settings.projection.to_display_score, is_threshold=True)
        if is_verification:
            return DecisionPolicy(
                settings.projection,
                encoder_class,
                threshold=to_display(settings.thresholds.verify),
                kin_threshold_shift=calibration.compute_kin_threshold_shift(fmr),
                covariate_threshold=to_display(
                    settings.thresholds.verify + VERIFY_COVARIATE_MARGIN
                ),
            )
        single, repeated = (
            calibration.compute_thresholds(fmr, count * settings.comparison_count).identify
            for count in (1, attempt_count)
        )
        threshold = to_display(settings.thresholds.identify + repeated - single)
        return DecisionPolicy(settings.projection, encoder_class, threshold)

    def project_embeddings(self, embeddings: Sequence[Embedding]) -> FloatArray:
        """Map `embeddings` into the template space, with shape (n_faces, n_dimensions)."""
        return self.settings.projection.project_individually(scale_embeddings(embeddings))

    def find_nearest(self, embeddings: Sequence[Embedding], count: int) -> list[list[Neighbor]]:
        """Return the `count` most similar people for each embedding, by descending score."""
        return (
            self.search.find_nearest(self.project_embeddings(embeddings), count)
            if embeddings
            else []
        )

    def exclude_rejected(
        self, face: AnalyzedFace, source: MediaSource | None, candidates: list[Neighbor]
    ) -> list[Neighbor]:
        """Replace the `candidates` that this exact face was rejected as with the next nearest."""
        expected_count = search_count = len(candidates)
        while True:
            remaining = [
                candidate
                for candidate in candidates
                if not self.rejections.is_rejected(candidate.name, face, source)
            ]
            if len(remaining) >= expected_count or len(candidates) < search_count:
                return remaining
            search_count += expected_count - len(remaining)
            [candidates] = self.find_nearest([face.best_embedding], search_count)

    def get_rejection_reason(self, face: AnalyzedFace) -> Reason | None:
        """Return why `face` cannot be matched at any score, or None if it can be."""
        if reason := face.quality.get_rejection_reason(PROBE_QUALITY):
            return reason
        projection = self.settings.projection
        if (
            projection.face_space
            and not projection.is_in_face_space(scale_embeddings([face.embedding]))[0]
        ):
            return Reason("not_a_face", "it is too unlike a face")
        return None


class GalleryProvider:
    """Thread-safe access to the gallery at `path`, or to an in-memory one if `path` is None."""

    def __init__(self, path: Path | None, session: Session) -> None:
        self.path, self.session = path, session
        self._lock = threading.RLock()
        self._gallery = Gallery.open(None, create=True) if path is None else None
        self._snapshot: Snapshot | None = None
        self._version: object = None
        self._is_first_claim = True

    def open_gallery(self, *, create: bool = False) -> AbstractContextManager[Gallery]:
        """Return a context manager for a connection of its own, or for the in-memory gallery."""
        if self.path is None and self._gallery:
            return nullcontext(self._gallery)
        return Gallery.open(self.path, create=create, on_wait=self.session.observer.note)

    def get_snapshot(self) -> Snapshot:
        """Return the cached snapshot, reloaded first if the gallery has changed.

        Raises:
            EmptyGalleryError: If the gallery is missing or has no people.
            GalleryError: If it cannot be read.
        """
        with self._lock:
            version = self._get_stat_signature(), self._get_change_token()
            if self._snapshot is None or self._version != version:
                self._snapshot = None  # frees the old templates before the new ones are loaded
                self._snapshot = self._load_snapshot()
            return self._snapshot

    def get_snapshot_or_empty(self, spec: ModelSpec | None = None) -> Snapshot:
        """Return the snapshot, or an empty one for `spec` if the gallery is missing or empty."""
        with self._lock:
            try:
                return self.get_snapshot()
            except EmptyGalleryError:
                identity = self._gallery.read_identity([]) if self._gallery else GalleryIdentity()
                return replace(
                    Snapshot.create_empty(spec or ModelSpec.from_options()), identity=identity
                )

    def resolve_name(self, name: str) -> tuple[str, Snapshot]:
        """Return the gallery's spelling of `name`, and the current snapshot."""
        with self._lock:
            snapshot = self.get_snapshot()
            assert self._gallery is not None
            return self._gallery.get_person(name).name, snapshot

    def resolve_claim(self, name: str) -> tuple[str, Snapshot]:
        """Like `resolve_name`, for one verification. The snapshot may have an empty `identity`.

        The first call on a large gallery loads no templates, since most processes verify only once.
        """
        with self._lock:
            is_first_claim, self._is_first_claim = self._is_first_claim, False
            if self.path and is_first_claim and self._snapshot is None and is_large_file(self.path):
                with self.open_gallery() as gallery, gallery.begin_read():
                    settings = gallery.load_settings()
                    if StreamingSearch.is_suitable(gallery, settings):
                        search = StreamingSearch(self.path, settings, self.session)
                        rejections = RejectionFilter.from_gallery(gallery, settings.projection)
                        snapshot = Snapshot(settings, search, rejections=rejections)
                        return gallery.get_person(name).name, snapshot
            return self.resolve_name(name)

    def close(self) -> None:
        with self._lock:
            if self.path and self._gallery:
                self._gallery.close()
                self._gallery = self._snapshot = None

    def _get_stat_signature(self) -> object:
        """Return a value that changes if the file is replaced, which a connection cannot detect."""
        with suppress(OSError):
            status = self.path.stat() if self.path else None
            return status and (status.st_ino, status.st_size, status.st_mtime_ns)
        return None

    def _get_change_token(self) -> object:
        return self._gallery and self._gallery.get_change_token()

    def _load_snapshot(self) -> Snapshot:
        self.close()
        stat_signature = self._get_stat_signature()
        gallery = self._gallery = self._gallery or Gallery.open(
            self.path, on_wait=self.session.observer.note
        )
        if gallery.load_settings().needs_reembedding and gallery.is_writable:
            self._apply_pending_updates(gallery)
        with ExitStack() as stack:
            with gallery.begin_read():
                is_stale = gallery.load_settings().is_stale
                self._version = stat_signature, gallery.get_change_token()
                copy = stack.enter_context(gallery.copy_to_memory()) if is_stale else None
                snapshot = None if copy else Snapshot.from_gallery(gallery)
            if snapshot is None:
                # The file is read-only, or its writer has yet to refit, so a copy is updated.
                assert copy is not None
                self._apply_pending_updates(copy)
                snapshot = Snapshot.from_gallery(copy)
                identity = replace(
                    snapshot.identity, gallery_id=gallery.read_identity([]).gallery_id
                )
                snapshot = replace(snapshot, identity=identity)
        logger.debug("Loaded the gallery %s: %s", self.path, snapshot.settings.spec)
        if warning := describe_weak_matcher(snapshot.settings):
            self.session.observer.note(warning)
        return snapshot

    def _apply_pending_updates(self, gallery: Gallery) -> None:
        updates.apply_pending_updates(gallery, self.session)


def describe_too_few_people(gallery: Gallery, settings: GallerySettings) -> str:
    """Explain why a gallery with fewer than `MIN_PERSON_COUNT` people cannot match faces."""
    person_count = len(gallery.list_person_ids())
    return (
        f"{settings.spec.label} needs at least {MIN_PERSON_COUNT} people to set a threshold and "
        f"has {format_person_count(person_count)}, so it cannot match faces yet: enroll "
        f"{MIN_PERSON_COUNT - person_count} more, or run {format_command('train')} on a directory "
        "of other people."
    )


def describe_weak_matcher(settings: GallerySettings) -> str | None:
    """Return a warning if a pixel-based encoder's FNMR is high or unmeasured, else None."""
    error_rates = settings.matcher.error_rates if settings.matcher else None
    if not settings.spec.encoder_class.is_pixel_based or error_rates is None:
        return None
    advice = (
        "It suits controlled, frontal images; for others, run "
        f"{format_command('train', encoder='sface')}."
    )
    if error_rates.missed is None:
        return (
            f"Eigenfaces is weak with one image per person, so most faces will be unknown. {advice}"
        )
    if error_rates.missed > MAX_UNREPORTED_FNMR:
        return (
            f"Eigenfaces is weak on these images: it reports about {error_rates.missed:.0%} of "
            f"enrolled people's faces as unknown. {advice}"
        )
    return None
