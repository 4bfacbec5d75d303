"""Property tests of the gallery settings codec and the index codec."""

import math
from dataclasses import asdict
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from facecli.embedding.base import Covariate, Embedding
from facecli.embedding.quality import Quality
from facecli.embedding.records import AnalyzedFace, TrackInterval
from facecli.embedding.spec import ModelSpec
from facecli.gallery.settings import GallerySettings, decode_settings, encode_settings
from facecli.matching.thresholds import Calibration, Thresholds
from facecli.matching.trained_matcher import ErrorRates, FaceSpace, Projection, TrainedMatcher
from facecli.options import DetectorName, Metric, TrainOptions
from facecli.pipeline.index import decode_faces, encode_faces
from facecli.types import Box

property_settings = settings(max_examples=40, deadline=None, database=None)

floats = st.floats(-1e6, 1e6)
rates = st.floats(0, 1)
counts = st.integers(0, 10**7)
metrics = st.sampled_from(get_args(Metric))
matrices = arrays(np.float32, (4, 3), elements=st.floats(-10, 10, width=32))
face_spaces = st.builds(
    FaceSpace,
    mean=matrices.map(lambda matrix: matrix[:, 0]),
    eigenfaces=matrices,
    max_distance=st.floats(1e-6, 4) | st.just(math.inf),
)
matchers = st.builds(
    TrainedMatcher,
    projection=st.builds(
        Projection,
        face_space=st.none() | face_spaces,
        metric=metrics,
        matrix=st.none() | matrices,
        logit=st.none() | st.tuples(floats, floats),
    ),
    calibration=st.builds(Calibration, st.tuples(*[floats] * 7)),
    error_rates=st.none()
    | st.builds(ErrorRates, st.none() | rates, counts, st.none() | rates, counts),
    uses_external_dataset=st.booleans(),
)
gallery_settings = st.builds(
    GallerySettings,
    spec=st.builds(
        ModelSpec,
        detector=st.sampled_from(get_args(DetectorName)),
        encoder=st.text(),
        revision=counts,
        file=st.none() | st.text() | st.just("/caf\udce9.onnx"),  # a path that is not UTF-8
    ),
    options=st.builds(TrainOptions, metrics, st.none() | counts, floats, rates),
    matcher=st.none() | matchers,
    thresholds=st.none() | st.builds(Thresholds, floats, floats),
    comparison_count=counts,
    dimension_count=counts,
    needs_fit=st.booleans(),
)


@st.composite
def draw_face(draw):
    embeddings = st.builds(
        Embedding,
        unit_vector=arrays(
            np.float16, draw(st.integers(1, 130)), elements=st.floats(-1, 1, width=16)
        ),
        distance_scale=floats,
        kin_offset=floats,
        covariate=st.none() | st.sampled_from(get_args(Covariate)),
    )
    embedding = draw(embeddings)
    coordinates = st.floats(-1e4, 1e4, width=32)
    return AnalyzedFace(
        box=draw(st.builds(Box, *[st.integers(-(2**31), 2**31 - 1)] * 4)),
        landmarks=draw(arrays(np.float32, (5, 2), elements=coordinates)),
        confidence=draw(floats),
        quality=draw(st.builds(Quality, floats, floats)),
        embedding=embedding,
        tta_embedding=draw(st.just(embedding) | embeddings),
        interval=draw(st.none() | st.builds(TrackInterval, floats, floats, floats)),
    )


@seed(0)
@property_settings
@given(gallery_settings)
def test_settings_codec_round_trips_every_field(original):
    np.testing.assert_equal(asdict(decode_settings(*encode_settings(original))), asdict(original))


@seed(0)
@property_settings
@given(gallery_settings, st.integers(0, 10**4), st.integers(1, 127))
def test_settings_codec_detects_a_changed_character(original, position, mask):
    text, archive = encode_settings(original)
    checksum, content = text[:8], bytearray(text[8:], "ascii")
    content[position % len(content)] ^= mask
    with pytest.raises(ValueError, match="checksum"):
        decode_settings(checksum + content.decode(), archive)


@seed(0)
@property_settings
@given(st.lists(draw_face(), max_size=3))
def test_index_codec_round_trips_every_field(faces):
    decoded_faces = decode_faces(encode_faces(faces))
    np.testing.assert_equal(list(map(asdict, decoded_faces)), list(map(asdict, faces)))


@seed(0)
@property_settings
@given(draw_face(), st.integers(0, 10**4), st.integers(1, 255))
def test_index_codec_detects_a_changed_byte_and_truncation(face, position, mask):
    content = encode_faces([face])
    offset = position % len(content)
    changed_content = bytearray(content)
    changed_content[offset] ^= mask
    for corrupt_content in (bytes(changed_content), content[:offset]):
        with pytest.raises(ValueError, match="checksum"):
            decode_faces(corrupt_content)
