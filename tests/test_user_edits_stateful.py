"""Random sequences of runs, gallery changes and user edits never lose or undo the user's work."""

import os
import shutil
import tempfile
from contextlib import ExitStack, chdir
from itertools import count
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from lxml import etree
from support import copy_files, get_sample_path

from facecli import Recognizer

PERSON_BY_IMAGE = {"a1.png": "a", "a2.png": "a", "b1.png": "b", "b2.png": "b", "c1.png": "c"}
NAMES = ["Ada", "Bea", "Cy", "D/E", "Zoë"]
NAME_TAG = "{http://www.metadataworkinggroup.com/schemas/regions/}Name"
DESCRIPTION_TAG = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}Description"
RATING_TAG = "{http://ns.adobe.com/xap/1.0/}Rating"

people = st.sampled_from("abc")
images = st.sampled_from(sorted(PERSON_BY_IMAGE))


def get_sidecar_path(image):
    return Path("in", f"{image}.xmp")


def read_elements(image, tag):
    path = get_sidecar_path(image)
    return [element.text for element in etree.parse(path).iter(tag)] if path.exists() else []


def read_links():
    """Return the target's file name for the path of every link."""
    return {path: Path(os.readlink(path)).name for path in Path("albums").glob("*/*")}  # noqa: PTH115


def read_outputs(selected_images=PERSON_BY_IMAGE):
    links = {path: image for path, image in read_links().items() if image in selected_images}
    return links, {image: read_elements(image, NAME_TAG) for image in selected_images}


class ArchiveMachine(RuleBasedStateMachine):
    """Each image shows one person. The model holds the user's decisions, and nothing else."""

    def __init__(self, template_directory, recognizer, foreign_recognizers):
        super().__init__()
        self.recognizer, self.foreign_recognizers = recognizer, foreign_recognizers
        self.stack = ExitStack()
        directory = self.stack.enter_context(tempfile.TemporaryDirectory(dir="."))
        shutil.copytree(template_directory, directory, dirs_exist_ok=True)
        Path(directory, "faces.gallery").replace("faces.gallery")
        self.stack.enter_context(chdir(directory))
        self.names = dict(zip("abc", NAMES))
        self.album_numbers = count()
        self.rejected, self.unlinked, self.untagged, self.rated = set(), set(), set(), set()
        self.user_links, self.user_tags = {}, {}

    def teardown(self):
        try:
            self.run_default_identify()
            self.assert_user_work_is_intact()
        finally:
            self.stack.close()

    def identify(self, recognizer, **options):
        rows = list(recognizer.identify("in", index="index", xmp=True, link="albums", **options))
        assert all(row.status != "error" for row in rows), rows
        named = {Path(row.path).name for row in rows if row}
        assert not named & self.rejected
        return named

    def get_generated_links(self):
        return {path: image for path, image in read_links().items() if path not in self.user_links}

    @initialize()
    def run_first_identify(self):
        self.run_default_identify()

    @rule()
    def run_default_identify(self):
        named = self.identify(self.recognizer)
        # A rejection also withholds the name from faces that are similar to the rejected one.
        affected_people = {PERSON_BY_IMAGE[image] for image in self.rejected}
        assert {PERSON_BY_IMAGE[image] for image in set(PERSON_BY_IMAGE) - named} <= affected_people
        links = self.get_generated_links()
        assert sorted(links.values()) == sorted(named - self.unlinked)
        for path, image in links.items():
            assert path.parent.name.startswith(self.names[PERSON_BY_IMAGE[image]].replace("/", "_"))
        for image in set(PERSON_BY_IMAGE) - self.untagged:
            expected = [self.names[PERSON_BY_IMAGE[image]]] if image in named else []
            assert read_elements(image, NAME_TAG) == expected

    @rule(selected=st.sets(people, max_size=2), threshold=st.sampled_from([None, 1.0]))
    def run_partial_identify(self, selected, threshold):
        others = [i for i, person in PERSON_BY_IMAGE.items() if selected and person not in selected]
        before = read_outputs(others)
        only = [self.names[person] for person in sorted(selected)] or None
        self.identify(self.recognizer, only=only, threshold=threshold)
        assert read_outputs(others) == before

    @rule(index=st.integers(0, 1))
    def run_foreign_identify(self, index):
        before = read_outputs()
        self.identify(self.foreign_recognizers[index])
        assert read_outputs() == before

    @rule(person=people, index=st.integers(0, 1))
    def rename_person(self, person, index):
        name = [name for name in NAMES if name not in self.names.values()][index]
        self.recognizer.rename(self.names[person], name)
        self.names[person] = name

    @rule(image=images)
    def toggle_rejection(self, image):
        name = self.names[PERSON_BY_IMAGE[image]]
        self.recognizer.reject(name, Path("in", image), undo=image in self.rejected)
        self.rejected ^= {image}

    @precondition(get_generated_links)
    @rule(data=st.data(), operation=st.sampled_from(["delete", "rename_album", "copy_album"]))
    def edit_albums(self, data, operation):
        links = self.get_generated_links()
        link = data.draw(st.sampled_from(sorted(links)))
        if operation == "delete":
            link.unlink()
        else:
            album = Path("albums", f"mine-{next(self.album_numbers)}")
            shutil.copytree(link.parent, album, symlinks=True)
            self.user_links |= {p: image for p, image in read_links().items() if p.parent == album}
            if operation == "rename_album":
                shutil.rmtree(link.parent)
        self.unlinked |= set(links.values()) - set(self.get_generated_links().values())

    @rule(image=images, operation=st.sampled_from(["delete_file", "delete_tag", "retype", "rate"]))
    def edit_sidecar(self, image, operation):
        path = get_sidecar_path(image)
        if not read_elements(image, NAME_TAG):
            return
        tree = etree.parse(path)
        [name] = tree.iter(NAME_TAG)
        if operation == "rate":
            if image not in self.rated:
                etree.SubElement(next(tree.iter(DESCRIPTION_TAG)), RATING_TAG).text = "5"
            self.rated.add(image)
        else:
            self.untagged.add(image)
            self.user_tags[image] = ["Typed by the user"] if operation == "retype" else []
        if operation == "retype":
            name.text = "Typed by the user"
        elif operation == "delete_tag":
            item = next(name.iterancestors("{*}li"))
            item.getparent().remove(item)
        tree.write(path, encoding="utf-8")
        if operation == "delete_file":
            path.unlink()
            self.rated.discard(image)

    @invariant()
    def assert_user_work_is_intact(self):
        assert self.user_links.items() <= read_links().items()
        assert not self.unlinked & set(self.get_generated_links().values())
        assert {image: read_elements(image, NAME_TAG) for image in self.user_tags} == self.user_tags
        assert all(read_elements(image, RATING_TAG) == ["5"] for image in self.rated)


def test_no_sequence_of_runs_and_edits_loses_or_undoes_user_work():
    copy_files(
        {
            f"template/in/{name}": get_sample_path(p, int(name[1]))
            for name, p in PERSON_BY_IMAGE.items()
        }
    )
    with Recognizer("template/faces.gallery") as template:
        for person, name in zip("abc", NAMES):
            template.enroll([get_sample_path(person, number) for number in (3, 4, 5)], name=name)
        assert all(template.identify("template/in", index="template/index"))
    with ExitStack() as stack:
        paths = Path("faces.gallery").absolute(), Path("other.gallery").absolute(), None
        recognizer, *foreign_recognizers = (stack.enter_context(Recognizer(p)) for p in paths)
        for foreign_recognizer in foreign_recognizers:
            foreign_recognizer.enroll(get_sample_path("j"), name=NAMES[0])
        run_state_machine_as_test(
            seed(0)(lambda: ArchiveMachine("template", recognizer, foreign_recognizers)),
            settings=settings(
                max_examples=20,
                stateful_step_count=20,
                deadline=None,
                database=None,
                phases=[Phase.generate],  # shrinking would take minutes
                suppress_health_check=list(HealthCheck),
            ),
        )
