#!/usr/bin/env python3
"""Measure error rates for families, children and degraded faces, and of `group`."""

import shutil
from collections import Counter, defaultdict
from itertools import batched, product

import numpy as np
from accuracy import find_central_rows
from degradations import DEGRADATIONS, PORTRAIT_SIDE_PIXELS
from harness import PICK_CENTER, format_percent, print_table_row, run_benchmarks, run_facecli
from inputs import create_dataset, create_directory, list_lfw_people

from facecli import Recognizer

COLUMNS = ("Named right", "Named wrong", "Strangers named", "Relatives named")
# The bounds in an LFW image, in pixels, that give the framing that `degradations` expects.
LFW_PORTRAIT_BOUNDS = (17, 10, 233, 226)


def flatten_images(people, selection=slice(None)):
    return [image for paths in people for image in paths[selection]]


def report_identification_rates(label, trials):
    """Print a row of `COLUMNS`. A trial is directories: enrollment, mated, non-mated and kin."""
    flags = defaultdict(list)
    for enrollment, *probes in trials:
        gallery = f"{enrollment}.gallery"
        run_facecli("enroll", enrollment, *PICK_CENTER, gallery=gallery)
        for column, directory in zip(COLUMNS[1:], probes):
            measurement = run_facecli("identify", directory, gallery=gallery)
            for image, row in find_central_rows(measurement, directory):
                flags[column].append(row["name"] not in (None, image.parent.name))
                if column == "Named wrong":
                    flags["Named right"].append(row["name"] == image.parent.name)
    cells = {key: f"{format_percent(values)} of {len(values):,}" for key, values in flags.items()}
    print_table_row(label, *(cells.get(column, "") for column in COLUMNS))


def group_by_family(root, family_count):
    """Return batches of `family_count` families, each as a list of its members' image paths."""
    families = defaultdict(list)
    for member in sorted(root.iterdir()):
        families[member.name.split("-")[0]].append(sorted(member.iterdir()))
    batches = batched(families.values(), family_count, strict=False)
    return [flatten_images(batch) for batch in batches if len(batch) == family_count]


def measure_families(arguments):
    """Every second member of twenty families is enrolled from two photos."""
    batches = group_by_family(arguments.families, 20)
    trials = (
        (
            flatten_images(members[::2], slice(2)),
            flatten_images(members[::2], slice(2, None)),
            flatten_images(non_members),
            flatten_images(members[1::2]),
        )
        for members, non_members in zip(batches[::2], batches[1::2])
    )
    print_table_row("Faces", *COLUMNS)
    report_identification_rates("Families", (map(create_dataset, trial) for trial in trials))


def measure_kin_claims(arguments):
    """Every second member of 80 families is enrolled, and the others claim their names."""
    flags = defaultdict(list)
    for members in group_by_family(arguments.families, 20)[:4]:
        with Recognizer(None) as recognizer:
            recognizer.enroll(create_dataset(flatten_images(members[::2], slice(2))), pick="center")
            names = [person.name for person in recognizer.people()]
            for path in flatten_images(members[::2], slice(2, None)):
                if path.parent.name in names:
                    flags["mated"].append(recognizer.verify(path.parent.name, path, pick="center"))
            for path, name in product(flatten_images(members[1::2], slice(2)), names):
                if name.split("-")[0] == path.parent.name.split("-")[0]:
                    flags["kin"].append(recognizer.verify(name, path, pick="center"))
    for label, rows in flags.items():
        print_table_row(f"{label} claims", len(rows), format_percent(map(bool, rows)))


def measure_children(arguments):
    """Children of up to eight, enrolled from every second photo."""
    children = []
    for directory in sorted(arguments.ages.iterdir()):
        if paths := [path for path in sorted(directory.iterdir()) if int(path.stem[3:5]) <= 8]:
            children.append(paths)
    adults = list_lfw_people(arguments.lfw)[1][:20]
    for label, fold_count, padding_paths in (
        ("Four children among adults", 10, adults),
        ("Nursery", 2, []),
    ):
        trials = (
            (
                padding_paths + flatten_images(children[fold::fold_count], slice(0, None, 2)),
                flatten_images(children[fold::fold_count], slice(1, None, 2)),
                flatten_images(
                    paths for index, paths in enumerate(children) if index % fold_count != fold
                ),
            )
            for fold in range(fold_count)
        )
        report_identification_rates(label, (map(create_dataset, trial) for trial in trials))


def measure_degraded_faces(arguments):
    """Enroll a clean and a degraded image of 100 people, with seeds held out from calibration."""
    people, single_images = list_lfw_people(arguments.lfw)
    people = [paths for paths in people if len(paths) > 2][:100]
    for degrade in DEGRADATIONS:

        def degrade_image(image, index, degrade=degrade):
            portrait = image.resize((PORTRAIT_SIDE_PIXELS,) * 2, box=LFW_PORTRAIT_BOUNDS)
            return degrade(portrait, np.random.default_rng(1000 + index % 3))

        enrollment = create_dataset(flatten_images(people, slice(1, 2)), degrade_image)
        shutil.copytree(
            create_dataset(flatten_images(people, slice(1))), enrollment, dirs_exist_ok=True
        )
        probes = (
            create_dataset(flatten_images(people, slice(2, 3)), degrade_image),
            create_dataset(single_images[-400:], degrade_image),
        )
        report_identification_rates(degrade.__name__, [(enrollment, *probes)])


def measure_clustering(arguments):
    """Print the BCubed precision, recall and F-score of `group`."""
    print_table_row("Photos", "Precision", "Recall", "F")
    albums = {
        "LFW": [sorted(arguments.lfw.glob("*/*"))],
        "Albums of ten families": map(flatten_images, group_by_family(arguments.families, 10)[:20]),
    }
    for label, path_lists in albums.items():
        face_metrics = []
        for directory in map(create_dataset, path_lists):
            measurement = run_facecli("group", directory, gallery=create_directory() / "none")
            rows = find_central_rows(measurement, directory)
            pairs = [(image.parent.name, row.get("group") or image) for image, row in rows]
            pair_counts = Counter(pairs)
            person_sizes, group_sizes = map(Counter, zip(*pairs))
            for name, group in pairs:
                overlap = pair_counts[name, group]
                face_metrics.append((overlap / group_sizes[group], overlap / person_sizes[name]))
        precision, recall = 100 * np.mean(face_metrics, axis=0)
        f_score = 2 / (1 / precision + 1 / recall)
        print_table_row(label, *(f"{value:.1f}" for value in (precision, recall, f_score)))


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "families": measure_families,
            "kin_claims": measure_kin_claims,
            "children": measure_children,
            "degraded": measure_degraded_faces,
            "grouping": measure_clustering,
        },
        ("families", "Families in the Wild, as FAMILY-MEMBER/*.jpg"),
        ("ages", "FG-NET, as PERSON/ageNN.jpg"),
    )
