"""Video files: one row for each track, in every format, and annotated copies."""

import os
import signal
import socket
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pytest
from support import (
    box_contains_point,
    copy_files,
    get_non_mated_path,
    get_photo_counts,
    get_sample_path,
    run_cli,
    start_cli,
    wait_until,
)
from video_support import FRAME_RATE, FRAME_SIZE, needs_ffmpeg, run_ffmpeg, write_video

from facecli.media.formats import is_video
from facecli.media.video.reader import read_capture_date, read_frames
from facecli.media.video.writer import rewrite_video

# A non-mated face replaces person-a at a cut while person-b stays. Then person-a returns briefly.
SCENES = [
    (1.5, (get_sample_path("a"), 130), (get_sample_path("b"), 350)),
    (1.5, (get_non_mated_path(), 130), (get_sample_path("b"), 350)),
    (2.1,),
    (0.5, (get_sample_path("a"), 240)),
    (0.4,),
]
EXPECTED_TRACKS = [("person-a", 0, 1.5), ("person-b", 0, 3), (None, 1.5, 3), ("person-a", 5.1, 5.6)]
TWO_PEOPLE = (1, (get_sample_path("a"), 130), (get_sample_path("b"), 350))
H264 = "-c:v libx264 -preset ultrafast"
# A tone from 0.5 s on, in a track of 2 s.
TONE = "-f lavfi -i aevalsrc='sin(3000*t)*gt(t\\,0.5)/2':d=2"


def assert_expected_tracks(rows):
    rows = sorted(rows, key=lambda row: (round(row["start"]), row["box"]))
    assert [row["name"] for row in rows] == [name for name, _, _ in EXPECTED_TRACKS], rows
    for row, (_, start_time, end_time) in zip(rows, EXPECTED_TRACKS):
        assert (row["start"], row["end"]) == pytest.approx((start_time, end_time), abs=0.3)
        assert row["start"] <= row["time"] < row["end"]


def filter_rows(rows, path):
    return [row for row in rows if row["path"] == str(path)]


def find_tone_onsets(path):
    """Return the times at which the audio of `path` turns from silent to loud."""
    with av.open(path) as container:
        levels = [(f.time, abs(f.to_ndarray()).max() > 0.1) for f in container.decode(audio=0)]
    return [t for (_, was_loud), (t, is_loud) in pairwise(levels) if is_loud and not was_loud]


def test_identify_gives_one_row_per_track_and_no_name_crosses_a_cut(gallery):
    Path("in").mkdir()
    write_video("in/scenes.mp4", *SCENES)
    copy_files({"in/a.png": get_sample_path("a")})
    result = run_cli("identify", "in/scenes.mp4")
    assert_expected_tracks(result.rows)
    assert run_cli("identify", "in/scenes.mp4", "-j", 1, "--index", "i").stdout == result.stdout
    indexed_result = run_cli("identify", "in/scenes.mp4", "--index", "i", "--models", "nowhere")
    assert indexed_result.stdout == result.stdout
    csv_result = run_cli("identify", "in", "--videos", "--index", "i", output_format="csv")
    header, image_line, *video_lines = csv_result.stdout.splitlines()
    assert header.endswith(",reason,start,end,time")
    assert image_line.endswith(",,,,")
    assert len(video_lines) == 4
    person_a, person_b = run_cli("identify", "in/scenes.mp4", "--summary").rows
    assert (person_a["count"], person_b["count"]) == (2, 1)
    assert (person_a["start"], person_a["end"], person_a["seconds"]) == pytest.approx(
        (0, 5.6, 2), abs=0.3
    )


@needs_ffmpeg
def test_identify_reads_common_codecs_and_variable_frame_rates(gallery):
    write_video("scenes.mp4", *SCENES)
    Path("in").mkdir()
    run_ffmpeg(
        "-i scenes.mp4 -c:v libx264 -preset superfast in/b-frames.mkv",
        "-i scenes.mp4 -c:v libx265 -preset ultrafast -pix_fmt yuv420p10le "
        "-x265-params log-level=0 in/hevc.MOV",
        "-i scenes.mp4 -c:v libvpx-vp9 -deadline realtime -cpu-used 8 in/vp9.webm",
        "-i scenes.mp4 -c:v mjpeg -q:v 4 in/mjpeg.avi",
        f"-i scenes.mp4 -vf select='gt(t\\,3)+not(mod(n\\,4))' -vsync vfr {H264} in/variable.mp4",
    )
    rows = run_cli("identify", "in", "--videos").rows
    for path in Path("in").iterdir():
        assert_expected_tracks(filter_rows(rows, path))


@needs_ffmpeg
def test_identify_reads_interlaced_anamorphic_and_hdr_video_in_display_coordinates(gallery):
    write_video("source.mp4", TWO_PEOPLE)
    write_video("blank.mp4", (0.2,))
    Path("in").mkdir()
    interlaced = "-r 25 -flags +ildct+ilme -top 1"
    mpeg2 = f"{interlaced} -c:v mpeg2video -q:v 3"
    hdr = "zscale=tin=bt709:pin=bt709:min=170m:p=bt2020:m=2020_ncl:npl=203:t={},format=yuv420p10le"
    run_ffmpeg(
        f"-i source.mp4 {interlaced} {H264} in/avchd.mts {mpeg2} in/dvd.vob "
        f"{mpeg2} -f vob in/camcorder.MOD {mpeg2} -f mpegts in/hdv.m2t "
        f"{mpeg2} -f mpegts in/camcorder.tod {H264} in/recorder.ts "
        f"-vf scale=240:320,setsar=2 {H264} in/anamorphic.mp4 "
        "-vf pad=768:576,scale=720:576,setfield=bff -r 25 -aspect 4:3 in/tape.dv "
        f"-vf {hdr.format('arib-std-b67')} {H264} in/hlg.mov "
        f"-vf {hdr.format('smpte2084')} {H264} in/pq.mov",
        "-i source.mp4 -c copy -aspect 3:1 wide.mkv",
        f"-i blank.mp4 {interlaced} {H264} blank.mts",
    )
    *rows, blank_row = run_cli("identify", "in", "blank.mts", "--videos").rows
    assert blank_row["status"] == "no_face"
    for path in Path("in").iterdir():
        first, second = filter_rows(rows, path)
        assert (first["name"], second["name"]) == ("person-a", "person-b"), path
        assert box_contains_point(first["box"], 130, 160), path
        assert box_contains_point(second["box"], 350, 160), path
    assert next(read_frames("wide.mkv")).pixels.shape == (320, 960, 3)
    expected = next(read_frames("source.mp4")).pixels.astype(int)
    for path in ("in/hlg.mov", "in/pq.mov"):
        assert abs(next(read_frames(path)).pixels - expected).mean() < 8, path


@needs_ffmpeg
def test_read_frames_removes_combing():
    run_ffmpeg(
        "-f lavfi -i color=black:320x240:r=50:d=0.4 -f lavfi -i color=white:40x240:r=50 "
        "-filter_complex overlay=x=n*10:shortest=1,tinterlace=interleave_top "
        "-flags +ildct+ilme -c:v mpeg2video -q:v 2 bar.ts"
    )
    frames = list(read_frames("bar.ts"))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(10) / 25)
    row_differences = abs(np.diff(frames[5].pixels[20:-20].astype(int), axis=0))
    assert (row_differences > 128).mean() < 0.005  # 0.06 with both fields


@needs_ffmpeg
@pytest.mark.parametrize(("degrees", "is_mirrored"), [(90, False), (180, False), (-90, True)])
def test_read_frames_applies_the_display_matrix(degrees, is_mirrored):
    write_video("source.mp4", (0.1, (get_sample_path("a"), 130)))
    with av.open("source.mp4") as source, av.open("rotated.mp4", "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    run_ffmpeg(f"-i rotated.mp4 {H264} -crf 10 player.mp4")
    actual, expected = (next(read_frames(path)).pixels for path in ("rotated.mp4", "player.mp4"))
    assert abs(actual.astype(int) - expected).mean() < 2


@needs_ffmpeg
def test_identify_times_match_a_player_and_ignore_timestamp_jumps(gallery):
    write_video("a.mp4", (2, (get_sample_path("a"), 240)))
    year = 365 * 86400
    run_ffmpeg(
        f"{TONE} -itsoffset 1 -i a.mp4 -c:v copy late.mkv -c:v copy late.ts",
        f"{TONE} -i a.mp4 -c:v copy 0.ts -c:v copy -output_ts_offset 3600 3600.ts",
        "-i a.mp4 -c copy a.mkv",
        f"-i a.mkv -c copy -bsf:v setts=ts=TS+gte(N\\\\,20)*{year}/TB gap.mkv",
    )
    first_clip, later_clip = Path("0.ts").read_bytes(), Path("3600.ts").read_bytes()
    Path("forward.mts").write_bytes(first_clip + later_clip)
    Path("backward.mts").write_bytes(first_clip + first_clip)
    expected_times = {
        "late.mkv": [1, 3],
        "late.ts": [1, 3],
        "forward.mts": [0, 4],
        "backward.mts": [0, 4],
        "gap.mkv": [0, 1, year + 1, year + 2],
    }
    rows = run_cli("identify", *expected_times, "--annotate", "out").rows
    for path, expected in expected_times.items():
        times = [row[key] for row in filter_rows(rows, path) for key in ("start", "end")]
        assert times == pytest.approx(expected, abs=0.1), path
    for name in ("forward", "backward"):
        [copy_path] = Path("out").glob(f"{name}-*")
        assert find_tone_onsets(copy_path) == pytest.approx([0.5, 2.5], abs=0.1)
    [copy_path] = Path("out").glob("gap-*")
    assert [frame.time for frame in read_frames(copy_path)] == pytest.approx(np.arange(40) / 20)
    assert run_cli("group", "gap.mkv", "-g", "none.gallery").get_column("start") == [0, year + 1]


@needs_ffmpeg
def test_identify_gives_rows_and_then_an_error_for_a_truncated_video(gallery):
    write_video("d.mp4", (3, (get_sample_path("a"), 240)))
    run_ffmpeg("-i d.mp4 -c:v mjpeg a.avi -c:v mjpeg b.mkv -c:v mjpeg -movflags faststart c.mov")
    for path in Path().glob("?.*"):
        os.truncate(path, path.stat().st_size // 2)
    rows = run_cli("identify", ".", "--videos", "--annotate", "out", exit_code=1).rows
    assert [row["status"] for row in rows] == ["match", "error"] * 3 + ["error"]
    assert all("truncated" in row["reason"] for row in rows if row["status"] == "error")
    assert len(list(Path("out").iterdir())) == 3


def test_identify_opens_no_file_or_url_that_a_playlist_names(gallery):
    Path("in").mkdir()
    write_video("in/.secret.avi", (1, (get_sample_path("a"), 240)))
    Path("in/secret").symlink_to(".")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        Path("in/list.mp4").write_text(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        )
        Path("in/script.avi").write_text("ffconcat version 1.0\nfile in/secret/.secret.avi\n")
        result = run_cli("identify", "in", "--videos", exit_code=1)
        assert result.get_column("status") == ["error", "error"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_is_video_rejects_source_code_with_a_video_suffix():
    for name in ("app.ts", "app.mts", "go.mod"):
        Path(name).write_text("Greeting = 'hello';\n")
        assert not is_video(name)


def test_annotate_draws_each_name_while_it_is_in_view(gallery):
    write_video("scenes.mp4", *SCENES)
    for _ in range(2):
        assert len(run_cli("identify", ".", "--videos", "--annotate", ".").rows) == 4
    [copy_path] = Path().glob("scenes-*.mp4")
    frames = [frame.pixels for frame in read_frames(copy_path)]

    def has_color(color, seconds):
        left_half = frames[round(seconds * FRAME_RATE)][:, :240].astype(int)
        return (abs(left_half - color).sum(axis=2) < 25).sum() > 300

    green, red = (0, 0x75, 0x3A), (0xB3, 0x26, 0x1E)
    assert len(frames) == 6 * FRAME_RATE
    assert [(has_color(green, t), has_color(red, t)) for t in (0.7, 2.2, 4)] == [
        (True, False),
        (False, True),
        (False, False),
    ]
    result = run_cli(
        "identify", "scenes.mp4", "--annotate", "full", exit_code=2, max_file_bytes=20_000
    )
    assert ("free space" in result.stderr, list(Path("full").iterdir())) == (True, [])


@needs_ffmpeg
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_annotate_leaves_no_partial_file_after_a_signal(gallery, signal_number):
    write_video("short.mp4", (0.25, (get_sample_path("a"), 240)))
    run_ffmpeg("-stream_loop 200 -i short.mp4 -c copy long.mp4")
    process = start_cli("identify", "long.mp4", "--annotate", "out")
    wait_until(lambda: any(Path("out").glob(".*.mp4")) or process.poll() is not None)
    assert process.poll() is None
    process.send_signal(signal_number)
    assert process.wait() != 0
    assert list(Path("out").iterdir()) == []


@needs_ffmpeg
def test_rewrite_video_keeps_the_sound_and_drops_metadata_and_other_streams():
    write_video("silent.mp4", (2,))
    Path("captions.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nPRIVATE\n")
    run_ffmpeg(
        f"-i silent.mp4 {TONE} -i captions.srt -c:v copy -c:a pcm_s16le -ac 6 "
        "-metadata title=PRIVATE -metadata:s title=PRIVATE source.mkv"
    )
    rewrite_video("source.mkv", Path("copy.mp4"), lambda frame: 255 - frame.pixels[1:, 1:])
    with av.open("copy.mp4") as container:
        assert [stream.type for stream in container.streams] == ["video", "audio"]
    assert b"PRIVATE" not in Path("copy.mp4").read_bytes()
    assert find_tone_onsets("copy.mp4") == pytest.approx([0.5], abs=0.05)
    for original, copy in zip(read_frames("source.mkv"), read_frames("copy.mp4"), strict=True):
        assert (copy.time, copy.pixels.shape[1::-1]) == (pytest.approx(original.time), FRAME_SIZE)
        assert abs(copy.pixels.astype(int) + original.pixels - 255).mean() < 4


@needs_ffmpeg
def test_read_capture_date_prefers_local_time():
    write_video("undated.mp4", (0.1,))
    utc = "-c copy -metadata creation_time=2019-07-01T01:30:00Z"
    local = "-metadata com.apple.quicktime.creationdate=2019-06-30T18:30:00-0700"
    run_ffmpeg(f"-i undated.mp4 {utc} utc.mp4 {utc} {local} -movflags use_metadata_tags local.mov")
    assert list(map(read_capture_date, ("local.mov", "utc.mp4", "undated.mp4", "missing.mp4"))) == [
        "2019-06-30T18:30:00-07:00",
        "2019-07-01T01:30:00+00:00",
        None,
        None,
    ]


def test_group_clusters_tracks_that_can_be_enrolled():
    write_video("scenes.mp4", *SCENES)
    rows = run_cli("group", "scenes.mp4", "--out", "who").rows
    assert sorted(round(row["start"]) for row in rows if row["group"] == 1) == [0, 5]
    Path("who/group-001").rename("who/Ada")
    run_cli("enroll", "who")
    assert list(get_photo_counts()) == ["Ada"]
    run_cli("verify", "Ada", get_sample_path("a", 1))
