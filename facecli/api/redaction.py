"""The method of `Recognizer` that hides faces."""

from collections.abc import Callable, Iterable
from pathlib import Path

from facecli.api.base import RecognizerBase, convert_to_path_string
from facecli.errors import FacecliError
from facecli.hints import Argument
from facecli.media.file_discovery import MediaFileFinder, PathLike
from facecli.media.source import ImageInputs, ensure_iterable, iterate_sources
from facecli.options import DEFAULT_REDACTION_STYLE, Channels, RedactionStyle, validate_arguments
from facecli.parallel import FLUSH
from facecli.types import Row
lazy from facecli.redaction.redact import redact_sources
lazy from facecli.redaction.visibility import PersonSelection, VisibilityPolicy


class RedactionMixin(RecognizerBase):
    """Redaction of images and videos."""

    def redact(
        self,
        paths: ImageInputs,
        *,
        out: PathLike,
        keep: str | Iterable[str] | None = None,
        keep_enrolled: bool = False,
        only: str | Iterable[str] | None = None,
        style: RedactionStyle = DEFAULT_REDACTION_STYLE,
        channels: Channels = "rgb",
        on_row: Callable[[Row], None] | None = None,
    ) -> list[Row]:
        """Write a copy of each image and video in which faces are hidden.

        Every face is hidden unless `keep`, `keep_enrolled` or `only` is given. Only those need a
        gallery.

        Args:
            paths: Images, videos and directories.
            out: The output directory. Earlier copies of the same files in it are replaced.
            keep: Enrolled people who stay visible where `identify` matches them.
            keep_enrolled: Keep every enrolled person visible.
            only: Hide only these enrolled people, and any face that could be one of them.
            style: How to fill a face's mask.
            channels: The channel order of arrays.
            on_row: Called with each row once its file's copy is complete.

        Returns:
            A row with status "redacted" or "kept" for each face, or for each interval of a video,
            and a "no_face" row for a file without any. Their `output` is the copy's path. A file
            with an "error" row has no copy.

        Raises:
            FacecliError: If a name is not enrolled, `only` is combined with `keep` or
                `keep_enrolled`, or `out` is an input directory or cannot be written.
        """
        validate_arguments(style=style, channels=channels)
        if not convert_to_path_string(out):
            raise FacecliError(f"{Argument('out')} must be a directory, got {out!r}.")
        selection = PersonSelection(
            self._resolve_names(keep), keep_enrolled, self._resolve_names(only)
        )
        policy = VisibilityPolicy(self._gallery_provider, selection)
        finder = MediaFileFinder(self._session.observer, include_videos=True)
        inputs = iterate_sources(ensure_iterable(paths), finder, channels)
        sources = [source for source in inputs if source is not FLUSH]
        rows = []
        for row in redact_sources(
            sources,
            Path(out),
            policy,
            input_directories=finder.searched_directories,
            style=style,
            session=self._session,
        ):
            rows.append(row)
            if on_row:
                on_row(row)
        return rows
