"""The page of a group output directory. It has no script and loads nothing remote."""

import os
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from facecli.clustering.group_state import is_named_directory
from facecli.formatting import escape_control_characters, format_count

MAX_VISIBLE_TILE_COUNT = 24  # two or three full rows; the others are collapsed
MAX_ASIDE_TILE_COUNT = 4  # one row of the side column
MAX_ASIDE_DIRECTORY_COUNT = 3

_HEAD_HTML = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src 'self' file:; style-src 'unsafe-inline'">
<title>Who is in your photos</title>
<style>
:root { color-scheme: light dark; font: 16px/1.45 system-ui, sans-serif }
body { max-width: 78rem; margin: 0 auto; padding: 1rem 1.5rem 4rem }
h1 { margin-bottom: .2rem } h2 { margin-top: 2rem } h3, h4 { margin: 0 0 .5rem }
h3, h4, code { overflow-wrap: anywhere }
h4, small { font-weight: normal } small, .note { opacity: .7 } small { white-space: nowrap }
code { background: #8882; padding: .1em .4em; border-radius: 4px }
section { display: flex; flex-wrap: wrap; gap: 1rem; padding: .9rem 0; border-top: 1px solid #8884;
 content-visibility: auto; contain-intrinsic-size: auto 11rem }
section > div { flex: 1 1 22rem; min-width: 0 }
section:target { background: #fc03 }
aside { flex: 0 1 25rem; padding: .6rem; border-radius: 8px; background: #d902; align-self: start }
aside p + h4 { margin-top: .7rem }
.faces { display: flex; flex-wrap: wrap; gap: 4px; margin: 0 }
img { display: block; width: 96px; height: 96px; object-fit: cover; border-radius: 6px;
 background: #8882; object-view-box: inset(14%) }
.probable { margin-left: .4rem; padding: .1em .6em; border-radius: 1em; background: #2a63;
 font-size: 1rem; font-weight: normal }
div.note { margin-bottom: .6rem }
summary { cursor: pointer; margin: .4rem 0 }
</style>
"""
_INSTRUCTIONS_HTML = """<ol>
<li><b>Correct.</b> In your file manager, open <code>{directory}</code>. Delete a face crop that
shows someone else, or move it to the right directory. Your photos are not touched.
<li><b>Name.</b> Rename a directory to the person's name. If one person has several directories,
move the crops into one.
<li><b>Enroll.</b> Run <code>facecli enroll {argument}</code>. It skips unnamed directories.
</ol>
<p class="note">Click a face to open its photo. To bring this page up to date, run
<code>facecli group</code> again: it keeps your changes.</p>
"""


class Tile(NamedTuple):
    """One face on the page."""

    image_path: str  # relative to the page, with forward slashes
    link: str | None  # the URL of its source
    file_name: str  # the tooltip, by which the user finds the file


@dataclass(frozen=True)
class PageContent:
    """What the page shows.

    Attributes:
        tiles: The faces of each subdirectory, where "" is the output directory itself.
        similar_pairs: Subdirectories that may be one person, most similar first.
        probable_names: The enrolled person whom an unnamed subdirectory probably shows.
        ungrouped_tiles: Some or all of the faces that are in no group.
        ungrouped_count: The number of all of those.
    """

    tiles: Mapping[str, Sequence[Tile]]
    similar_pairs: Sequence[tuple[str, str]]
    probable_names: Mapping[str, str]
    ungrouped_tiles: Sequence[Tile]
    ungrouped_count: int


def render_page(output_directory: Path, content: PageContent) -> bytes:
    """Return the HTML: unnamed and named directories, each by size, then the ungrouped faces."""
    tiles = content.tiles
    directories = sorted(tiles, key=lambda name: (-len(tiles[name]), len(name), name))
    similar_directories: dict[str, dict[str, None]] = defaultdict(dict)
    for first, second in content.similar_pairs:
        if first != second and not (is_named_directory(first) and is_named_directory(second)):
            similar_directories[first][second] = similar_directories[second][first] = None
    unnamed = [name for name in directories if not is_named_directory(name)]
    named = [name for name in directories if is_named_directory(name)]
    path = str(output_directory.absolute())
    argument = f'"{path}"' if os.name == "nt" else shlex.quote(path)
    face_count = sum(map(len, tiles.values()))
    parts = [
        _HEAD_HTML,
        f"<h1>Who is in your photos</h1>\n<p>{format_count(face_count, 'face')}: "
        f"{format_count(len(unnamed), 'group')} to name, {len(named):,} named. "
        f"{format_count(content.ungrouped_count, 'other face')} in no group.</p>\n",
        _INSTRUCTIONS_HTML.format(directory=_escape_text(path), argument=_escape_text(argument)),
    ]
    for heading, names in (("To name", unnamed), ("Named", named)):
        if names:
            parts.append(f"<h2>{heading}</h2>\n")
        parts += [_render_section(name, content, list(similar_directories[name])) for name in names]
    if content.ungrouped_tiles:
        parts.append(_render_ungrouped_section(content))
    return "".join(parts).encode()


def _render_section(directory: str, content: PageContent, similar_directories: list[str]) -> str:
    tiles = content.tiles
    title = f"{_escape_text(directory or 'Top level')} {_render_count(len(tiles[directory]))}"
    if name := content.probable_names.get(directory):
        title += f' <span class="probable">Probably <b>{_escape_text(name)}</b></span>'
    aside = "".join(
        f'<h4>May be the same person as <a href="#{_quote_path(other)}">{_escape_text(other)}</a> '
        f"{_render_count(len(tiles[other]))}</h4>{_render_row(tiles[other][:MAX_ASIDE_TILE_COUNT])}"
        for other in similar_directories[:MAX_ASIDE_DIRECTORY_COUNT]
    )
    return (
        f'<section id="{_quote_path(directory) or "."}"><div><h3>{title}</h3>'
        f"{_render_tiles(tiles[directory])}</div>{aside and f'<aside>{aside}</aside>'}</section>\n"
    )


def _render_ungrouped_section(content: PageContent) -> str:
    tile_count = len(content.ungrouped_tiles)
    is_truncated = tile_count < content.ungrouped_count
    limit = f"These are the clearest {tile_count:,}. " if is_truncated else ""
    return (
        f'<h2>In no group {_render_count(content.ungrouped_count)}</h2>\n<section id=".ungrouped">'
        f'<div><div class="note">{limit}To give each a directory, run '
        "<code>facecli group</code> with <code>--min-faces 1</code>.</div>"
        f"{_render_tiles(content.ungrouped_tiles)}</div></section>\n"
    )


def _render_count(face_count: int) -> str:
    return f"<small>{format_count(face_count, 'face')}</small>"


def _render_tiles(tiles: Sequence[Tile]) -> str:
    html = _render_row(tiles[:MAX_VISIBLE_TILE_COUNT])
    if collapsed := tiles[MAX_VISIBLE_TILE_COUNT:]:
        summary = f"<summary>{len(collapsed):,} more</summary>"
        html += f"<details>{summary}{_render_row(collapsed)}</details>"
    return html


def _render_row(tiles: Sequence[Tile]) -> str:
    return f'<p class="faces">{"".join(map(_render_tile, tiles))}</p>'


def _render_tile(tile: Tile) -> str:
    image_url, label = _quote_path(tile.image_path), _escape_text(tile.file_name)
    return (
        f'<a href="{escape(tile.link or image_url)}" title="{label}">'
        f'<img src="{image_url}" alt="{label}" loading="lazy"></a>'
    )


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))


def _quote_path(path: str) -> str:
    return quote(os.fsencode(path))
