"""Generation of DNG files, whose Bayer sensor data is a sample of an RGB image."""

import io
import struct

import numpy as np

BYTE, ASCII, SHORT, LONG, RATIONAL, SIGNED_RATIONAL = 1, 2, 3, 4, 5, 10
STRUCT_CODES = {BYTE: "B", ASCII: "B", SHORT: "H", LONG: "I", RATIONAL: "I", SIGNED_RATIONAL: "i"}
XYZ_TO_SRGB = (3.2406, -1.5372, -0.4986, -0.9689, 1.8758, 0.0415, 0.0557, -0.2040, 1.0570)
WHITE_LEVEL = 4095
SENSOR_BORDER_PIXELS = 16  # outside the default crop, on every side


def encode_dng(stored_image, *, preview=None, orientation=1, capture_date=None, xmp=None):
    """Return a DNG file whose default crop is `stored_image`.

    Args:
        stored_image: An RGB Pillow image with even sides, before orientation.
        preview: The Pillow image to embed as a JPEG; by default a small thumbnail.
        orientation: The EXIF Orientation tag.
        capture_date: The EXIF DateTimeOriginal tag.
        xmp: An XMP packet.
    """
    content = bytearray(b"II*\0" + bytes(4))

    def append_data(data):
        content.extend(bytes(len(content) % 2))
        content.extend(data)
        return len(content) - len(data)

    def append_directory(tags):
        entries = []
        for tag, (field_type, values) in sorted(tags.items()):
            data = struct.pack(f"<{len(values)}{STRUCT_CODES[field_type]}", *values)
            count = len(values) // (2 if field_type in (RATIONAL, SIGNED_RATIONAL) else 1)
            field = struct.pack("<I", append_data(data)) if len(data) > 4 else data
            entries.append(struct.pack("<HHI4s", tag, field_type, count, field))
        return append_data(struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4))

    def append_strip(data, width, height):
        values = {256: width, 257: height, 273: append_data(data), 278: height, 279: len(data)}
        return {tag: (LONG, [value]) for tag, value in values.items()}

    mosaic = _sample_bayer_mosaic(stored_image)
    sensor_tags = append_strip(mosaic.tobytes(), *mosaic.shape[::-1]) | {
        254: (LONG, [0]),  # NewSubfileType: the full image
        258: (SHORT, [16]),  # BitsPerSample
        259: (SHORT, [1]),  # Compression: none
        262: (SHORT, [32803]),  # PhotometricInterpretation: color filter array
        277: (SHORT, [1]),  # SamplesPerPixel
        33421: (SHORT, [2, 2]),  # CFARepeatPatternDim
        33422: (BYTE, [0, 1, 1, 2]),  # CFAPattern: RGGB
        50717: (LONG, [WHITE_LEVEL]),
        50719: (LONG, [SENSOR_BORDER_PIXELS] * 2),  # DefaultCropOrigin
        50720: (LONG, stored_image.size),  # DefaultCropSize
    }
    preview = preview or stored_image.reduce(8)
    preview.save(preview_file := io.BytesIO(), "JPEG", quality=92)
    color_matrix = [part for value in XYZ_TO_SRGB for part in (round(value * 10_000), 10_000)]
    tags = append_strip(preview_file.getvalue(), *preview.size) | {
        254: (LONG, [1]),  # NewSubfileType: reduced resolution
        258: (SHORT, [8, 8, 8]),
        259: (SHORT, [7]),  # Compression: JPEG
        262: (SHORT, [6]),  # PhotometricInterpretation: YCbCr
        271: (ASCII, b"Generic\0"),  # Make
        272: (ASCII, b"Test camera\0"),  # Model
        274: (SHORT, [orientation]),
        277: (SHORT, [3]),
        330: (LONG, [append_directory(sensor_tags)]),  # SubIFDs
        50706: (BYTE, [1, 4, 0, 0]),  # DNGVersion
        50721: (SIGNED_RATIONAL, color_matrix),  # ColorMatrix1
        50728: (RATIONAL, [1] * 6),  # AsShotNeutral
    }
    if capture_date:
        tags[34665] = LONG, [append_directory({36867: (ASCII, capture_date.encode() + b"\0")})]
    if xmp:
        tags[700] = BYTE, xmp
    content[4:8] = struct.pack("<I", append_directory(tags))
    return bytes(content)


def _sample_bayer_mosaic(image):
    border = (SENSOR_BORDER_PIXELS, SENSOR_BORDER_PIXELS)
    linear = (np.pad(image, (border, border, (0, 0))) / 255) ** 2.2
    rows, columns = np.indices(linear.shape[:2])
    return (linear[rows, columns, rows % 2 + columns % 2] * WHITE_LEVEL).round().astype("<u2")
