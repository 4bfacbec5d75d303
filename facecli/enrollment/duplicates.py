"""Detecting duplicate identities: one person who is enrolled under two names."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from facecli.arrays import FloatArray
from facecli.enrollment.extraction import NewFace, is_same_face
from facecli.gallery.store import Gallery, ImageRecord
from facecli.hints import format_command
from facecli.matching.duplicate_thresholds import MIN_NEAR_DUPLICATE_COSINE
from facecli.matching.label_validation import LabelValidator
from facecli.matching.scores import build_keys, build_queries, compute_person_scores
from facecli.matching.search import Neighbor, TemplateSearch
from facecli.names import compute_name_key

# The two nearest people can be the labeled person and the image's previous label.
NEIGHBOR_COUNT = 3
PERSON_BATCH_SIZE = 1024  # bounds the rows of one score matrix


class DuplicateDetector:
    """Compares new faces with the people who were enrolled before this run or during it.

    Without a `label_validator`, it finds only near-duplicates of this run's images and files that
    are already enrolled.
    """

    def __init__(self, gallery: Gallery, label_validator: LabelValidator | None) -> None:
        self._gallery, self._label_validator = gallery, label_validator
        self._threshold = (
            label_validator.duplicate_threshold if label_validator else MIN_NEAR_DUPLICATE_COSINE
        )
        self._was_empty = gallery.is_empty()
        self._names: list[str] = []
        # The search keys of this run, one row for each of `_names`, then unused capacity.
        self._keys: FloatArray = np.zeros((0, 0), np.float32)
        self._relabeled_records: set[ImageRecord] = set()

    def filter_same_face(self, face: NewFace, records: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Return those `records` of one file that are of `face`, since it can show several."""
        return [record for record in records if is_same_face(self._gallery, face, record)]

    def find_duplicate_identities(
        self,
        name: str,
        faces: Sequence[NewFace],
        enrolled_embeddings: Sequence[FloatArray],
        paths: set[str],
    ) -> list[str | None]:
        """Return, for each face, the name of another person whom it matches, or None.

        Args:
            name: The label of `faces`.
            faces: The faces to be enrolled.
            enrolled_embeddings: Those of `name`. Another person must score above them.
            paths: The stored paths of all of this run's images with the label `name`.
        """
        relabeled = self._find_relabeled_records(faces) | self._relabeled_records
        embeddings = np.stack([face.stored.vector for face in faces])
        thresholds = np.full(len(faces), self._threshold)
        if enrolled_embeddings and self._label_validator:
            mated_scores = self._label_validator.compute_best_scores(
                embeddings, np.stack(enrolled_embeddings)
            )
            thresholds = np.maximum(thresholds, mated_scores)
        duplicate_names = []
        for face, threshold, neighbors in zip(faces, thresholds, self._find_nearest(embeddings)):
            same_face_records = self.filter_same_face(face, face.retained_records)
            names = [record.person.name for record in same_face_records]
            names += [
                neighbor.name
                for neighbor in neighbors
                if neighbor.score >= threshold
                and self._is_retained_match(
                    neighbor.name, face, threshold, relabeled=relabeled, paths=paths
                )
            ]
            other_names = (
                other for other in names if compute_name_key(other) != compute_name_key(name)
            )
            duplicate_names.append(next(other_names, None))
        return duplicate_names

    def exclude_records(self, records: set[ImageRecord]) -> None:
        """Stop counting `records`, which this run relabels, as their present people's."""
        self._relabeled_records |= records

    def add_faces(self, name: str, faces: Sequence[NewFace]) -> None:
        """Include the accepted `faces` in later comparisons, whether or not they are saved yet."""
        self._relabeled_records |= self._find_relabeled_records(faces)
        embeddings = np.stack([face.stored.vector for face in faces])
        keys = build_keys(
            self._label_validator.matcher.projection.build_templates(embeddings)
            if self._label_validator
            else embeddings
        )
        key_count = len(self._names)
        if key_count + len(keys) > len(self._keys):
            self._keys = np.resize(self._keys, (2 * (key_count + len(keys)), keys.shape[1]))
        self._keys[key_count : key_count + len(keys)] = keys
        self._names += [name] * len(keys)

    @cached_property
    def _search(self) -> TemplateSearch:
        if self._was_empty or self._label_validator is None:
            return TemplateSearch([])
        with self._gallery.begin_read():
            return TemplateSearch(
                self._gallery.templates.iterate_blocks(
                    self._gallery.load_settings().dimension_count
                )
            )

    def _find_nearest(self, embeddings: FloatArray) -> list[list[Neighbor]]:
        vectors = (
            self._label_validator.matcher.projection.project_embeddings(embeddings)
            if self._label_validator
            else embeddings
        )
        nearest = self._search.find_nearest(vectors, NEIGHBOR_COUNT)
        if self._names:
            scores = 1 + build_queries(vectors) @ self._keys[: len(self._names)].T
            for row, column in np.argwhere(scores >= self._threshold):
                nearest[row].append(Neighbor(self._names[column], float(scores[row, column])))
        return [sorted(neighbors, key=lambda neighbor: -neighbor.score) for neighbors in nearest]

    def _find_relabeled_records(self, faces: Sequence[NewFace]) -> set[ImageRecord]:
        return {
            record
            for face in faces
            for record in self.filter_same_face(face, face.relabeled_records)
        }

    def _is_retained_match(
        self,
        name: str,
        face: NewFace,
        threshold: float,
        *,
        relabeled: set[ImageRecord],
        paths: set[str],
    ) -> bool:
        """Return whether `face` still matches `name` without the images that this run relabels."""
        person = next((record.person for record in relabeled if record.person.name == name), None)
        if person is None or self._label_validator is None:
            return True
        retained_embeddings = [
            vector
            for record in self._gallery.list_images(person)
            if record not in relabeled and record.path not in paths and os.path.lexists(record.path)
            if (vector := self._gallery.load_embedding(record.id)) is not None
        ]
        return bool(
            retained_embeddings
            and self._label_validator.compute_best_scores(
                face.stored.vector[None], np.stack(retained_embeddings)
            )[0]
            >= threshold
        )


def describe_similar_people(gallery: Gallery, people: dict[int, str]) -> Iterator[str]:
    """Yield a warning for each pair of people who score above the identification threshold.

    Args:
        gallery: The gallery, after the enrollment.
        people: The name for the id of each person who got new images. Each pair includes one.
    """
    scores_by_pair: dict[tuple[str, ...], float] = {}
    with gallery.begin_read():
        settings = gallery.load_settings()
        templates_by_name = {
            name: gallery.templates.load_for_person(person_id, settings.dimension_count)
            for person_id, name in people.items()
        }
        names = [name for name, templates in templates_by_name.items() if len(templates)]
        if settings.thresholds is None or not names:
            return
        vectors = np.stack([templates_by_name[name][0] for name in names])
        for block in gallery.templates.iterate_blocks(settings.dimension_count):
            for start in range(0, len(names), PERSON_BATCH_SIZE):
                batch = vectors[start : start + PERSON_BATCH_SIZE]
                scores = compute_person_scores(batch, block.templates, block.template_offsets)
                for row, column in np.argwhere(scores >= settings.thresholds.identify):
                    pair = names[start + row], block.names[column]
                    if pair[0] != pair[1] and pair[::-1] not in scores_by_pair:
                        scores_by_pair[pair] = float(scores[row, column])
    for (name, other_name), score in scores_by_pair.items():
        display_score = settings.projection.to_display_score(score)
        yield (
            f"{name} looks like {other_name}, already enrolled (score {display_score:.2f}): "
            f"if they are one person, merge them with {format_command('rename')}."
        )
