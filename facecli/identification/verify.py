"""One-to-one comparison: `verify` against an enrolled person, and `compare` against an image."""

from dataclasses import replace

from facecli.detection.liveness import LivenessDetector
from facecli.embedding.records import AnalyzedFace, SampleRejection
from facecli.embedding.spec import ModelSpec
from facecli.errors import GalleryError, PhotoError
from facecli.gallery.rejection_filter import create_rejected_decision
from facecli.gallery.snapshot import GalleryProvider, Snapshot
from facecli.identification.rows import apply_liveness, build_face_row, build_sample_rejection_row
from facecli.matching.decision_policy import DecisionPolicy, MatchDecision
from facecli.matching.scores import compute_paired_scores
from facecli.matching.search import Neighbor
from facecli.media.source import MediaSource
from facecli.pipeline.face_pipeline import Pipeline
from facecli.pipeline.face_selection import FaceSelector
from facecli.pipeline.session import Session
from facecli.types import Row


def verify_identity(
    gallery_provider: GalleryProvider,
    name: str,
    source: MediaSource,
    *,
    face_selector: FaceSelector,
    threshold: float | None,
    liveness_detector: LivenessDetector | None = None,
) -> Row:
    """Decide whether the selected face in `source` is the enrolled person `name`.

    Raises:
        FacecliError: `name` is not enrolled, the gallery has no threshold yet, or `source` cannot
            be read.
    """
    name, snapshot = gallery_provider.resolve_claim(name)
    policy = snapshot.create_policy(threshold, is_verification=True)
    pipeline = gallery_provider.session.get_pipeline(snapshot.settings.spec)
    face = _embed_target_face(pipeline, source, face_selector, liveness_detector)
    if isinstance(face, AnalyzedFace) and (reason := snapshot.get_rejection_reason(face)):
        face = SampleRejection(*reason, face.box)
    if isinstance(face, SampleRejection):
        return build_sample_rejection_row(source.path, face)

    embedding = face.best_embedding
    claim = snapshot.search.score_claim(name, snapshot.project_embeddings([embedding])[0])
    if claim is None:
        raise GalleryError(f"{name} was renamed during this run: run it again.")
    decision = policy.decide_match(embedding, claim)
    if snapshot.rejections.is_rejected(name, face, source):
        decision = create_rejected_decision(name, is_same_face=True)
    elif decision.is_match and snapshot.rejections.is_nearer_to_rejection(claim, face):
        decision = create_rejected_decision(name, is_same_face=False)
    elif decision.is_match:  # only a claim that would pass pays for a search of the gallery
        [candidates] = snapshot.find_nearest([embedding], 2)
        candidates = snapshot.exclude_rejected(face, source, candidates)
        competitor = next((candidate for candidate in candidates if candidate.name != name), None)
        decision = policy.decide_match(embedding, claim, competitor)
    return _build_verification_row(source.path, face, policy, decision=decision, claim=claim)


def compare_images(
    session: Session,
    first: MediaSource,
    second: MediaSource,
    *,
    face_selector: FaceSelector,
    threshold: float | None,
) -> Row:
    """Return the row of `second`, with the path of `first` as the claimed name.

    The score and the threshold do not depend on the order of the two images.

    Raises:
        PhotoError: An image cannot be read.
    """
    snapshot = Snapshot.create_empty(ModelSpec.from_options())
    policy = snapshot.create_policy(threshold, is_verification=True)
    pipeline = session.get_pipeline(snapshot.settings.spec)
    reference = _embed_target_face(pipeline, first, face_selector)
    probe = _embed_target_face(pipeline, second, face_selector)
    if isinstance(reference, SampleRejection):
        return build_sample_rejection_row(first.path, reference)
    if isinstance(probe, SampleRejection):
        return build_sample_rejection_row(second.path, probe)

    embeddings = probe.best_embedding, reference.best_embedding
    claim = Neighbor(
        first.path, float(compute_paired_scores(*snapshot.project_embeddings(embeddings)))
    )
    pair_embedding = replace(
        embeddings[0],
        kin_offset=(embeddings[0].kin_offset + embeddings[1].kin_offset) / 2,
        covariate=embeddings[0].covariate or embeddings[1].covariate,
    )
    decision = policy.decide_match(pair_embedding, claim)
    return _build_verification_row(second.path, probe, policy, decision=decision, claim=claim)


def _embed_target_face(
    pipeline: Pipeline,
    source: MediaSource,
    face_selector: FaceSelector,
    liveness_detector: LivenessDetector | None = None,
) -> AnalyzedFace | SampleRejection:
    pipeline.load_models()
    face = pipeline.select_target_face(source, face_selector, liveness_detector)
    if not isinstance(face, SampleRejection):
        return pipeline.embed_face_with_tta(face)
    if face.rejection_type == "error":
        raise PhotoError(f"Cannot use {source.path}: {face.reason}.")
    return face


def _build_verification_row(
    path: str,
    face: AnalyzedFace,
    policy: DecisionPolicy,
    *,
    decision: MatchDecision,
    claim: Neighbor,
) -> Row:
    row = build_face_row(path, face, policy=policy, decision=decision, nearest=[claim])
    distance = round(max(0.0, 2 - 2 * claim.score), 4)
    row = replace(row, status="match" if row else "no_match", distance=distance)
    return apply_liveness(row, face.liveness, "no_match")
