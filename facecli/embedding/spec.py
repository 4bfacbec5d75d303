"""Identifies the detector and encoder that produced a set of embeddings."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path

from facecli.embedding.base import CustomModelFile, Encoder
from facecli.errors import ModelError
from facecli.hints import Argument
from facecli.inference.store import ModelStore
from facecli.options import DEFAULT_ENCODER, DetectorName
lazy from facecli.embedding.custom import CustomOnnxEncoder


@dataclass(frozen=True)
class ModelSpec:
    """Embeddings can be compared only if their specs are equal.

    Attributes:
        detector: The detector's name.
        encoder: The name of a module in this package, or the SHA-256 of a custom ONNX file.
        revision: The `Encoder.revision` at which the embeddings were computed.
        file: The last known path of the custom ONNX file.
    """

    detector: DetectorName
    encoder: str
    revision: int
    file: str | None = field(default=None, compare=False)

    @classmethod
    def from_options(
        cls, encoder: str | None = None, detector: DetectorName | None = None
    ) -> ModelSpec:
        """Resolve the user's choice. `detector` defaults to the one that the encoder declares.

        Raises:
            ModelError: `encoder` is neither a built-in encoder's name nor a readable file.
        """
        name, file = encoder or DEFAULT_ENCODER, None
        if _find_builtin_encoder(name) is None:
            try:
                file = str(Path(name).resolve())
                name = hashlib.sha256(Path(file).read_bytes()).hexdigest()
            except OSError as error:
                raise ModelError(
                    f"Cannot read the encoder {encoder} ({error.strerror}): "
                    f"{Argument('encoder')} takes sface, eigenfaces or an ONNX file."
                ) from error
        spec = cls("yunet", name, 0, file)
        return replace(spec.current_spec, detector=detector or spec.encoder_class.detector)

    @property
    def encoder_class(self) -> type[Encoder]:
        if self.file:
            return CustomOnnxEncoder
        if encoder_class := _find_builtin_encoder(self.encoder):
            return encoder_class
        raise ModelError(f"This facecli has no encoder called {self.encoder}: upgrade it.")

    @property
    def current_spec(self) -> ModelSpec:
        return replace(self, revision=self.encoder_class.revision)

    @property
    def label(self) -> str:
        return Path(self.file).name if self.file else self.encoder

    def load_encoder(self, store: ModelStore) -> Encoder:
        return self.encoder_class(
            store, CustomModelFile(Path(self.file), self.encoder) if self.file else None
        )


@cache
def _find_builtin_encoder(name: str) -> type[Encoder] | None:
    if not name.isidentifier() or not Path(__file__).with_name(f"{name}.py").is_file():
        return None
    return getattr(import_module(f"{__package__}.{name}"), "ENCODER", None)
