"""Cluster the faces that the gallery does not name into groups of one person each."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path

lazy from PIL import Image

from facecli.clustering.agglomerative import (
    RepeatThresholds,
    cluster_embeddings,
    compute_clustering_threshold,
)
from facecli.detection.face_identity import FaceIdentity
from facecli.embedding.records import AnalyzedFace
from facecli.errors import PhotoError
from facecli.formatting import format_count
from facecli.gallery.snapshot import GalleryProvider, Snapshot
from facecli.hints import format_command
from facecli.identification.identify import identify_sources
from facecli.identification.rows import add_capture_date
from facecli.media.source import MediaSource
from facecli.parallel import FLUSH, Flush, map_ordered
from facecli.pipeline.batch_analysis import AnalysisOptions
from facecli.pipeline.near_duplicates import FaceObservation, find_near_duplicates
from facecli.pipeline.session import Session
from facecli.types import Row
lazy from facecli.clustering.group_directories import Grouping, write_groups
lazy from facecli.clustering.group_matching import GroupFace
lazy from facecli.clustering.group_state import PAGE_FILE
lazy from facecli.media import files
lazy from facecli.pipeline.face_crops import extract_face_crops

TICKS_PER_SECOND = 2  # tracks that share a tick were in view together
# A group is probably an enrolled person if most of its faces have that person as their best
# candidate, at a score that this fraction of non-mated probes reaches, and at most this FMR.
SUGGESTION_FPIR, MAX_SUGGESTION_FMR = 0.05, 3e-4


@dataclass(frozen=True, slots=True)
class _GroupMember:
    source: MediaSource
    digest: bytes
    face: AnalyzedFace
    row_index: int


# One face in a file and in its near-duplicates, in descending order of quality.
type _Exposure = list[_GroupMember]


def group_faces(
    sources: Iterable[MediaSource | Flush],
    gallery_provider: GalleryProvider,
    options: AnalysisOptions,
    *,
    min_faces: int,
    output_directory: Path | None,
) -> list[Row]:
    """Return the rows of `identify`, with a group number for each unnamed face that is in a group.

    Args:
        sources: The images and videos.
        gallery_provider: Its people are named and not grouped. The gallery need not exist.
        options: The face index, if one is used, and the directories that are searched.
        min_faces: The smallest size of a group, in which near-duplicates count once.
        output_directory: Where to write the crops and the page, if anywhere.
    """
    session, snapshot = gallery_provider.session, gallery_provider.get_snapshot_or_empty()
    snapshot.create_policy(None)  # an uncalibrated gallery raises before the long analysis
    if output_directory:
        files.check_replaceable(output_directory / PAGE_FILE, "page")
    rows: list[Row] = []
    members, named_members = [], []
    options = replace(options, digests=output_directory is not None)
    for result in identify_sources(sources, gallery_provider, snapshot.settings.spec, options):
        if result is FLUSH:
            continue
        analysis = result.analysis
        for row_index, (face, row) in enumerate(zip(analysis.faces, result.rows), len(rows)):
            member = _GroupMember(
                analysis.source, analysis.digest or b"", _drop_pixels(face), row_index
            )
            if row:
                named_members.append(member)
            elif not snapshot.get_rejection_reason(face):
                members.append(member)
        rows += add_capture_date(result.rows, analysis.capture_date)

    session.observer.begin("Grouping", None)
    all_clusters, similar_pairs = _cluster_members(members, snapshot, session.job_count)
    groups = [cluster for cluster in all_clusters if len(cluster) >= min_faces]
    directories: Sequence[str | None] = [None] * len(groups)
    if output_directory:
        adapter = _OutputAdapter(session)
        ungrouped = [exposure for cluster in all_clusters[len(groups) :] for exposure in cluster]
        names = (_find_probable_name(cluster, rows, snapshot) for cluster in groups)
        grouping = Grouping(
            groups=[adapter.convert_exposures(cluster) for cluster in groups],
            similar_pairs=[pair for pair in similar_pairs if max(pair) < len(groups)],
            probable_names={position: name for position, name in enumerate(names) if name},
            ungrouped_faces=adapter.convert_exposures(ungrouped),
            named_faces=adapter.convert_exposures([[member] for member in named_members]),
        )
        written = write_groups(output_directory, grouping, adapter.render_crops)
        directories = written.directories
        session.observer.note(
            f"Added {format_count(written.added_count, 'face crop')}. Open {written.page_path}, "
            f"rename the directories of the people you know, and pass {output_directory} to "
            f"{format_command('enroll')}."
        )
    for group_number, (cluster, directory) in enumerate(zip(groups, directories), 1):
        for exposure in cluster:
            for member in exposure:
                rows[member.row_index] = replace(
                    rows[member.row_index],
                    group=group_number,
                    group_directory=directory,
                    duplicate_of=None if member is exposure[0] else exposure[0].source.path,
                )
    return rows


def _drop_pixels(face: AnalyzedFace) -> AnalyzedFace:
    if face.crop is None:
        return face
    return replace(face, crop=None, features=None, tta_embedding=None)


def _cluster_members(
    members: list[_GroupMember], snapshot: Snapshot, job_count: int
) -> tuple[list[list[_Exposure]], list[tuple[int, int]]]:
    """Return the clusters, largest first, and the index pairs of those that may be one person."""
    if not members or not snapshot.settings.matcher:
        return [], []
    # The result must not depend on the order of the input.
    members = sorted(members, key=lambda m: (m.face.embedding.unit_vector.tobytes(), m.source.path))
    calibration = snapshot.settings.matcher.calibration
    kin_threshold = snapshot.settings.spec.encoder_class.get_kin_threshold(image_count=2)
    threshold = compute_clustering_threshold(len(members), calibration, kin_threshold)
    result = cluster_embeddings(
        snapshot.project_embeddings([member.face.embedding for member in members]),
        list(map(_get_cannot_link_keys, members)),
        threshold,
        job_count,
        repeat_thresholds=RepeatThresholds.from_calibration(calibration, threshold),
    )
    exposures = [
        _merge_near_duplicates([members[index] for index in indices.tolist()], job_count)
        for indices in result.members
    ]
    order = sorted(range(len(exposures)), key=lambda index: -len(exposures[index]))
    ranks = {index: rank for rank, index in enumerate(order)}
    similar_pairs = [(ranks[first], ranks[second]) for first, second in result.similar_pairs]
    return [exposures[index] for index in order], similar_pairs


def _get_cannot_link_keys(member: _GroupMember) -> set[Hashable]:
    path, interval = member.source.path, member.face.interval
    if interval is None:
        return {path}
    first, last = (math.ceil(TICKS_PER_SECOND * time) for time in (interval.start, interval.end))
    return {(path, tick) for tick in range(first, last)}


def _merge_near_duplicates(members: list[_GroupMember], job_count: int) -> list[_Exposure]:
    members = sorted(members, key=lambda member: -member.face.quality_score)
    observations = [
        FaceObservation(m.source, m.face.box, m.face.embedding.unit_vector, _get_time(m.face))
        for m in members
    ]
    duplicate_sets = find_near_duplicates(observations, job_count)
    return [[members[index] for index in indices] for indices in duplicate_sets]


def _get_time(face: AnalyzedFace) -> float | None:
    return face.interval.time if face.interval else None


def _find_probable_name(
    cluster: list[_Exposure], rows: Sequence[Row], snapshot: Snapshot
) -> str | None:
    """Return the enrolled person whom most faces resemble, unless one is rejected for them."""
    settings = snapshot.settings
    assert settings.matcher is not None
    fmr = min(MAX_SUGGESTION_FMR, SUGGESTION_FPIR / max(1, settings.comparison_count))
    threshold = settings.projection.to_display_score(
        settings.matcher.calibration.interpolate_threshold(fmr)
    )
    candidates = [rows[exposure[0].row_index].candidates for exposure in cluster]
    vote_counts = Counter(
        best.name for best, *_ in filter(None, candidates) if best.score >= threshold
    )
    name = next((name for name, votes in vote_counts.items() if 2 * votes > len(cluster)), None)
    if name and snapshot.rejections:
        # A row reports a rejection only if its score would have matched, so rows do not suffice.
        for member in chain.from_iterable(cluster):
            is_row_rejected = rows[member.row_index].reason_code == "rejected"
            if is_row_rejected or snapshot.rejections.is_rejected(name, member.face, member.source):
                return None
    return name


class _OutputAdapter:
    """Converts members for `write_groups`, and renders the crops that it requests."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._members: dict[GroupFace, _GroupMember] = {}

    def convert_exposures(self, exposures: Sequence[_Exposure]) -> list[GroupFace]:
        """Return a face for each exposure, in descending order of quality."""
        return [
            self._convert_member(best, tuple(map(self._convert_member, duplicates)))
            for best, *duplicates in sorted(exposures, key=lambda e: -e[0].face.quality_score)
        ]

    def render_crops(self, faces: Sequence[GroupFace]) -> Iterator[tuple[GroupFace, Image.Image]]:
        """Decode each source once, and skip those that have become unreadable."""
        if not faces:
            return
        faces = sorted(faces, key=lambda face: (face.path, face.identity.time or 0))
        batches = [list(batch) for _, batch in groupby(faces, lambda face: face.path)]
        self._session.observer.begin("Drawing", len(batches))
        for crops in map_ordered(self._render_source, batches, self._session.job_count):
            yield from crops
            self._session.observer.advance(1)

    def _convert_member(
        self, member: _GroupMember, duplicates: tuple[GroupFace, ...] = ()
    ) -> GroupFace:
        face = member.face
        converted = GroupFace(
            identity=FaceIdentity(member.digest, face.box, _get_time(face)),
            path=member.source.path,
            embedding=face.embedding.unit_vector,
            interval=(face.interval.start, face.interval.end) if face.interval else None,
            near_duplicates=duplicates,
        )
        self._members[converted] = member
        return converted

    def _render_source(self, faces: list[GroupFace]) -> list[tuple[GroupFace, Image.Image]]:
        source = self._members[faces[0]].source
        try:
            return list(
                zip(faces, extract_face_crops(source, [self._members[f].face for f in faces]))
            )
        except PhotoError as error:
            self._session.observer.note(
                f"No face crop from {source.path}, which changed during the run: {error}."
            )
            return []
