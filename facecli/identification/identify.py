"""Open-set identification: analyzes sources, searches the gallery, and builds a row per face."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from facecli.embedding.records import AnalyzedFace, SourceAnalysis
from facecli.embedding.spec import ModelSpec
from facecli.errors import GalleryError
from facecli.gallery.identity import GalleryIdentity
from facecli.gallery.rejection_filter import create_rejected_decision
from facecli.gallery.snapshot import GalleryProvider, Snapshot
from facecli.identification.rows import build_face_row, build_sample_rejection_row
from facecli.matching.decision_policy import DecisionPolicy, MatchDecision
from facecli.matching.search import Neighbor
from facecli.media.source import MediaSource
from facecli.parallel import FLUSH, Flush, map_ordered
from facecli.pipeline.batch_analysis import AnalysisOptions, analyze_sources
from facecli.pipeline.session import Session
from facecli.types import Row


class FaceDecision(NamedTuple):
    decision: MatchDecision
    nearest: list[Neighbor]  # the candidates, in descending order of score


@dataclass(frozen=True, slots=True)
class IdentificationResult:
    """The rows for one analysis.

    Attributes:
        analysis: The faces of an image, or some of a video's tracks.
        rows: One for each face, followed by one for the sample rejection if there is one.
        identity: The identity of the gallery that decided the rows.
    """

    analysis: SourceAnalysis
    rows: list[Row]
    identity: GalleryIdentity = field(default_factory=GalleryIdentity)


def identify_sources(
    sources: Iterable[MediaSource | Flush],
    gallery_provider: GalleryProvider,
    spec: ModelSpec,
    analysis_options: AnalysisOptions,
    *,
    top: int = 1,
    threshold: float | None = None,
) -> Iterator[IdentificationResult | Flush]:
    """Identify every face, in input order, against the gallery's state at each batch.

    Args:
        sources: Images and videos. A `FLUSH` among them is passed on after the earlier results.
        gallery_provider: Provides the current snapshot.
        spec: The models that analyze the sources.
        analysis_options: The index, and what to record about each source.
        top: The number of candidates in each row.
        threshold: A display score that replaces the tuned thresholds.
    """
    session = gallery_provider.session
    for batch in analyze_sources(sources, session, spec, analysis_options):
        if batch is FLUSH:
            yield FLUSH
            continue
        snapshot = gallery_provider.get_snapshot_or_empty(spec)
        policy = snapshot.create_policy(threshold)
        faces = [face for analysis in batch for face in analysis.faces]
        if snapshot.settings.spec != spec:
            faces = [recompute_embedding(face, snapshot.settings.spec, session) for face in faces]
        face_sources = [analysis.source for analysis in batch for _ in analysis.faces]
        decisions = iter(
            decide_faces(faces, snapshot, policy, session, top=top, sources=face_sources)
        )
        for analysis in batch:
            path = analysis.source.path
            rows = [
                build_face_row(path, face, policy=policy, decision=decision, nearest=nearest[:top])
                for face, (decision, nearest) in zip(analysis.faces, decisions)
            ]
            if analysis.sample_rejection:
                rows.append(build_sample_rejection_row(path, analysis.sample_rejection))
            yield IdentificationResult(analysis, rows, snapshot.identity)
            session.observer.advance(analysis.is_last)


def decide_faces(
    faces: Sequence[AnalyzedFace],
    snapshot: Snapshot,
    policy: DecisionPolicy,
    session: Session,
    *,
    top: int = 1,
    sources: Sequence[MediaSource] | None = None,
) -> list[FaceDecision]:
    """Decide each face, with flip TTA for a borderline score, and apply the rejections.

    Args:
        faces: The probes.
        snapshot: The gallery to search.
        policy: From `snapshot.create_policy`.
        session: Provides the encoder and the threads for flip TTA.
        top: The minimum number of candidates to find. Two are always needed for the margin.
        sources: The source of each face, or None for a live stream.
    """
    faces = list(faces)
    candidate_count = max(2, top)
    embeddings = [face.embedding for face in faces]
    candidate_lists = snapshot.find_nearest(embeddings, candidate_count)

    borderline_indices = [
        index
        for index, candidates in enumerate(candidate_lists)
        if candidates and policy.is_borderline(embeddings[index], candidates[0])
    ]
    tta_faces = [faces[index] for index in borderline_indices]
    if not all(face.tta_embedding for face in tta_faces):
        pipeline = session.get_pipeline(snapshot.settings.spec)
        tta_faces = list(map_ordered(pipeline.apply_flip_tta, tta_faces, session.job_count))
    tta_embeddings = [face.best_embedding for face in tta_faces]
    tta_candidate_lists = snapshot.find_nearest(tta_embeddings, candidate_count)
    for index, face, candidates in zip(borderline_indices, tta_faces, tta_candidate_lists):
        faces[index], embeddings[index] = face, face.best_embedding
        candidate_lists[index] = candidates

    results = []
    for index, (face, candidates) in enumerate(zip(faces, candidate_lists)):
        reason = snapshot.get_rejection_reason(face)
        if reason or not candidates:
            results.append(FaceDecision(MatchDecision(False, reason=reason), candidates))
            continue
        result = FaceDecision(policy.decide_match(embeddings[index], *candidates[:2]), candidates)
        if snapshot.rejections and policy.is_accepted(candidates[0].score):
            source = sources[index] if sources else None
            result = _apply_rejections(result, face, snapshot, policy, source=source)
        results.append(result)
    return results


def _apply_rejections(
    result: FaceDecision,
    face: AnalyzedFace,
    snapshot: Snapshot,
    policy: DecisionPolicy,
    *,
    source: MediaSource | None,
) -> FaceDecision:
    """Withhold a rejected name.

    A face that was itself rejected is decided among the other people. A face that is only similar
    to a rejected one may still be the best candidate, so it never passes to the second best.
    """
    rejections, best = snapshot.rejections, result.nearest[0]
    remaining = snapshot.exclude_rejected(face, source, result.nearest)
    if remaining and remaining != result.nearest:
        decision = policy.decide_match(face.best_embedding, *remaining[:2])
        if decision.is_match and not rejections.is_nearer_to_rejection(remaining[0], face):
            return FaceDecision(decision, remaining)
    is_best_rejected = not remaining or remaining[0].name != best.name
    if is_best_rejected or rejections.is_nearer_to_rejection(best, face):
        decision = create_rejected_decision(best.name, is_same_face=is_best_rejected)
        return FaceDecision(decision, result.nearest)
    return result


def recompute_embedding(face: AnalyzedFace, spec: ModelSpec, session: Session) -> AnalyzedFace:
    """Embed `face` again under `spec`, for a gallery that changed its encoder during a run.

    Raises:
        GalleryError: `face` came from an index, which stores no crop.
    """
    if face.crop is None:
        raise GalleryError("The gallery's encoder changed during this run: run it again.")
    embedding = session.get_pipeline(spec).embed_crop(face.crop, face.quality.quality_scale)
    return replace(face, embedding=embedding, tta_embedding=embedding)
