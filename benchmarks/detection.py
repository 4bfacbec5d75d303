#!/usr/bin/env python3
"""Recall, false boxes and processor time of the YuNet detector, on real and composed images."""

import json
import math
import os
import time
from collections import defaultdict
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from harness import print_table_row, run_benchmarks
from PIL import Image

from facecli.detection.face_identity import compute_iou
from facecli.detection.yunet.detector import YuNetDetector
from facecli.inference.store import ModelStore
from facecli.media.image import DecodedImage
from facecli.types import Box

LFW_SIDE_PIXELS, LFW_FACE_WIDTH_PIXELS = 250, 95
WIDTH_BANDS_PIXELS = ((12, 20), (20, 32), (32, 48), (48, math.inf), (12, math.inf), (20, math.inf))
# A label is found at this IoU with a box. A box is false under the second IoU with every label.
MATCH_IOU, FALSE_BOX_IOU = 0.3, 0.1


def load_detector():
    models_directory = os.environ.get("FACECLI_MODELS")
    return YuNetDetector(ModelStore(Path(models_directory) if models_directory else None))


def measure_crowds(arguments):
    """Measure each mode on the even and the odd photos, whose difference is sampling error."""
    detector, labels = load_detector(), json.loads(arguments.labels.read_text())
    bands = [
        f"{low}-{high} px" if high < math.inf else f"{low}+ px" for low, high in WIDTH_BANDS_PIXELS
    ]
    print_table_row("Mode", "Half", *bands, "False boxes", "CPU ms a photo")
    for mode, detect in {
        "default": detector.detect,
        "sensitive": detector.detect_sensitively,
        "sensitive, fast": partial(detector.detect_sensitively, fast=True),
    }.items():
        for start, half in enumerate(("even", "odd")):
            names, hits, false_count, seconds = sorted(labels)[start::2], defaultdict(list), 0, 0
            for name in names:
                image = DecodedImage((arguments.wider / name).read_bytes())
                start_time = time.thread_time()
                boxes = [face.compute_box(image) for face in detect(image)]
                seconds += time.thread_time() - start_time
                ious = [[compute_iou(box, Box(*row[:4])) for row in labels[name]] for box in boxes]
                ious = np.reshape(ious, (len(boxes), len(labels[name])))
                false_count += int((ious.max(axis=1, initial=0) < FALSE_BOX_IOU).sum())
                for (*_, width, _, is_invalid), iou in zip(labels[name], ious.max(0, initial=0)):
                    for low, high in WIDTH_BANDS_PIXELS:
                        if low <= width < high and not is_invalid:
                            hits[low, high].append(iou >= MATCH_IOU)
            recalls = [f"{np.mean(hits[band]):.1%}" for band in WIDTH_BANDS_PIXELS]
            print_table_row(mode, half, *recalls, false_count, round(1000 * seconds / len(names)))


def iterate_lfw_images(lfw_directory):
    paths = sorted(lfw_directory.glob("*/*.jpg"))
    return (Image.open(paths[index]) for index in np.random.default_rng(0).permutation(len(paths)))


def is_detected(detections, center, width, degrees=0):
    """Return whether a detection lies at `center` with a roll within 30 degrees of `degrees`."""
    return any(
        math.dist(face.center, center) < width / 2
        and abs(math.remainder(math.degrees(face.roll) - degrees, 360)) < 30
        for face in detections
    )


def measure_rolls(arguments):
    """Measure LFW portraits that are rotated clockwise."""
    detector, images = load_detector(), iterate_lfw_images(arguments.lfw)
    print_table_row("Roll", "Found, of 60")
    for angles in ((0,), (30, -30), (45, -45), (60, -60), (90, -90), (180,)):
        found_count = 0
        for degrees, image in zip(islice(cycle(angles), 60), images):
            rotated = DecodedImage(image.rotate(-degrees, Image.Resampling.BILINEAR))
            center = (LFW_SIDE_PIXELS / 2,) * 2
            found_count += is_detected(
                detector.detect(rotated), center, LFW_FACE_WIDTH_PIXELS, degrees
            )
        print_table_row(f"{angles[0]}°", found_count)


def measure_small_faces(arguments):
    """Measure 48 px LFW faces that are pasted on smooth 12-megapixel backgrounds."""
    detector, images = load_detector(), iterate_lfw_images(arguments.lfw)
    rng, side = np.random.default_rng(0), round(LFW_SIDE_PIXELS * 48 / LFW_FACE_WIDTH_PIXELS)
    print_table_row("Mode", "Found, of 64")
    for mode in ("RGB", "L"):
        found_count = 0
        for _ in range(4):
            colors = Image.fromarray(rng.integers(40, 220, (12, 16, 3), dtype=np.uint8))
            scene = colors.resize((4032, 3024), Image.Resampling.BILINEAR)
            cells = np.mgrid[0:4000:1000, 0:3000:750].reshape(2, -1).T
            centers = (cells + rng.integers(100, 650, cells.shape)).tolist()
            for (x, y), image in zip(centers, images):
                scene.paste(image.resize((side, side)), (x - side // 2, y - side // 2))
            scene.convert(mode).save("scene.jpg", quality=90)
            detections = detector.detect(DecodedImage(Path("scene.jpg").read_bytes()))
            found_count += sum(is_detected(detections, center, 48) for center in centers)
        print_table_row(mode, found_count)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {"crowds": measure_crowds, "rolls": measure_rolls, "small_faces": measure_small_faces},
        ("wider", "a directory of WIDER FACE photos"),
        (
            "labels",
            "a JSON map from photo name to rows of [left, top, width, height, invalid]",
        ),
    )
