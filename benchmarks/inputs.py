"""Datasets, scenes and galleries for the benchmarks, generated from LFW."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from facecli.arrays import l2_normalize
from facecli.embedding.base import Embedding
from facecli.embedding.quality import Quality
from facecli.embedding.records import AnalyzedFace
from facecli.embedding.spec import ModelSpec
from facecli.gallery import updates
from facecli.gallery.store import Gallery
from facecli.pipeline.index import FaceIndex, get_stat_signature
from facecli.types import Box

PHONE_SIZE_PIXELS = (4032, 3024)
FACE_WIDTH_LAYOUTS = [[1400], [600, 600], [200, 200, 200], [96, 96, 48, 48]]  # in pixels
FACE_WIDTH_FRACTION = 95 / 250  # of an LFW image's width


class SceneFace(NamedTuple):
    """The ground truth for one face of a scene: its center and width, in pixels."""

    path: Path
    name: str
    x: int
    y: int
    width: int


def list_lfw_people(root):
    """Return the paths of each person with several images, and the paths of all other images."""
    people = [sorted(person.glob("*.jpg")) for person in sorted(root.iterdir())]
    single_images = [paths[0] for paths in people if len(paths) == 1]
    return [paths for paths in people if len(paths) > 1], single_images


def create_directory():
    return Path(tempfile.mkdtemp(dir=".")).absolute()


def create_dataset(paths, transform=None):
    """Copy images to a new directory, as PERSON/FILE, through `transform(image, index)`."""
    root = create_directory()
    for index, path in enumerate(paths):
        output_path = root / path.parent.name / path.name
        output_path.parent.mkdir(exist_ok=True)
        if transform:
            transform(Image.open(path), index).save(output_path, quality=85)
        else:
            shutil.copyfile(path, output_path)
    return root


def create_resized_copies(paths, image_count):
    """Return a dataset of `image_count` images. Each repetition of `paths` is 1 pixel smaller."""
    root = create_directory()
    for index in range(image_count):
        repetition, path = index // len(paths), paths[index % len(paths)]
        output_path = root / path.parent.name / f"{path.stem}-{repetition}.jpg"
        output_path.parent.mkdir(exist_ok=True)
        Image.open(path).resize((250 - repetition,) * 2).save(output_path, quality=90)
    return root


def create_scenes(face_paths, scene_count, clutter_paths=()):
    """Return a new directory of 12-megapixel images, and a `SceneFace` for each face in them.

    Args:
        face_paths: LFW images, each used once.
        scene_count: The number of images.
        clutter_paths: LFW images whose corners tile the background. By default it is smooth.
    """
    rng, root, faces = np.random.default_rng(1), create_directory(), []
    unused_paths = iter(face_paths)
    for scene_index in range(scene_count):
        colors = rng.integers(40, 220, (12, 16, 3), dtype=np.uint8)
        canvas = Image.fromarray(colors).resize(PHONE_SIZE_PIXELS, Image.Resampling.BICUBIC)
        for tile_index in range(48 if clutter_paths else 0):
            clutter_path = clutter_paths[rng.integers(len(clutter_paths))]
            tile = Image.open(clutter_path).crop((0, 190, 60, 250)).resize((504, 504))
            canvas.paste(tile, (tile_index % 8 * 504, tile_index // 8 * 504))
        scene_path = root / f"{scene_index:03}.jpg"
        widths = FACE_WIDTH_LAYOUTS[scene_index % len(FACE_WIDTH_LAYOUTS)]
        for face_index, (width, path) in enumerate(zip(widths, unused_paths)):
            side = round(width / FACE_WIDTH_FRACTION)
            x = round(PHONE_SIZE_PIXELS[0] * (face_index + 0.5) / len(widths))
            y = int(rng.integers(1200, 1800))
            canvas.paste(Image.open(path).resize((side, side)), (x - side // 2, y - side // 2))
            faces.append(SceneFace(scene_path, path.parent.name, x, y, width))
        noise = rng.integers(-5, 6, (*PHONE_SIZE_PIXELS[::-1], 1), dtype=np.int16)
        Image.fromarray((canvas + noise).clip(0, 255).astype(np.uint8)).save(scene_path, quality=90)
    return root, faces


def create_synthetic_index(face_count):
    """Return a directory of empty files, and an index with one synthetic face for each.

    A tenth of the faces are of ten people, and the rest of people with one to nine each.
    """
    rng, directory, spec = np.random.default_rng(0), create_directory(), ModelSpec.from_options()
    labels = np.repeat(np.arange(10, face_count), rng.integers(1, 10, face_count - 10))
    labels = labels[:face_count]
    labels[::10] = rng.integers(10, size=len(labels[::10]))
    centroids = rng.normal(size=(labels.max() + 1, 128))[labels]
    unit_vectors = l2_normalize(centroids + rng.normal(0, 0.65, centroids.shape)).astype(np.float16)
    detection_fields = Box(0, 0, 99, 99), np.zeros((5, 2)), 0.9, Quality(99, 0.4)
    index_path = Path(f"{face_count}.index")
    with FaceIndex(index_path, spec) as face_index:
        for index, unit_vector in enumerate(unit_vectors):
            path = directory / f"{index:06}.jpg"
            path.touch()
            face = AnalyzedFace(
                *detection_fields, Embedding(unit_vector, 1), Embedding(unit_vector, 1)
            )
            face_index.add_file(str(path), get_stat_signature(path.stat()), rng.bytes(32), [face])
    return directory, index_path


def create_padded_gallery(source, embedding_count):
    """Copy a gallery, and pad it to `embedding_count` with people of one random embedding each."""
    path, rng = Path(shutil.copy(source, f"{embedding_count}.gallery")), np.random.default_rng(0)
    with closing(sqlite3.connect(path)) as connection, connection:
        [(max_person_id,)] = connection.execute("SELECT max(id) FROM people")
        for person in range(max_person_id + 1, embedding_count + 1):
            name, vector = f"synthetic {person}", l2_normalize(rng.normal(size=128)).tobytes()
            connection.execute(
                "INSERT INTO people VALUES (?, ?, ?, 1, ?)", (person, name, name, vector)
            )
            values = (person, rng.bytes(32), name.encode(), vector)
            connection.execute("INSERT INTO photos VALUES (NULL, ?, ?, ?, 1, ?, x'')", values)
    with Gallery.open(path) as gallery, gallery.begin_write():
        updates.update_templates(
            gallery,
            replace(gallery.load_settings(), comparison_count=embedding_count),
            [],
            removed=False,
        )
    return path
