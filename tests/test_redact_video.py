"""`redact` on videos, checked in every frame of the copy."""

from pathlib import Path

import av
import numpy as np
from PIL import Image
from support import compose_scene, get_non_mated_path, get_sample_path, run_cli
from video_support import FRAME_RATE, FRAME_SIZE, needs_ffmpeg, run_ffmpeg, write_video

FACE_WIDTH_PIXELS, FACE_Y = 70, 160


def write_placements(path, placements):
    """Write a frame for each list of (image path, x) in `placements`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "ultrafast", "crf": "18"})
        stream.cctx.width, stream.cctx.height = FRAME_SIZE
        for faces in placements:
            faces = ((source, FACE_WIDTH_PIXELS, x, FACE_Y) for source, x in faces)
            frame = av.VideoFrame.from_image(compose_scene(FRAME_SIZE, *faces))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def read_gray_frames(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]


def get_face_pixels(frame, x):
    return frame[FACE_Y - 20 : FACE_Y + 35, max(0, x - 25) : x + 25]


def test_redact_covers_entry_fast_motion_detection_gap_and_single_frame():
    face = get_sample_path("a")
    # Horizontal streaks stand in for a head that is turned away: no detector finds a face in them.
    Image.open(face).resize((1, 112)).resize((92, 112)).save("streaks.png")
    placements = [[]] * 3
    placements += [[(face, x)] for x in range(-20, 120, 12)]
    placements += [[("streaks.png", 112)]] * 30 + [[(face, 112)]] * 5
    placements += [[(face, x)] for x in (200, 310, 420, 330, 210, 100, 100)]
    placements += [[]] * 50 + [[(get_sample_path("b"), 390)]] + [[]] * 2
    write_placements("clip.mp4", placements)
    run_cli("redact", "clip.mp4", "--out", "out")
    frames = read_gray_frames("out/clip.mp4")
    assert len(frames) == len(placements)
    for index, (frame, faces) in enumerate(zip(frames, placements)):
        assert all(get_face_pixels(frame, x).max() < 24 for _, x in faces), index
    assert frames[-30].min() > 24  # no mask outlasts its hold


def test_redact_does_not_pass_kept_name_to_next_face_in_same_position(gallery):
    kept, non_mated, neighbor = get_sample_path("a"), get_non_mated_path(), get_sample_path("b")
    sequence = [kept] * 14 + [non_mated] * 10 + [kept] * 13 + [non_mated] + [kept] * 12
    write_placements("clip.mp4", [[(face, 150), (neighbor, 330)] for face in sequence])
    for options in (["--keep", "person-a"], ["--only", "person-b"]):
        rows = run_cli("redact", "clip.mp4", "--out", "out", *options).rows
        assert ("kept", "person-a") in {(row["status"], row["name"]) for row in rows}
        frames = read_gray_frames("out/clip.mp4")
        assert all(get_face_pixels(frame, 330).max() < 24 for frame in frames)
        is_hidden = [get_face_pixels(frame, 150).max() < 24 for frame in frames]
        assert not any(is_hidden[index] for index in (0, 8, 30, 49))
        if "--keep" in options:
            assert all(hidden for hidden, face in zip(is_hidden, sequence) if face == non_mated)


@needs_ffmpeg
def test_redact_finds_videos_in_directory_and_keeps_only_their_sound(gallery):
    Path("in").mkdir()
    write_video("silent.mp4", (1, (get_sample_path("a"), 240)))
    run_ffmpeg(
        "-i silent.mp4 -f lavfi -i sine=duration=1 -c:v copy -metadata title=private-title "
        "-metadata location=+48.8+002.3/ -movflags faststart in/talk.mov"
    )
    Path("in/cut.mov").write_bytes(Path("in/talk.mov").read_bytes()[:-4000])
    rows = run_cli("redact", "in", "--out", "out", "--style", "blur", exit_code=1).rows
    assert (rows[0]["path"], rows[0]["status"]) == ("in/cut.mov", "error")
    assert [path.name for path in Path("out").iterdir()] == ["talk.mp4"]
    content = Path("out/talk.mp4").read_bytes()
    assert b"private-title" not in content and b"+48.8" not in content
    with av.open("out/talk.mp4") as container:
        samples = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])
    assert samples.shape[1] >= 47_000 and samples.std() > 0.05
    rows = run_cli("identify", "out", "--videos").rows
    assert {(row["path"], row["name"]) for row in rows} == {("out/talk.mp4", None)}
