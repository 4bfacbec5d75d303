#!/usr/bin/env python3
"""Measure error rates, latency and memory for video files, `watch` and `verify --batch`."""

import json
import os
import statistics
import subprocess
import threading
import time
from pathlib import Path

import av
import cv2
import numpy as np
from harness import PICK_CENTER, format_percent, print_table_row, run_benchmarks, run_facecli
from inputs import create_dataset, list_lfw_people
from PIL import Image

FRAME_RATE = 25


def generate_frames(paths, size, seconds):
    """Yield BGR frames of faces that sway and grow. Four frames of each second are blurred."""
    width, height = size
    colors = np.random.default_rng(1).integers(40, 220, (9, 16, 3), dtype=np.uint8)
    background, tiles = cv2.resize(colors, size), [cv2.imread(str(path)) for path in paths]
    for frame_index in range(round(seconds * FRAME_RATE)):
        frame, phase = background.copy(), np.sin(frame_index / 6)
        for tile_index, tile in enumerate(tiles):
            matrix = cv2.getRotationMatrix2D(
                (125, 125), 7 * phase, min(1.2, 0.8 + frame_index / 100)
            )
            matrix[:, 2] += (
                width * (tile_index + 0.5) / len(tiles) - 125 + 20 * phase,
                height / 2 - 125,
            )
            cv2.warpAffine(tile, matrix, size, frame, borderMode=cv2.BORDER_TRANSPARENT)
        yield cv2.blur(frame, (11, 11)) if frame_index % FRAME_RATE < 4 else frame


def write_video(path, scenes, size, seconds):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = size
        for scene in scenes:
            for pixels in generate_frames(scene, size, seconds):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        container.mux(stream.encode(None))
    return path


def enroll_people(arguments):
    """Enroll 200 people, and return a mated probe for each, and the non-mated probes."""
    people, single_images = list_lfw_people(arguments.lfw)
    run_facecli("enroll", create_dataset(paths[0] for paths in people[:200]), *PICK_CENTER)
    return [paths[1] for paths in people[:200]], single_images


def select_rows(rows, scene_index, column_index):
    """Return the rows in one 320-pixel column of a 2-second scene."""
    start_time, center_x = 2 * scene_index, 320 * column_index + 160
    return [
        row
        for row in rows
        if row["start"] < start_time + 1.5
        and row["end"] > start_time + 0.3
        and abs(row["box"][0] + row["box"][2] / 2 - center_x) < 50
    ]


def measure_tracks(arguments):
    """Show 200 enrolled and 600 other people, who replace each other at cuts."""
    mated_paths, non_mated_paths = enroll_people(arguments)
    scenes = [
        np.roll([path, *non_mated_paths[3 * index : 3 * index + 3]], index)
        for index, path in enumerate(mated_paths)
    ]
    write_video("clip.mp4", scenes, (1280, 320), 2)
    print_table_row("Command", "Strangers named", "Named right", "One row")
    for command in ("identify", "watch"):
        rows = run_facecli(command, "clip.mp4").rows
        false_positives, true_positives, single_rows = [], [], []
        for scene_index, scene in enumerate(scenes):
            for column_index, path in enumerate(scene):
                face_rows = select_rows(rows, scene_index, column_index)
                names = {row["name"] for row in face_rows} - {None}
                if path in mated_paths:
                    true_positives.append(names == {path.parent.name})
                else:
                    false_positives.append(bool(names))
                single_rows.append(len(face_rows) == 1)
        rates = map(format_percent, (false_positives, true_positives, single_rows))
        print_table_row(command, *rates)


def measure_memory(arguments):
    mated_paths, non_mated_paths = enroll_people(arguments)
    write_video("minute.mp4", zip(mated_paths[:20], non_mated_paths), (640, 360), 3)
    for minutes in (1, 10, 60):
        command = f"ffmpeg -v error -stream_loop {minutes - 1} -i minute.mp4 -c copy {minutes}.mp4"
        subprocess.run(command.split(), check=True)
        measurement = run_facecli("identify", f"{minutes}.mp4")
        print_table_row(
            f"{minutes} minutes of 640 x 360",
            f"{measurement.seconds:.1f} s",
            f"{measurement.megabytes:.0f} MB",
        )


def start_process(*arguments):
    command = ["facecli", *arguments, "--format", "jsonl"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def get_cpu_seconds(process_id):
    user_ticks, system_ticks = Path(f"/proc/{process_id}/stat").read_text().split()[13:15]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def encode_scene(paths):
    return [cv2.imencode(".jpg", frame)[1] for frame in generate_frames(paths, (640, 480), 2)]


def stream_frames(process, frames):
    """Write JPEG `frames` in real time. Return the start time and the fraction of a core used."""
    start_time, start_cpu_seconds = time.monotonic(), get_cpu_seconds(process.pid)
    for index, frame in enumerate(frames):
        process.stdin.write(frame)
        time.sleep(max(0, start_time + (index + 1) / FRAME_RATE - time.monotonic()))
    cpu_seconds = get_cpu_seconds(process.pid) - start_cpu_seconds
    return start_time, cpu_seconds / (time.monotonic() - start_time)


def measure_watch_latency(arguments):
    """Stream an empty scene, ten people in turn and then a static scene through a pipe."""
    paths = enroll_people(arguments)[0][:10]
    empty_scene, scenes = encode_scene([]), [encode_scene([path]) for path in paths]
    process, row_times = start_process("watch", "-"), {}

    def record_row_times():
        for row in map(json.loads, process.stdout):
            row_times.setdefault(row["name"], time.monotonic())

    threading.Thread(target=record_row_times, daemon=True).start()
    stream_frames(process, empty_scene)
    start_times, cpu_loads = zip(*[stream_frames(process, scene) for scene in scenes])
    _, static_cpu_load = stream_frames(process, scenes[-1][-1:] * 5 * FRAME_RATE)
    process.terminate()
    latencies = [
        row_times[path.parent.name] - start_time
        for path, start_time in zip(paths, start_times)
        if path.parent.name in row_times
    ]
    print_table_row(
        f"{len(latencies)} of 10 named",
        f"after {statistics.median(latencies):.2f} s, at most {max(latencies):.2f}",
    )
    print_table_row("CPU load", f"{np.mean(cpu_loads):.0%} moving, {static_cpu_load:.0%} static")


def measure_verify_latency(arguments):
    paths = enroll_people(arguments)[0]
    process, latencies = start_process("verify", "--batch", *PICK_CENTER), []
    for path in paths:
        Image.open(path).resize((640, 640)).crop((0, 80, 640, 560)).save("door.jpg", quality=90)
        start_time = time.perf_counter()
        process.stdin.write(f"{path.parent.name}\tdoor.jpg\n".encode())
        process.stdout.readline()
        latencies.append(time.perf_counter() - start_time)
    process.communicate()
    median, percentile = 1000 * np.quantile(latencies[1:], [0.5, 0.99])
    print_table_row("verify --batch", f"{median:.1f} ms; 99th percentile {percentile:.1f} ms")


if __name__ == "__main__":
    benchmarks = {
        "tracks": measure_tracks,
        "memory": measure_memory,
        "watch": measure_watch_latency,
        "verify": measure_verify_latency,
    }
    run_benchmarks(__doc__, benchmarks)
