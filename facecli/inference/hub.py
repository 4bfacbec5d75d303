"""Anonymous downloads from the Hugging Face Hub."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

# Caps the library's timeout settings. A socket rejects a timeout of over 2**31 milliseconds.
MAX_TIMEOUT_SECONDS = 24 * 60 * 60

_settings_lock = threading.Lock()


def download_file(repository: str, name: str, on_progress: Callable[[int], None]) -> bytes:
    """Download a file without sending a token or telemetry. `huggingface_hub` retries.

    Args:
        repository: The repository ID, as "owner/name".
        name: The file's path in the repository.
        on_progress: Receives the number of bytes downloaded so far.

    Raises:
        ConnectionError: The download failed, or HF_HUB_OFFLINE is set.
    """
    if constants.HF_HUB_OFFLINE:
        raise ConnectionError(f"{name} is not downloaded yet and HF_HUB_OFFLINE is set")

    class ProgressAdapter(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]
            self._byte_count = 0

        def update(self, n: int = 1) -> None:
            self._byte_count += n
            on_progress(self._byte_count)

    on_progress(0)
    try:
        with _override_settings(), tempfile.TemporaryDirectory() as directory:
            path = hf_hub_download(
                repository, name, local_dir=directory, token=False, tqdm_class=ProgressAdapter
            )
            return Path(path).read_bytes()
    except Exception as error:  # The library and its HTTP client share no narrower base class.
        # The first line of the message is the cause, and the rest is advice on the library's API.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise ConnectionError(
            f"The download of {name} from {constants.ENDPOINT} failed ({cause})"
        ) from error


@contextmanager
def _override_settings() -> Iterator[None]:
    """Change the library's global settings, and restore the host program's values on exit."""
    with _settings_lock:
        overrides = {
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_ETAG_TIMEOUT": min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS),
            "HF_HUB_DOWNLOAD_TIMEOUT": min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS),
        }
        previous_values = {name: getattr(constants, name) for name in overrides}
        vars(constants).update(overrides)
        try:
            yield
        finally:
            vars(constants).update(previous_values)
