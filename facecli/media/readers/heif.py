"""HEIC: a HEIF container of HEVC tiles, which FFmpeg decodes about twice as fast as libheif.

A HEIF file (ISO/IEC 23008-12) consists of items: images, tiles and metadata, each with properties.
Item data is read only from the file's own bytes. A reference to another file or URL is an error.

Only the primary image and its alpha plane are decoded. Thumbnails, depth maps and HDR gain maps are
separate items, which are ignored.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import IO, NoReturn

from PIL import Image

from facecli.errors import PhotoError
from facecli.media.iso_boxes import FieldReader, IsoBox, find_box, iterate_boxes
from facecli.media.orientation import NormalizedBox, Orientation, Size
from facecli.media.raster import Bounds, PillowBuffer, PixelBuffer, Raster
from facecli.media.readers.base import ImageReader
lazy from facecli.media.readers import hevc

MAX_EXTENT_COUNT = 100_000  # of all items; a 200-megapixel image has about 800

ALPHA_URNS = (b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
XMP_CONTENT_TYPE = b"application/rdf+xml"
# Peak memory of a single 10-bit tile, in the decoder and in the planes.
OPAQUE_BYTES_PER_PIXEL, COMPOSITED_BYTES_PER_PIXEL = 8, 16
MAX_LAYER_COUNT = 64  # of an overlay; it bounds the decoding time
MAX_PADDED_TILE_PIXEL_COUNT = 4096 * 4096  # of a tile that is larger than its image


@dataclass(eq=False)
class HeifItem:
    """One image or metadata block.

    Attributes:
        item_type: A four-character code, such as `hvc1`, `grid` or `Exif`.
        content_type: The media type of a `mime` item.
        properties: In the order in which they apply.
        references: The items that this one refers to, by reference type.
        extents: The parts of its data; None if they are outside the file.
    """

    item_type: bytes = b""
    content_type: bytes = b""
    properties: list[IsoBox] = field(default_factory=list)
    references: dict[bytes, list[HeifItem]] = field(default_factory=dict)
    extents: list[memoryview] | None = None

    def find_property(self, box_type: bytes, prefix: bytes = b"") -> memoryview:
        """Return the payload after `prefix` of the first matching property, or an empty view."""
        for box in self.properties:
            if box.box_type == box_type and box.payload[: len(prefix)] == prefix:
                return box.payload[len(prefix) :]
        return memoryview(b"")

    @property
    def size(self) -> tuple[int, int]:
        """The width and height before cropping, rotation and mirroring."""
        fields = FieldReader(self.find_property(b"ispe"))
        fields.read_version_and_flags()
        return fields.read_integer(4), fields.read_integer(4)

    def get_extents(self) -> list[memoryview]:
        """Raise ValueError if the data is not entirely within the file."""
        if self.extents is None:
            raise ValueError("an item's data is outside the file")
        return self.extents


class HeifContainer:
    """The items of a HEIF file. Raises ValueError or LookupError if its tables are malformed."""

    def __init__(self, content: bytes) -> None:
        self._content = memoryview(content)
        meta = find_box(self._content, b"meta")[4:]
        self._items: defaultdict[int, HeifItem] = defaultdict(HeifItem)
        self.primary_item = self._items[int.from_bytes(find_box(meta, b"pitm")[4:])]
        self._parse_item_types(FieldReader(find_box(meta, b"iinf")))
        self._parse_locations(FieldReader(find_box(meta, b"iloc")), find_box(meta, b"idat"))
        self._parse_properties(find_box(meta, b"iprp"))
        if references := find_box(meta, b"iref"):
            self._parse_references(FieldReader(references))

    def find_referring_items(self, reference_type: bytes, target: HeifItem) -> list[HeifItem]:
        return [
            item
            for item in self._items.values()
            if target in item.references.get(reference_type, ())
        ]

    def _parse_item_types(self, table: FieldReader) -> None:
        table_version, _ = table.read_version_and_flags()
        table.read_integer(4 if table_version else 2)  # entry count
        for box in iterate_boxes(table.read_remainder()):
            fields = FieldReader(box.payload)
            version, _ = fields.read_version_and_flags()
            item = self._items[fields.read_integer(4 if version > 2 else 2)]
            fields.read_integer(2)  # protection index
            item.item_type = bytes(fields.read_bytes(4))
            _, _, after_name = bytes(fields.read_remainder()).partition(b"\0")
            item.content_type = after_name.partition(b"\0")[0]

    def _parse_locations(self, fields: FieldReader, inline_data: memoryview) -> None:
        version, _ = fields.read_version_and_flags()
        offset_size, length_size = divmod(fields.read_integer(1), 16)
        base_offset_size, index_size = divmod(fields.read_integer(1), 16)
        id_size, total_extent_count = 4 if version > 1 else 2, 0
        for _ in range(fields.read_integer(id_size)):
            item = self._items[fields.read_integer(id_size)]
            construction_method = fields.read_integer(2) & 0xF if version else 0
            is_internal = fields.read_integer(2) == 0 and construction_method <= 1
            source = inline_data if construction_method else self._content
            base_offset, extent_count = (
                fields.read_integer(base_offset_size),
                fields.read_integer(2),
            )
            if (total_extent_count := total_extent_count + extent_count) > MAX_EXTENT_COUNT:
                raise ValueError(f"it has more than {MAX_EXTENT_COUNT} extents")
            extents = []
            for _ in range(extent_count):
                fields.read_integer(index_size if version else 0)
                start = base_offset + fields.read_integer(offset_size)
                length = fields.read_integer(length_size)
                # Zero means the rest of the file, but Nikon writes it for an empty XMP item.
                if not length and item.item_type != b"mime":
                    length = len(source) - start
                is_internal &= start + length <= len(source)
                extents.append(source[start : start + length])
            is_internal &= sum(map(len, extents)) <= len(source)
            item.extents = extents if is_internal else None

    def _parse_properties(self, tables: memoryview) -> None:
        properties = list(iterate_boxes(find_box(tables, b"ipco")))
        for box in iterate_boxes(tables):
            if box.box_type != b"ipma":
                continue
            fields = FieldReader(box.payload)
            version, flags = fields.read_version_and_flags()
            # The top bit of each index marks the property as essential.
            index_size, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
            for _ in range(fields.read_integer(4)):
                item = self._items[fields.read_integer(4 if version else 2)]
                for _ in range(fields.read_integer(1)):
                    if number := fields.read_integer(index_size) & index_mask:
                        item.properties.append(properties[number - 1])

    def _parse_references(self, table: FieldReader) -> None:
        version, _ = table.read_version_and_flags()
        id_size = 4 if version else 2
        for box in iterate_boxes(table.read_remainder()):
            fields = FieldReader(box.payload)
            item = self._items[fields.read_integer(id_size)]
            targets = [
                self._items[fields.read_integer(id_size)] for _ in range(fields.read_integer(2))
            ]
            item.references.setdefault(box.box_type, []).extend(targets)


class HeifReader(ImageReader):
    format_name = "HEIF"

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._container = HeifContainer(self.content)
        self._item = self._container.primary_item
        self._orientation, self._crop = _parse_transformations(self._item)
        left, top, right, bottom = self._crop
        self.stored_size = right - left, bottom - top
        self._layers = [self._item]
        if self._item.item_type == b"iovl":
            self._layers = self._item.references[b"dimg"]
            if len(self._layers) > MAX_LAYER_COUNT:
                _reject_item(self._item)
        alpha_items = list(filter(None, map(self._find_alpha_item, self._layers)))
        self._is_opaque = self._item.item_type != b"iovl" and not alpha_items
        items = (self._item, *self._layers, *alpha_items)
        uncropped_ratio = max(math.prod(item.size) for item in items) / math.prod(self.stored_size)
        byte_count = OPAQUE_BYTES_PER_PIXEL if self._is_opaque else COMPOSITED_BYTES_PER_PIXEL
        self.bytes_per_pixel = byte_count * uncropped_ratio

    @property
    def orientation(self) -> Orientation:
        """From the `irot` and `imir` properties. In HEIF, the EXIF tag is only informative."""
        return self._orientation

    def decode_image(self, max_downscale_factor: float = math.inf) -> Raster:
        buffer: PixelBuffer
        if self._is_opaque:
            buffer = replace(
                _decode_item(self._item, full_quality=max_downscale_factor <= 1), crop=self._crop
            )
        else:
            buffer = PillowBuffer(self._composite_layers())
        return Raster(buffer, self.orientation, self.stored_size)

    def read_exif(self) -> Image.Exif:
        exif = Image.Exif()
        if data := self._read_metadata_item(b"Exif"):
            exif.load(data[4 + int.from_bytes(data[:4]) :])  # the offset of the TIFF header
        return exif

    def read_xmp(self) -> bytes:
        return self._read_metadata_item(XMP_CONTENT_TYPE)

    def read_icc_profile(self) -> bytes:
        return bytes(_find_color_property(self._item, b"prof", b"rICC"))

    def _read_metadata_item(self, item_or_content_type: bytes) -> bytes:
        for item in self._container.find_referring_items(b"cdsc", self._item):
            if item_or_content_type in (item.item_type, item.content_type):
                return b"".join(item.extents or ())
        return b""

    def _find_alpha_item(self, image_item: HeifItem) -> HeifItem | None:
        for item in self._container.find_referring_items(b"auxl", image_item):
            if bytes(item.find_property(b"auxC")[4:]).partition(b"\0")[0] in ALPHA_URNS:
                return item
        return None

    def _composite_layers(self) -> Image.Image:
        """Draw the image, or each layer of an overlay, onto white."""
        canvas = Image.new("RGB", self.stored_size, "white")
        for layer, (x, y) in zip(self._layers, _parse_layer_offsets(self._item, len(self._layers))):
            color = _decode_item(layer, full_quality=True)
            image = Image.fromarray(color.read_region(color.crop, 1)).convert("RGB")
            if alpha_item := self._find_alpha_item(layer):
                alpha = Image.fromarray(_decode_item(alpha_item, full_quality=True).planes[0])
                mode = "RGBa" if b"prem" in layer.references else "RGBA"  # RGBa is premultiplied
                image = Image.merge(mode, (*image.split(), alpha.resize(image.size))).convert(
                    "RGBA"
                )
            canvas.paste(
                image, (x - self._crop[0], y - self._crop[1]), image if alpha_item else None
            )
        return canvas


def _find_color_property(item: HeifItem, *color_types: bytes) -> memoryview:
    """Return a `colr` payload of `item`, or else of its first tile, or an empty view."""
    payloads = (
        candidate.find_property(b"colr", color_type)
        for candidate in (item, *item.references.get(b"dimg", [])[:1])
        for color_type in color_types
    )
    return next(filter(None, payloads), memoryview(b""))


def _decode_item(item: HeifItem, full_quality: bool) -> hevc.YCbCrBuffer:
    tile_items = item.references[b"dimg"] if item.item_type == b"grid" else [item]
    if item.item_type == b"iden":  # another image, with further properties
        [source] = item.references[b"dimg"]
        return (
            _decode_item(source, full_quality) if source.size == item.size else _reject_item(item)
        )
    for tile in tile_items:
        if tile.item_type != b"hvc1":
            _reject_item(tile)
    tile_size = tile_items[0].size
    _validate_grid(item.size, tile_size, len(tile_items))
    tiles = [hevc.Tile(tile.find_property(b"hvcC"), tile.get_extents()) for tile in tile_items]
    buffer = hevc.decode_grid(tiles, tile_size, item.size, full_quality=full_quality)
    if nclx := _find_color_property(item, b"nclx"):  # overrides the bitstream
        encoding = hevc.ColorEncoding(int.from_bytes(nclx[4:6]), nclx[6] >= 0x80)
        return replace(buffer, encoding=encoding)
    return buffer


def _reject_item(item: HeifItem) -> NoReturn:
    item_type = item.item_type.decode("ascii", "replace")
    raise PhotoError(f"unsupported HEIF image type {item_type!r}; export it as a JPEG")


def _parse_layer_offsets(item: HeifItem, layer_count: int) -> list[tuple[int, int]]:
    if item.item_type != b"iovl":
        return [(0, 0)]
    fields = FieldReader(item.get_extents()[0])
    field_size = 4 if fields.read_integer(2) & 1 else 2  # from the version and flags
    fields.read_bytes(8 + 2 * field_size)  # the fill color and the canvas size
    return [
        (fields.read_integer(field_size, signed=True), fields.read_integer(field_size, signed=True))
        for _ in range(layer_count)
    ]


def _validate_grid(image_size: Size, tile_size: Size, tile_count: int) -> None:
    """Raise ValueError unless the tiles cover the image and are not far larger than it."""
    grid_shape = [math.ceil(image_size[axis] / tile_size[axis]) for axis in (0, 1)]
    is_oversized = math.prod(tile_size) > max(math.prod(image_size), MAX_PADDED_TILE_PIXEL_COUNT)
    if math.prod(grid_shape) != tile_count or is_oversized:
        raise ValueError(f"{tile_count} tiles of size {tile_size} do not fit size {image_size}")


def _parse_transformations(item: HeifItem) -> tuple[Orientation, Bounds]:
    """Combine the `clap`, `irot` and `imir` properties into a crop followed by an orientation."""
    orientation, crop = Orientation(), (0, 0, *item.size)
    for box in item.properties:
        if box.box_type == b"irot":
            for _ in range(box.payload[0] & 3):
                orientation = orientation.rotate_counterclockwise()
        elif box.box_type == b"imir":
            orientation = orientation.apply_mirror(horizontally=bool(box.payload[0] & 1))
        elif box.box_type == b"clap":
            crop = _apply_clean_aperture(FieldReader(box.payload), crop, orientation)
    if crop[0] >= crop[2] or crop[1] >= crop[3]:
        raise ValueError("the image has no pixels")
    return orientation, crop


def _apply_clean_aperture(fields: FieldReader, crop: Bounds, orientation: Orientation) -> Bounds:
    """Narrow `crop` by a `clap` property, which is a size and an offset from the center."""
    width, height, x_offset, y_offset = (
        fields.read_integer(4, signed=True) / fields.read_integer(4) for _ in range(4)
    )
    left, top, right, bottom = crop
    old_width, old_height = orientation.transform_size((right - left, bottom - top))
    display_box = NormalizedBox(
        math.floor(x_offset + (old_width - width) / 2) / old_width,
        math.floor(y_offset + (old_height - height) / 2) / old_height,
        round(width) / old_width,
        round(height) / old_height,
    )
    box = orientation.to_stored(display_box.clip_to_image())
    return (
        left + round(box.left * (right - left)),
        top + round(box.top * (bottom - top)),
        left + round((box.left + box.width) * (right - left)),
        top + round((box.top + box.height) * (bottom - top)),
    )
