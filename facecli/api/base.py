"""The state and the argument conversions that all of `Recognizer`'s methods share."""

import logging
import os
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Self

from facecli.detection.liveness import load_liveness_detector
from facecli.errors import FacecliError
from facecli.gallery.snapshot import GalleryProvider
from facecli.media.file_discovery import MediaFileFinder, PathLike
from facecli.media.source import ImageInput, MediaSource, iterate_sources
from facecli.options import DEFAULT_GALLERY, Channels, validate_arguments
from facecli.parallel import FLUSH, Flush
from facecli.pipeline.session import Session
from facecli.types import Observer

logger = logging.getLogger(__name__)


class RecognizerBase:
    """Holds the session and the gallery."""

    def __init__(
        self,
        gallery: PathLike | None = DEFAULT_GALLERY,
        *,
        models: PathLike | None = None,
        jobs: int | None = None,
        observer: Observer | None = None,
    ) -> None:
        """Create a recognizer. Neither the gallery nor a model is loaded until it is needed.

        Args:
            gallery: The gallery file, or None for a gallery in memory.
            models: A directory with the model files. The default is `$FACECLI_MODELS`, or else
                they are downloaded once.
            jobs: The number of worker threads. The default is one for each usable core.
            observer: Receives warnings and progress.
        """
        validate_arguments(jobs=jobs)
        models_directory = convert_to_path(models or os.environ.get("FACECLI_MODELS") or None)
        self._session = Session(models_directory, jobs, observer or Observer())
        self._gallery_provider = GalleryProvider(convert_to_path(gallery), self._session)
        logger.debug(
            "Created a recognizer: gallery=%s, models=%s, jobs=%d",
            gallery or "(in memory)",
            models_directory or "(download cache)",
            self._session.job_count,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._gallery_provider.close()

    def load(self, *, liveness: PathLike | None = None) -> None:
        """Load the gallery and warm up its models now, so that the first image has no delay.

        Args:
            liveness: A liveness model to load too. The default is `$FACECLI_LIVENESS`.

        Raises:
            EmptyGalleryError: If no person is enrolled.
            ModelError: If `liveness` is empty, missing or not a liveness model.
        """
        load_liveness_detector(convert_to_path_string(liveness))
        spec = self._gallery_provider.get_snapshot().settings.spec
        self._session.get_pipeline(spec).warm_up(self._session.job_count)

    def _resolve_names(self, names: str | Iterable[str] | None) -> list[str]:
        """Return one name or several as the gallery spells them; raise for an unknown one."""
        if names is None:
            return []
        if isinstance(names, str) or not isinstance(names, Iterable):
            names = [names]
        return [self._gallery_provider.resolve_name(name)[0] for name in names]

    def _list_sources(
        self,
        task_name: str,
        inputs: Iterable[ImageInput | Flush],
        finder: MediaFileFinder,
        channel_order: Channels,
    ) -> Iterable[MediaSource | Flush]:
        """Expand `inputs` to media sources, and announce the task to the observer.

        The expansion is lazy, unless the observer needs the total. A single in-memory image is
        copied at once, since the caller may reuse its buffer.
        """
        observer = self._session.observer
        sources = iterate_sources(inputs, finder, channel_order)
        is_single_image = (
            isinstance(inputs, list)
            and len(inputs) == 1
            and not isinstance(inputs[0], str | os.PathLike)
        )
        if is_single_image or (observer.counts_first and isinstance(inputs, Sized)):
            source_list = [source for source in sources if source is not FLUSH]
            observer.begin(task_name, len(source_list))
            return source_list
        observer.begin(task_name, None)
        return sources


def convert_to_path_string(path: PathLike | None) -> str | None:
    """Return `path` as a string with its spelling unchanged, or None for None.

    Raises:
        FacecliError: If `path` has another type.
    """
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise FacecliError(f"A path must be a str or an os.PathLike, got {path!r}.")
    return os.fspath(path)


def convert_to_path(path: PathLike | None) -> Path | None:
    """Like `convert_to_path_string`, but return a `Path`."""
    path_string = convert_to_path_string(path)
    return None if path_string is None else Path(path_string)
