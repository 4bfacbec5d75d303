"""Redaction of one still image."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from facecli.errors import PhotoError
from facecli.media import files
from facecli.media.decoding import decode_full_image, open_reader, translate_decoder_errors
from facecli.media.image import DecodedImage
from facecli.media.memory_budget import reserve_memory
from facecli.media.source import MediaSource
from facecli.options import RedactionStyle
from facecli.redaction.masks import apply_masks
from facecli.redaction.visibility import VisibilityPolicy, build_outcomes
from facecli.types import Row

JPEG_QUALITY = 95
PNG_COMPRESSION_LEVEL = 3  # zlib's default of 6 takes several times as long on a photograph
WORKING_BYTES_PER_PIXEL = 11  # two Pillow images and one array


def redact_image(
    source: MediaSource, output_path: Path, policy: VisibilityPolicy, *, style: RedactionStyle
) -> list[Row]:
    """Write a redacted copy of `source`: a PNG if `output_path` has that suffix, or else a JPEG.

    The copy is encoded from the pixels that were searched and their color profile, so nothing
    else in the source can reach it.

    Returns:
        A row for each face, from left to right.

    Raises:
        PhotoError: `source` cannot be decoded, or has several frames.
        FacecliError: `output_path` cannot be written.
    """
    data = source.read_data()
    with reserve_memory(WORKING_BYTES_PER_PIXEL * _count_still_pixels(data)):
        image = decode_full_image(data)
        candidates = policy.find_candidates(DecodedImage(image))
        candidates = [candidate for candidate in candidates if not candidate.is_low_confidence]
        rows = [policy.decide_candidate(candidate, source) for candidate in candidates]
        outcomes = build_outcomes(candidates, rows)
        pixels, icc_profile = np.array(image), image.info.get("icc_profile")
        del image
        masks = [outcome.mask for outcome in outcomes if not outcome.is_visible]
        visible_faces = [outcome.mask.face for outcome in outcomes if outcome.is_visible]
        apply_masks(pixels, masks, visible_faces, style)
        content = _encode_image(Image.fromarray(pixels), output_path.suffix, icc_profile)
    files.write_marked_file(output_path, content, "redacted")
    return [outcome.row for outcome in outcomes]


def _count_still_pixels(data: bytes | Image.Image) -> int:
    """Return the pixel count of a still image; raise `PhotoError` for any other."""
    if isinstance(data, Image.Image):
        return math.prod(data.size)
    reader = open_reader(io.BytesIO(data))
    with translate_decoder_errors():
        if reader.has_multiple_frames:
            raise PhotoError(
                "it has several frames or pages; convert it to a video or to separate images"
            )
    return math.prod(reader.stored_size)


def _encode_image(image: Image.Image, suffix: str, icc_profile: bytes | None) -> bytes:
    content = io.BytesIO()
    try:
        if suffix.lower() == ".png":
            image.save(
                content, "PNG", compress_level=PNG_COMPRESSION_LEVEL, icc_profile=icc_profile
            )
        else:
            image.save(content, "JPEG", quality=JPEG_QUALITY, icc_profile=icc_profile)
    except (OSError, ValueError) as error:  # JPEG allows at most 65,500 pixels on a side
        raise PhotoError(f"its copy cannot be encoded ({error})") from error
    return content.getvalue()
