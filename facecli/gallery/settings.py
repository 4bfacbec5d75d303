"""A gallery's model spec, trained matcher and thresholds, and their serialization.

Settings are stored as JSON and NumPy arrays, without pickle. Every stored key is a literal here,
so that renaming a field cannot change the format.
"""

import io
import json
import math
import zlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from facecli.embedding.spec import ModelSpec
from facecli.matching.thresholds import Calibration, Thresholds
from facecli.matching.trained_matcher import ErrorRates, FaceSpace, Projection, TrainedMatcher
from facecli.options import TrainOptions

# Raises a bundled calibration for the detector "none". Aligned tight crops share a black border:
# on 64 px LFW crops, SFace's upper non-mated quantiles exceed the bundled ones by about this much.
CROP_INPUT_Z_OFFSET = 0.02

_ERROR_RATE_KEYS = ("missed", "genuine_trials", "impostors_accepted", "impostor_trials")


@dataclass(frozen=True)
class GallerySettings:
    """Everything that a gallery stores besides its people.

    Attributes:
        spec: The detector and encoder that produced the stored embeddings.
        options: The training options that the user last chose.
        matcher: None while there are too few people to calibrate.
        thresholds: The score thresholds, which are None without a matcher.
        comparison_count: The effective number of comparisons per probe in `identify`.
        dimension_count: The number of components of a template.
        needs_fit: True from a change of the people until the matcher has been refitted.
    """

    spec: ModelSpec
    options: TrainOptions = field(default_factory=TrainOptions)
    matcher: TrainedMatcher | None = None
    thresholds: Thresholds | None = None
    comparison_count: int = 0
    dimension_count: int = 0
    needs_fit: bool = False

    @property
    def needs_reembedding(self) -> bool:
        return self.spec != self.spec.current_spec

    @property
    def is_stale(self) -> bool:
        return self.needs_fit or self.needs_reembedding

    @property
    def display_thresholds(self) -> tuple[float | None, float | None]:
        """The verification and identification thresholds, on the scale that is printed."""
        if self.thresholds is None:
            return None, None
        to_display = partial(self.projection.to_display_score, is_threshold=True)
        return to_display(self.thresholds.verify), to_display(self.thresholds.identify)

    @property
    def projection(self) -> Projection:
        return self.matcher.projection if self.matcher else Projection()


def get_bundled_calibration(spec: ModelSpec) -> Calibration | None:
    """Return the calibration that is distributed with the encoder, or None if it has none."""
    z_quantiles = spec.encoder_class.get_non_mated_quantiles(spec.detector)
    if not z_quantiles:
        return None
    z_offset = CROP_INPUT_Z_OFFSET if spec.detector == "none" else 0
    return Calibration(tuple(quantile + z_offset for quantile in z_quantiles))


def create_default_settings(spec: ModelSpec, options: TrainOptions) -> GallerySettings:
    """Return the settings of a new gallery, with the bundled calibration if there is one."""
    calibration = get_bundled_calibration(spec)
    if calibration is None:
        return GallerySettings(spec, options)
    matcher = TrainedMatcher(Projection(), calibration)
    return GallerySettings(
        spec, options, matcher, calibration.compute_thresholds(options.false_match_rate, 1)
    )


def encode_settings(settings: GallerySettings) -> tuple[str, bytes]:
    """Serialize `settings` as format versions 2 and 3 store them.

    Returns:
        The JSON text, prefixed with its CRC-32 in eight hexadecimal digits, and an .npz archive of
        the float32 arrays, which is empty if there are none.
    """
    spec, options, matcher = settings.spec, settings.options, settings.matcher
    projection, thresholds = settings.projection, settings.thresholds
    face_space = projection.face_space
    rates = matcher.error_rates if matcher else None
    values = {
        "detector": spec.detector,
        "encoder": spec.encoder,
        "encoder_file": spec.file,
        "revision": spec.revision,
        "asked_metric": options.metric,
        "components": options.components,
        "margin": options.margin,
        "false_match_rate": options.false_match_rate,
        "impostor_levels": matcher and matcher.calibration.z_quantiles,
        "metric": projection.metric,
        "logit": projection.logit,
        "face_space_limit": face_space.max_distance
        if face_space and math.isfinite(face_space.max_distance)
        else None,
        "rates": rates
        and [rates.missed, rates.genuine_trials, rates.impostors_accepted, rates.impostor_trials],
        "rates_count_all_pairs": True,
        "used_outsiders": bool(matcher and matcher.uses_external_dataset),
        "thresholds": thresholds and {"verify": thresholds.verify, "identify": thresholds.identify},
        "comparisons": settings.comparison_count,
        "length": settings.dimension_count,
        "needs_fit": settings.needs_fit,
    }
    optional_arrays = {
        "metric": projection.matrix,
        "mean_face": face_space.mean if face_space else None,
        "eigenfaces": face_space.eigenfaces if face_space else None,
    }
    arrays: dict[str, Any] = {
        name: array.astype("<f4") for name, array in optional_arrays.items() if array is not None
    }
    text, archive = json.dumps(values), io.BytesIO()
    if arrays:
        np.savez(archive, **arrays)
    # SQLite has no checksums, so a corrupted digit in a threshold would go undetected.
    return f"{zlib.crc32(text.encode()):08x}{text}", archive.getvalue()


def decode_settings(text: str, archive: bytes) -> GallerySettings:
    """Invert `encode_settings`. Corrupt input raises ValueError or an error of the parsers."""
    return _build_settings(*_parse_stored_settings(text, archive))


def decode_version_1(text: str, archive: bytes) -> GallerySettings:
    """Decode the nested settings of format version 1."""
    state, stored_arrays = _parse_stored_settings(text, archive)
    spec, options, matcher = state["make"], state["recipe"], state["fit"] or {}
    projection = matcher.get("space", {})
    face_space, rates = projection.get("face_space") or {}, matcher.get("rates")
    values = {
        "detector": spec["detector"],
        "encoder": spec["encoder"],
        "encoder_file": spec["file"],
        "revision": spec["revision"],
        "asked_metric": options["metric"],
        "impostor_levels": matcher and matcher["calibration"]["levels"],
        "metric": projection.get("metric"),
        "logit": projection.get("logit"),
        "face_space_limit": face_space.get("limit"),
        "rates": rates and [rates[key] for key in _ERROR_RATE_KEYS],
        "used_outsiders": matcher.get("used_outsiders"),
        "comparisons": state["tries"],
        **{key: options[key] for key in ("components", "margin", "false_match_rate")},
        **{key: state[key] for key in ("thresholds", "length", "needs_fit")},
    }
    array_references = {
        "metric": projection.get("projection"),
        "mean_face": face_space.get("mean"),
        "eigenfaces": face_space.get("eigenfaces"),
    }
    return _build_settings(
        values,
        {
            name: stored_arrays[reference["array"]]
            for name, reference in array_references.items()
            if reference
        },
    )


def _parse_stored_settings(text: str, archive: bytes) -> tuple[Any, dict[str, Any]]:
    if int(text[:8], 16) != zlib.crc32(text[8:].encode()):
        raise ValueError("its settings fail their checksum")
    arrays = dict(np.load(io.BytesIO(archive), allow_pickle=False)) if archive else {}
    return json.loads(text[8:]), arrays


def _build_error_rates(values: Any) -> ErrorRates | None:
    if not values["rates"]:
        return None
    if values.get("rates_count_all_pairs"):
        return ErrorRates(*values["rates"])
    # Versions 1 and 2 omitted the highest non-mated scores, so their FMR is too low to report.
    fnmr, mated_count, _, _ = values["rates"]
    return ErrorRates(fnmr, mated_count, None, 0)


def _build_settings(values: Any, arrays: dict[str, Any]) -> GallerySettings:
    matcher = face_space = None
    if "eigenfaces" in arrays:
        max_distance = values["face_space_limit"] or math.inf
        face_space = FaceSpace(arrays["mean_face"], arrays["eigenfaces"], max_distance)
    if values["impostor_levels"]:
        logit = values["logit"] and tuple(values["logit"])
        matcher = TrainedMatcher(
            Projection(face_space, values["metric"], arrays.get("metric"), logit),
            Calibration(tuple(values["impostor_levels"])),
            _build_error_rates(values),
            values["used_outsiders"],
        )
    thresholds = values["thresholds"]
    return GallerySettings(
        spec=ModelSpec(
            detector=values["detector"],
            encoder=values["encoder"],
            revision=values["revision"],
            file=values["encoder_file"],
        ),
        options=TrainOptions(
            metric=values["asked_metric"],
            components=values["components"],
            margin=values["margin"],
            false_match_rate=values["false_match_rate"],
        ),
        matcher=matcher,
        thresholds=thresholds and Thresholds(thresholds["verify"], thresholds["identify"]),
        comparison_count=values["comparisons"],
        dimension_count=values["length"],
        needs_fit=values["needs_fit"],
    )
