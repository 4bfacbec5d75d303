"""Selection of whole files by the people whom they show and by their capture date."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, lru_cache
from typing import Self

from facecli.errors import FacecliError
from facecli.formatting import format_count
from facecli.hints import Argument
from facecli.identification.identify import IdentificationResult
from facecli.identification.rows import add_capture_date
from facecli.names import compute_name_key
from facecli.parallel import FLUSH, Flush
from facecli.pipeline.capture_dates import get_capture_day, parse_period_start
from facecli.types import Observer, Row

_compute_cached_name_key = lru_cache(1024)(compute_name_key)  # rows repeat the few enrolled names


@dataclass(frozen=True)
class FileQuery:
    """The conditions that a file must meet. By default, every file does.

    Attributes:
        required_keys: The name keys of people who must all have a match in the file.
        excluded_keys: The name keys of people of whom none may have a match.
        start_day: The first day that is included.
        end_day: The first day that is excluded.
    """

    required_keys: frozenset[str] = frozenset()
    excluded_keys: frozenset[str] = frozenset()
    start_day: date | None = None
    end_day: date | None = None

    @classmethod
    def from_arguments(
        cls, *, with_: Sequence[str], without: Sequence[str], after: object, before: object
    ) -> Self:
        """Parse the arguments of `Recognizer.identify`, whose names the gallery has resolved.

        Raises:
            FacecliError: A date is malformed, or the conditions contradict each other.
        """
        query = cls(
            required_keys=frozenset(map(compute_name_key, with_)),
            excluded_keys=frozenset(map(compute_name_key, without)),
            start_day=_parse_bound("after", after),
            end_day=_parse_bound("before", before),
        )
        for name in without:
            if compute_name_key(name) in query.required_keys:
                raise FacecliError(
                    f"{Argument('with_', name)} contradicts {Argument('without', name)}."
                )
        if query.start_day and query.end_day and query.start_day >= query.end_day:
            raise FacecliError(
                f"No date is in both {Argument('after', after)} and {Argument('before', before)}: "
                f"{Argument('before')} excludes its own period, so give a later one."
            )
        return query

    @cached_property
    def has_names(self) -> bool:
        return bool(self.required_keys or self.excluded_keys)

    @cached_property
    def has_dates(self) -> bool:
        return bool(self.start_day or self.end_day)

    def matches_date(self, capture_date: str | None) -> bool:
        """Return whether an ISO 8601 date is in range. None is outside of every range."""
        if capture_date is None or not self.has_dates:
            return not self.has_dates
        return (
            (self.start_day or date.min)
            <= get_capture_day(capture_date)
            < (self.end_day or date.max)
        )

    def matches_names(self, rows: Iterable[Row]) -> bool:
        """Return whether all the `rows` of one file meet the conditions on people."""
        if not self.has_names:
            return True
        keys = {
            _compute_cached_name_key(row.name) for row in rows if row.status == "match" and row.name
        }
        return self.required_keys <= keys and self.excluded_keys.isdisjoint(keys)


def filter_results(
    results: Iterable[IdentificationResult | Flush], query: FileQuery, observer: Observer
) -> Iterator[IdentificationResult | Flush]:
    """Yield the results that match `query`, with `taken` set in their rows.

    Of any other file only an error row is kept, since the file might have matched.

    Args:
        results: If `query` has names, a video must be one result.
        query: The conditions.
        observer: Receives the number of files that were left out for having no date.
    """
    undated_count = 0
    for result in results:
        if result is FLUSH:
            yield FLUSH
            continue
        analysis = result.analysis
        if query.matches_date(analysis.capture_date) and query.matches_names(result.rows):
            yield replace(result, rows=add_capture_date(result.rows, analysis.capture_date))
        elif error_rows := [row for row in result.rows if row.status == "error"]:
            yield replace(result, analysis=replace(analysis, faces=()), rows=error_rows)
        elif query.has_dates and analysis.capture_date is None and analysis.is_last:
            undated_count += 1
    if undated_count:
        observer.note(f"Left out {format_count(undated_count, 'file')} without a capture date.")


def _parse_bound(argument_name: str, value: object) -> date | None:
    if value is None:
        return None
    try:
        return parse_period_start(str(value))
    except ValueError as error:
        raise FacecliError(
            f"{Argument(argument_name, value)} is not a date: give a year, a month or a day, "
            "as in 2019, 2019-06 or 2019-06-30."
        ) from error
