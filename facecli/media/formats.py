"""Classification of files as images or videos, by suffix or by signature."""

import os
import re
from contextlib import suppress
from pathlib import Path

from facecli.media.provenance import read_header_bytes


def _parse_suffixes(extensions: str) -> frozenset[str]:
    return frozenset(f".{extension}" for extension in extensions.split())


RAW_SUFFIXES = _parse_suffixes("cr2 cr3 nef nrw arw sr2 dng raf orf rw2 rwl pef srw")
UNSUPPORTED_RAW_SUFFIXES = _parse_suffixes("3fr crw dcr erf iiq kdc mef mos mrw raw srf x3f")
# What a camera writes beside a RAW file, as a second copy of the same exposure.
RAW_PAIR_SUFFIXES = _parse_suffixes("jpg jpeg heic heif hif")
IMAGE_SUFFIXES = (
    RAW_SUFFIXES
    | RAW_PAIR_SUFFIXES
    | _parse_suffixes("jpe jfif mpo png avif webp tif tiff bmp gif pgm ppm pbm pnm")
)
UNSUPPORTED_SUFFIXES = UNSUPPORTED_RAW_SUFFIXES | _parse_suffixes("jxl jp2 j2k psd xcf exr")
VIDEO_SUFFIXES = _parse_suffixes(
    "mp4 m4v mov qt mkv webm avi 3gp 3g2 mts m2ts m2t ts tod mpg mpeg vob mod dv wmv flv ogv"
)
# The previews and metadata that cameras and editors store beside an image or a video.
COMPANION_SUFFIXES = _parse_suffixes("thm lrv lrf xmp aae json")

SIGNATURE_BYTES = 128  # covers the list of brands in an ISO `ftyp` box
TIFF_SIGNATURE_PATTERN = re.compile(rb"II\*\0|MM\0\*")
# CR2, CR3, RAF, ORF and RW2. The other RAW formats differ from TIFF only in their tags.
RAW_SIGNATURE_PATTERN = re.compile(
    rb"II\*\0....CR\x02|....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]...\0|MMOR\0|IIU\0", re.DOTALL
)
IMAGE_SIGNATURE_PATTERN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8[79]a|BM....\0\0\0\0|P[56]\s[#\d]"
    rb"|....ftyp(hei[cxms]|mif1|avi[fs])|%b|%b"
    % (TIFF_SIGNATURE_PATTERN.pattern, RAW_SIGNATURE_PATTERN.pattern),
    re.DOTALL,
)
# MP4 and QuickTime, Matroska and WebM, AVI, and MPEG program and transport streams.
_VIDEO_SIGNATURE_PATTERN = re.compile(
    rb"....ftyp(iso|mp4|avc1|qt  |M4V|3g)|\x1a\x45\xdf\xa3|RIFF....AVI "
    rb"|\0\0\x01\xba|(....)?G\x40[\0\x11][\x10-\x3f]",
    re.DOTALL,
)
_BINARY_BYTE_PATTERN = re.compile(rb"[\0-\x08\xff]")
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"mif1"}
_AVIF_BRANDS = {b"avif", b"avis"}


def is_heic(header_bytes: bytes) -> bool:
    """Whether the `ftyp` box declares a HEIF image that is not AVIF."""
    if header_bytes[4:8] != b"ftyp":
        return False
    box = header_bytes[: int.from_bytes(header_bytes[:4])]
    brands = {box[offset : offset + 4] for offset in range(8, len(box), 4)}
    return bool(brands & _HEIC_BRANDS) and not brands & _AVIF_BRANDS


def is_video_header(suffix: str, header_bytes: bytes) -> bool:
    """Classify a file mainly by `suffix`, because audio files have the signatures of videos."""
    if suffix == ".mod":  # also Go and Fortran modules, and tracker music
        return bool(_VIDEO_SIGNATURE_PATTERN.match(header_bytes))
    if suffix in (".ts", ".mts") and header_bytes and not _BINARY_BYTE_PATTERN.search(header_bytes):
        return False  # TypeScript
    if suffix:
        return suffix in VIDEO_SUFFIXES and not IMAGE_SIGNATURE_PATTERN.match(header_bytes)
    return bool(_VIDEO_SIGNATURE_PATTERN.match(header_bytes))


def is_video(path: str | os.PathLike[str]) -> bool:
    """Classify `path`. A pipe is judged by its suffix alone, so that no data is consumed."""
    file_path, header_bytes = Path(path), b""
    with suppress(OSError, ValueError):
        if file_path.suffix.lower() in ("", *VIDEO_SUFFIXES) and file_path.is_file():
            header_bytes = read_header_bytes(file_path)
    return is_video_header(file_path.suffix.lower(), header_bytes)
