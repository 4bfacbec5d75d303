"""An encoder for the user's ONNX network. It has no bundled calibration or normalization."""

import hashlib
from pathlib import Path

from facecli.arrays import FloatArray, ImageArray
from facecli.embedding.base import CustomModelFile, Encoder
from facecli.errors import ModelError
from facecli.hints import Argument, add_hints, format_command
from facecli.inference.store import ModelStore
lazy from facecli.inference import networks


class CustomOnnxEncoder(Encoder):
    revision = 2

    def __init__(self, store: ModelStore, file: CustomModelFile | None) -> None:
        assert file is not None
        self._network = networks.load_custom_recognizer(
            _read_model_file(file, store.directory), file.path.name
        )

    def extract_features(self, crop: ImageArray) -> FloatArray:
        return self._network(crop)[0].ravel()


def _read_model_file(file: CustomModelFile, models_directory: Path | None) -> bytes:
    """Read the file with the expected SHA-256 from its recorded path or `models_directory`."""
    for path in (file.path, (models_directory or Path()) / file.path.name):
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() == file.sha256:
            return content
    message = add_hints(
        f"This gallery's encoder {file.path} has moved or changed",
        t"give its directory as {Argument('models')}",
        f"switch to another encoder with {format_command('train', encoder='sface')}",
    )
    raise ModelError(f"{message}.")
