"""Short videos composed from the sample faces."""

import shlex
import subprocess

import av
import cv2
import numpy as np
from support import compose_scene, require_program

FRAME_RATE, FRAME_SIZE = 20, (480, 320)

needs_ffmpeg = require_program("ffmpeg")


def generate_frames(*scenes):
    """Yield RGB frames. A scene is its seconds, then (image path, x) for each swaying face."""
    for seconds, *faces in scenes:
        for frame_index in range(round(seconds * FRAME_RATE)):
            x_offset = round(8 * np.sin(frame_index / 5))
            placements = ((path, 100, x + x_offset, 160) for path, x in faces)
            yield np.asarray(compose_scene(FRAME_SIZE, *placements))


def write_video(path, *scenes):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "ultrafast", "crf": "18"})
        stream.cctx.width, stream.cctx.height = FRAME_SIZE
        for pixels in generate_frames(*scenes):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return path


def encode_jpegs(*scenes, quality=95):
    parameters = [cv2.IMWRITE_JPEG_QUALITY, quality]
    frames = generate_frames(*scenes)
    return [cv2.imencode(".jpg", pixels[..., ::-1], parameters)[1].tobytes() for pixels in frames]


def run_ffmpeg(*argument_lines):
    for arguments in argument_lines:
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *shlex.split(arguments)], check=True)
