#!/usr/bin/env python3
"""Derive the constants that facecli bundles for SFace from labeled face data sets.

  calibrate.py ranges LFW [MORE...]                       activation ranges of the int8 layers
  calibrate.py normalization LFW FAMILIES AGES FAIRFACE   score normalization and thresholds

LFW holds PERSON/*.jpg, FAMILIES holds FAMILY-MEMBER/*.jpg, AGES holds PERSON/ageNN.jpg, and
FAIRFACE holds ORIGIN-COHORT/*.jpg, where COHORT is female, male, teen or child. The directory
names only group the pairs whose error rates are made equal; no label is stored.

`normalization` splits the families into two folds and scores each with a model fitted to the other.
It derives the thresholds from those held-out scores, prints their error rates, and then fits the
bundled model to both folds. Afterwards, raise SFaceEncoder.revision. After `ranges`, raise
GRAPH_CACHE_VERSION in facecli/inference/networks.py.
"""

import argparse
import json
import os
import pickle
import zlib
from pathlib import Path

import numpy as np
from degradations import DEGRADATIONS, PORTRAIT_SIDE_PIXELS
from normalization_fit import FaceSamples, fit_normalizer, split_families_by_age
from PIL import Image
from threshold_fit import fit_held_out_thresholds

from facecli.embedding.alignment import extract_aligned_crop
from facecli.embedding.base import compute_mean_unit_vector
from facecli.embedding.records import AlignedFace
from facecli.embedding.score_normalization import QualityFeatures
from facecli.embedding.sface import CALIBRATION_PATH, CENTROIDS_PATH
from facecli.embedding.spec import ModelSpec
from facecli.inference.networks import ACTIVATION_RANGES_PATH
from facecli.inference.runtime import Network, compile_graph
from facecli.inference.sface_graph import build_sface_graph, extract_sface_layers
from facecli.inference.store import SFACE_FILE, ModelStore
from facecli.media.source import MediaSource
from facecli.pipeline.face_selection import FaceSelector
from facecli.pipeline.session import Session
from facecli.types import Observer

MODELS_DIRECTORY = Path(directory) if (directory := os.environ.get("FACECLI_MODELS")) else None
SESSION = Session(MODELS_DIRECTORY, None, Observer())
PIPELINE = SESSION.get_pipeline(ModelSpec.from_options())
# Each degradation is applied to this many faces of LFW and of FairFace, in this many styles.
DEGRADED_LFW_COUNT, DEGRADED_FAIRFACE_COUNT, STYLE_COUNT = 400, 250, 6
MAX_CHILD_AGE, MAX_TEEN_AGE = 8, 17


def align_central_face(source):
    face = PIPELINE.select_target_face(source, FaceSelector("center"))
    return face if isinstance(face, AlignedFace) else None


def write_activation_ranges(directories):
    """Measure each int8 input channel's 1st and 99th percentile extremes, and its mean."""
    layers = extract_sface_layers(ModelStore(MODELS_DIRECTORY).read_model(SFACE_FILE))
    network = Network(compile_graph(build_sface_graph(layers, output_activations=True)))
    paths = [path for directory in directories for path in sorted(directory.glob("*/*"))[::10]]
    statistics = []
    for face in filter(None, (align_central_face(MediaSource(str(path))) for path in paths)):
        layer_statistics = [
            [planes.min(axis=(1, 2)), planes.max(axis=(1, 2)), planes.mean(axis=(1, 2))]
            for planes in network(face.crop)
        ]
        statistics.append(np.concatenate(layer_statistics, axis=1))
    minima, maxima, means = np.swapaxes(statistics, 0, 1)
    ranges = [np.quantile(minima, 0.01, axis=0), np.quantile(maxima, 0.99, axis=0), means.mean(0)]
    np.save(ACTIVATION_RANGES_PATH, np.array(ranges, np.float16))


def get_labels(dataset, path):
    """Return the cohort, family and person of an image."""
    directory_name = path.parent.name
    if dataset == "fairface":
        return directory_name, directory_name + path.stem, directory_name + path.stem
    if dataset == "families":
        return dataset, directory_name.split("-")[0], directory_name
    if dataset == "ages":
        age = int(path.stem[3:5])
        band = "child" if age <= MAX_CHILD_AGE else "teen" if age <= MAX_TEEN_AGE else "adult"
        return f"ages-{band}", directory_name, directory_name
    return dataset, directory_name, directory_name


def embed_sample(job):
    """Return the fields of `FaceSamples` for one image, or None if it has no usable face."""
    dataset, path, degradation_index, style = job
    cohort, family, person = get_labels(dataset, path)
    source = MediaSource(str(path))
    face = align_central_face(source)
    if face and degradation_index is not None:
        with source.open_image() as image:
            portrait = extract_aligned_crop(image, face.detection, PORTRAIT_SIDE_PIXELS)
        degrade = DEGRADATIONS[degradation_index]
        rng = np.random.default_rng([degradation_index, style])
        face = align_central_face(MediaSource("degraded", degrade(Image.fromarray(portrait), rng)))
        dataset, cohort = "degraded", degrade.__name__
    if face is None:
        return None
    features = [PIPELINE.encoder.extract_features(crop) for crop in (face.crop, face.crop[:, ::-1])]
    quality_features = QualityFeatures.from_crop(features, face.crop, face.quality.quality_scale)
    family_id = zlib.crc32(family.encode())
    unit_vector = compute_mean_unit_vector(features)
    return dataset, cohort, style, family_id, person, unit_vector, np.float32(quality_features)


def embed_samples(lfw, families, ages, fairface):
    """Embed every data set. LFW gives one image a person, so that all count equally."""
    paths = {"lfw": [min(directory.iterdir()) for directory in sorted(lfw.iterdir())]}
    for dataset, root in (("families", families), ("ages", ages), ("fairface", fairface)):
        paths[dataset] = sorted(root.glob("*/*"))
    jobs = [(dataset, path, None, 0) for dataset in paths for path in paths[dataset]]
    rng = np.random.default_rng(0)
    for degradation_index in range(len(DEGRADATIONS)):
        for dataset, count in (("lfw", DEGRADED_LFW_COUNT), ("fairface", DEGRADED_FAIRFACE_COUNT)):
            for index, path in enumerate(rng.permutation(paths[dataset])[:count]):
                jobs.append((dataset, path, degradation_index, index % STYLE_COUNT))
    return list(filter(None, SESSION.map_with_progress("", embed_sample, jobs, len(jobs))))


def write_normalization(directories, cache_path):
    if not cache_path.exists():
        cache_path.write_bytes(pickle.dumps(embed_samples(*directories)))
    columns = zip(*pickle.loads(cache_path.read_bytes()))
    samples = split_families_by_age(FaceSamples(*map(np.array, columns)))
    calibration, kin_thresholds = fit_held_out_thresholds(samples)
    normalizer = fit_normalizer(samples)
    values = {
        "z_quantiles": calibration.z_quantiles,
        "kin_thresholds": kin_thresholds,
        "scale_weights": normalizer.scale_weights,
        "covariate_weights": normalizer.covariate_weights,
    }
    rounded = {key: np.array(value, float).round(4).tolist() for key, value in values.items()}
    CALIBRATION_PATH.write_text(json.dumps(rounded).replace("], ", "],\n") + "\n")
    np.save(CENTROIDS_PATH, normalizer.centroids.astype(np.float16))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("constant", choices=["ranges", "normalization"])
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument(
        "--cache", type=Path, default="faces.pickle", help="keeps the embeddings between runs"
    )
    arguments = parser.parse_args()
    if arguments.constant == "ranges":
        write_activation_ranges(arguments.directories)
    else:
        write_normalization(arguments.directories, arguments.cache)


if __name__ == "__main__":
    main()
