"""Aggregate rows by person: how often and when each was seen."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from facecli.media.source import MediaSource
from facecli.names import compute_name_key
from facecli.pipeline.near_duplicates import FaceObservation, find_near_duplicates
from facecli.types import Presence, Row


def summarize_rows(rows: Iterable[Row], job_count: int = 1) -> list[Presence]:
    """Return each matched person's presence, sorted by name. Near-duplicates count once."""
    rows_by_name = defaultdict(list)
    for row in rows:
        if row.status == "match" and row.name:
            rows_by_name[row.name].append(row)
    return [
        _summarize_person(name, rows_by_name[name], job_count)
        for name in sorted(rows_by_name, key=compute_name_key)
    ]


def _summarize_person(name: str, rows: Sequence[Row], job_count: int) -> Presence:
    """The first and last file go by capture time if any has one, and otherwise by input order."""
    distinct_rows = _drop_near_duplicates(rows, job_count)
    # A copy can have kept the capture time that the counted file has lost.
    dated = [(row.taken, row.path) for row in rows if row.taken and row.start is None]
    dated.sort(key=lambda item: item[0])
    first_taken, first_path = dated[0] if dated else (None, distinct_rows[0].path)
    last_taken, last_path = dated[-1] if dated else (None, distinct_rows[-1].path)
    tracks = [
        (row.path, row.start, row.end)
        for row in distinct_rows
        if row.start is not None and row.end is not None
    ]
    return Presence(
        name=name,
        count=len(distinct_rows),
        first_path=first_path,
        last_path=last_path,
        first_taken=first_taken,
        last_taken=last_taken,
        start=min((start for path, start, _ in tracks if path == tracks[0][0]), default=None),
        end=max((end for path, _, end in tracks if path == tracks[-1][0]), default=None),
        seconds=round(sum(end - start for _, start, end in tracks), 3) if tracks else None,
    )


def _drop_near_duplicates(rows: Sequence[Row], job_count: int) -> list[Row]:
    """Keep the first row of each exposure, and every row that carries no embedding."""
    observations = {
        index: FaceObservation(
            MediaSource(row.path, is_video=row.start is not None), row.box, embedding, row.time
        )
        for index, row in enumerate(rows)
        if row.box and (embedding := row.get_embedding()) is not None
    }
    row_indices = list(observations)
    duplicate_indices = {
        row_indices[position]
        for positions in find_near_duplicates(list(observations.values()), job_count)
        for position in positions[1:]
    }
    return [row for index, row in enumerate(rows) if index not in duplicate_indices]
