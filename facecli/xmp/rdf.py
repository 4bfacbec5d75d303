"""RDF/XML access to XMP packets. Names have the conventional prefix, as in `dc:subject`."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from lxml import etree

Node = Any  # an lxml element, which has no type information

NAMESPACES = {
    "x": "adobe:ns:meta/",
    "xml": "http://www.w3.org/XML/1998/namespace",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPRI": "http://ns.microsoft.com/photo/1.2/t/RegionInfo#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "darktable": "http://darktable.sf.net/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpNote": "http://ns.adobe.com/xmp/note/",
    "facecli": "urn:facecli:xmp:1/",
}
_EMPTY_DOCUMENT = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="{NAMESPACES["x"]}"><rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}"/></x:xmpmeta>
<?xpacket end="w"?>""".encode()


@cache
def expand_name(name: str) -> str:
    """Convert `prefix:local` to lxml's `{namespace}local`."""
    prefix, _, local_name = name.partition(":")
    return f"{{{NAMESPACES[prefix]}}}{local_name}"


ARRAY_TAGS = [expand_name(array_type) for array_type in ("rdf:Bag", "rdf:Seq", "rdf:Alt")]


def parse_packet(content: bytes = _EMPTY_DOCUMENT) -> Node:
    """Return the `rdf:RDF` element of `content`, whose fields are the packet's properties.

    Raises:
        ValueError: `content` is not well-formed, declares a document type or has no `rdf:RDF`.
    """
    parser = etree.XMLParser(resolve_entities=False, load_dtd=False, no_network=True)
    if b"\0" not in content[:4]:  # in UTF-16, null bytes are not padding
        content = content.strip(b"\0 \t\r\n")
    try:
        document = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"it is not well-formed XML, at line {error.lineno}") from error
    if document.getroottree().docinfo.doctype:
        raise ValueError("it declares a document type, which XMP does not allow")
    if (root := next(document.iter(expand_name("rdf:RDF")), None)) is None:
        raise ValueError("it has no rdf:RDF element")
    return root


def serialize_packet(root: Node) -> bytes:
    """Return the indented UTF-8 document, including the nodes that surround `root`."""
    tree = root.getroottree()
    etree.indent(tree, " ")
    return bytes(etree.tostring(tree, encoding="utf-8", pretty_print=True))


def find_field(struct: Node | None, *names: str) -> Node | None:
    """Return the element at the path `names` of nested fields, or None."""
    for name in names:
        matches = (parent.find(expand_name(name)) for parent in _get_field_parents(struct))
        struct = next((element for element in matches if element is not None), None)
    return struct


def get_text(struct: Node | None, name: str) -> str:
    """Return a simple field, stored as an attribute or an element, or "" if it is absent."""
    tag = expand_name(name)
    for parent in _get_field_parents(struct):
        if (value := parent.get(tag, parent.findtext(tag))) is not None:
            return str(value).strip()
    return ""


def find_array(struct: Node | None, *names: str) -> Node | None:
    """Return the Bag, Seq or Alt at the path `names`, or None."""
    element = find_field(struct, *names)
    return None if element is None else next(element.iterchildren(*ARRAY_TAGS), None)


def get_items(struct: Node | None, *names: str) -> list[Node]:
    array = find_array(struct, *names)
    return [] if array is None else list(array.iterchildren(expand_name("rdf:li")))


def get_texts(struct: Node | None, name: str) -> list[str]:
    """Return an array's non-empty values. Some writers store a single value without an array."""
    values = [get_item_text(item) for item in get_items(struct, name)] or [get_text(struct, name)]
    return [value for value in values if value]


def get_item_text(item: Node) -> str:
    return str(item.text or "").strip()


def iterate_fields(struct: Node) -> Iterator[tuple[str, Node]]:
    """Yield each field's expanded name and element. An attribute yields a detached element."""
    syntax_prefixes = (expand_name("rdf:"), expand_name("xml:"))
    for parent in _get_field_parents(struct):
        for tag, value in parent.attrib.items():
            if tag.startswith("{") and not tag.startswith(syntax_prefixes):
                namespace = etree.QName(tag).namespace
                prefixes = {prefix: uri for prefix, uri in parent.nsmap.items() if uri == namespace}
                element = etree.Element(tag, nsmap=prefixes)
                element.text = value
                yield tag, element
        for element in parent.iterchildren(etree.Element):
            if not element.tag.startswith(syntax_prefixes):
                yield element.tag, element


def add_field(parent: Node, name: str, value: str | Mapping[str, Any] | None = None) -> Node:
    """Append and return a field or item: text for a str, a struct for a mapping, else empty."""
    field_names = (name, *(value if isinstance(value, Mapping) else ()))
    prefixes = [field_name.partition(":")[0] for field_name in field_names]
    declared = parent.nsmap.values()
    undeclared = {key: NAMESPACES[key] for key in prefixes if NAMESPACES[key] not in declared}
    element = etree.SubElement(ensure_field_parent(parent), expand_name(name), nsmap=undeclared)
    if isinstance(value, Mapping):
        element.set(expand_name("rdf:parseType"), "Resource")
        for field_name, field_value in value.items():
            add_field(element, field_name, field_value)
    else:
        element.text = value
    return element


def ensure_field_parent(struct: Node) -> Node:
    """Return the element under which a new field of `struct` belongs, creating it if necessary."""
    if struct.tag == expand_name("rdf:RDF") and find_field(struct, "rdf:Description") is None:
        etree.SubElement(struct, expand_name("rdf:Description"), {expand_name("rdf:about"): ""})
    return _get_field_parents(struct)[0]


def ensure_array(struct: Node, name: str, array_type: str = "rdf:Bag") -> Node:
    """Return the field's array, creating it if necessary. A scalar value becomes its first item."""
    if (array := find_array(struct, name)) is not None:
        return array
    scalar_values = get_texts(struct, name)
    remove_field(struct, expand_name(name))
    array = add_field(add_field(struct, name), array_type)
    for value in scalar_values:
        add_field(array, "rdf:li", value)
    return array


def set_field(struct: Node, name: str, value: str | Mapping[str, Any] | None) -> None:
    """Replace a field, or remove it if `value` is None."""
    remove_field(struct, expand_name(name))
    if value is not None:
        add_field(struct, name, value)


def remove_field(struct: Node, expanded_name: str) -> None:
    for parent in _get_field_parents(struct):
        parent.attrib.pop(expanded_name, None)
        for element in parent.findall(expanded_name):
            parent.remove(element)


def remove_item(item: Node) -> None:
    """Remove an array item. Removing the last item removes the whole top-level property."""
    if len(item.getparent().findall(item.tag)) == 1:
        while item.getparent().getparent().tag != expand_name("rdf:RDF"):
            item = item.getparent()
    item.getparent().remove(item)


def _get_field_parents(struct: Node | None) -> list[Node]:
    """A struct's fields are on its `rdf:Description` children or on the struct itself."""
    return [] if struct is None else [*struct.iterchildren(expand_name("rdf:Description")), struct]
