#!/usr/bin/env python3
"""The baseline: OpenCV's YuNet and SFace classes, as an experienced user would script them.

It uses every core, downscales large images for detection, stores its embeddings between runs and
applies OpenCV's published threshold. It samples video at five frames per second.
Usage: enroll DIRECTORY | identify DIRECTORY-OR-VIDEO | verify NAME PHOTO
"""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
lazy import pillow_heif

MODELS_DIRECTORY, GALLERY_PATH = (
    Path(os.environ["FACECLI_MODELS"]),
    Path(os.environ["FACECLI_GALLERY"]),
)
THRESHOLD, MAX_SIDE_PIXELS = 0.363, 1280
thread_state, pool = threading.local(), ThreadPoolExecutor(os.cpu_count())


def read_image(path):
    if Path(path).suffix.lower() == ".heic":
        return np.asarray(pillow_heif.open_heif(path, bgr_mode=True))
    return cv2.imread(str(path))


def detect_faces(source):
    """Return (box, unit vector) for each face of a path or BGR array, the most central first."""
    if not hasattr(thread_state, "detector"):
        yunet, sface = (
            next(MODELS_DIRECTORY.glob(f"*_{name}_*.onnx")) for name in ("yunet", "sface")
        )
        thread_state.detector = cv2.FaceDetectorYN.create(str(yunet), "", (320, 320), 0.7)
        thread_state.encoder = cv2.FaceRecognizerSF.create(str(sface), "")
    image = source if isinstance(source, np.ndarray) else read_image(source)
    scale = min(1, MAX_SIDE_PIXELS / max(image.shape))
    downscaled = cv2.resize(image, None, fx=scale, fy=scale) if scale < 1 else image
    thread_state.detector.setInputSize(downscaled.shape[1::-1])
    detections = thread_state.detector.detect(downscaled)[1]
    center = np.array(image.shape[1::-1]) / 2
    faces = [] if detections is None else list(detections / scale)
    faces.sort(key=lambda face: np.linalg.norm(face[:2] + face[2:4] / 2 - center))
    vectors = (
        thread_state.encoder.feature(thread_state.encoder.alignCrop(image, face))[0]
        for face in faces
    )
    return [
        (face[:4].tolist(), vector / np.linalg.norm(vector)) for face, vector in zip(faces, vectors)
    ]


def iterate_images(directory):
    paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
    return zip(paths, pool.map(detect_faces, paths))


def iterate_frames(path):
    video, frames, frame_index = cv2.VideoCapture(path), [], 0
    while video.grab():
        if frame_index % round(video.get(cv2.CAP_PROP_FPS) / 5) == 0:
            frames.append(pool.submit(detect_faces, video.retrieve()[1]))
        frame_index += 1
    return ((path, frame.result()) for frame in frames)


def enroll_directory(directory):
    templates = [
        (path.parent.name, faces[0][1]) for path, faces in iterate_images(directory) if faces
    ]
    with GALLERY_PATH.open("wb") as file:
        np.savez(
            file, names=[name for name, _ in templates], vectors=[vector for _, vector in templates]
        )


def identify_source(source):
    with np.load(GALLERY_PATH) as gallery:
        names, vectors = gallery["names"], gallery["vectors"]
    results = iterate_images(source) if Path(source).is_dir() else iterate_frames(source)
    for path, faces in results:
        for box, vector in faces:
            scores = vectors @ vector
            best = {"name": str(names[scores.argmax()]), "score": float(scores.max())}
            name = best["name"] if best["score"] >= THRESHOLD else None
            print(json.dumps({"path": str(path), "name": name, "box": box, "candidates": [best]}))


def verify_claim(name, path):
    with np.load(GALLERY_PATH) as gallery:
        templates = gallery["vectors"][gallery["names"] == name]
    sys.exit(0 if (templates @ detect_faces(path)[0][1]).max() >= THRESHOLD else 1)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    commands = {"enroll": enroll_directory, "identify": identify_source, "verify": verify_claim}
    commands[sys.argv[1]](*sys.argv[2:])
