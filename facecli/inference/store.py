"""The published model files, and the per-user cache of downloaded and compiled models."""

import hashlib
import logging
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
lazy import getpass
lazy import tempfile

from platformdirs import user_cache_path
lazy from filelock import FileLock

from facecli.errors import ModelError
from facecli.hints import Argument, add_hints
lazy from facecli.inference.hub import download_file

logger = logging.getLogger(__name__)

DownloadProgress = Callable[[str, int, int], None]  # file name, bytes downloaded, total bytes


def load_or_create(
    name: str, create_content: Callable[[], bytes], is_intact: Callable[[memoryview], bool]
) -> memoryview:
    """Return a cache entry, creating it only once even if several processes start together.

    If the user's cache directory is read-only, a private temporary directory is used instead.

    Args:
        name: The entry's file name.
        create_content: Called if the entry is missing or corrupt.
        is_intact: Validates the stored bytes.
    """

    def read_entry(directory: Path) -> memoryview | None:
        try:
            content = mmap_file(directory / name)
        except OSError:
            return None
        return content if is_intact(content) else None

    user_directory = user_cache_path("facecli", appauthor=False)
    if content := read_entry(user_directory):
        return content
    fallback_directory = Path(tempfile.gettempdir(), f"facecli-cache-{_get_user_id()}")
    directory = next(filter(_is_private_and_writable, (user_directory, fallback_directory)), None)
    if directory is None:
        return memoryview(create_content())

    with FileLock(directory / f"{name}.lock"):
        if content := read_entry(directory):
            return content
        logger.debug("Creating the cache entry %s", directory / name)
        content = memoryview(create_content())
        partial_path = directory / f"{name}.part"
        try:
            partial_path.write_bytes(content)
            partial_path.replace(directory / name)
        except OSError:  # The disk is full, so the next run creates the entry again.
            partial_path.unlink(missing_ok=True)
        return content


def mmap_file(path: Path) -> memoryview:
    """Return a copy-on-write memory map of the file at `path`."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:  # An empty file cannot be mapped.
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False))


def _get_user_id() -> str:
    return str(os.getuid()) if hasattr(os, "getuid") else getpass.getuser()


def _is_private_and_writable(directory: Path) -> bool:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    is_owned_by_user = not hasattr(os, "getuid") or directory.stat().st_uid == os.getuid()
    return is_owned_by_user and os.access(directory, os.W_OK)


@dataclass(frozen=True)
class ModelFile:
    """A file on the Hugging Face Hub, pinned by its digest."""

    repository: str
    name: str
    size_bytes: int
    sha256: str

    def has_valid_digest(self, content: bytes | memoryview) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


YUNET_FILE = ModelFile(
    "opencv/face_detection_yunet",
    "face_detection_yunet_2023mar_int8bq.onnx",
    122_489,
    "49f000ec501fef24739071fc7e68267d32209045b6822c0c72dce1da25726f10",
)
SFACE_FILE = ModelFile(
    "opencv/face_recognition_sface",
    "face_recognition_sface_2021dec_int8bq.onnx",
    10_667_852,
    "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee",
)


@dataclass(frozen=True)
class ModelStore:
    """Provides the model files.

    Attributes:
        directory: A read-only directory that contains them. With None, they are downloaded.
        on_download: Receives the progress of each download.
    """

    directory: Path | None = None
    on_download: DownloadProgress | None = None

    def read_model(self, model: ModelFile) -> memoryview:
        """Return the content of `model`.

        Raises:
            ModelError: The file is unavailable or does not match its SHA-256.
        """
        if self.directory is None:
            return load_or_create(
                model.name, lambda: self._download_model(model), model.has_valid_digest
            )
        path = self.directory / model.name
        try:
            content = mmap_file(path)
        except OSError as error:
            raise _create_unavailable_error(f"Cannot read {path} ({error.strerror})") from error
        if not model.has_valid_digest(content):
            raise _create_unavailable_error(f"{path} does not match its published SHA-256")
        return content

    def _download_model(self, model: ModelFile) -> bytes:
        def report_progress(byte_count: int) -> None:
            if self.on_download:
                self.on_download(model.name, byte_count, model.size_bytes)

        try:
            content = download_file(model.repository, model.name, report_progress)
        except ConnectionError as error:
            raise _create_unavailable_error(str(error)) from error
        if len(content) < model.size_bytes:
            raise _create_unavailable_error(
                f"The download of {model.name} was truncated at {len(content):,} of "
                f"{model.size_bytes:,} bytes"
            )
        if not model.has_valid_digest(content):
            raise _create_unavailable_error(
                f"The download of {model.name} does not match its SHA-256"
            )
        return content


def _create_unavailable_error(cause: str) -> ModelError:
    message = add_hints(
        cause,
        f"put {YUNET_FILE.name} and {SFACE_FILE.name}, from huggingface.co/opencv, in a directory "
        f"and pass it as {Argument('models')}",
        t"use {Argument('encoder', 'eigenfaces')}, which needs no download",
    )
    return ModelError(f"{message}.")
