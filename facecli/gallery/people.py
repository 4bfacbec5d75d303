"""Summarizing a gallery, and renaming, merging and removing its people."""

import os
from dataclasses import dataclass
from pathlib import Path

from facecli.errors import FacecliError, GalleryError
from facecli.formatting import format_count
from facecli.gallery.snapshot import GalleryProvider
from facecli.gallery.store import Gallery, ImageRecord, Person
from facecli.hints import Argument, format_command
from facecli.matching.label_validation import LabelValidator
from facecli.media.file_discovery import resolve_parent_directory
from facecli.media.source import MediaSource
from facecli.pipeline.session import Session
lazy from facecli.gallery import updates


@dataclass(frozen=True)
class GallerySummary:
    """A gallery's models and thresholds. The thresholds are None until it is calibrated."""

    detector: str
    encoder: str
    verify_threshold: float | None
    identify_threshold: float | None


def summarize_gallery(gallery_provider: GalleryProvider) -> GallerySummary:
    with gallery_provider.open_gallery() as gallery:
        settings = gallery.load_settings()
    if settings.is_stale:
        settings = gallery_provider.get_snapshot().settings
    return GallerySummary(settings.spec.detector, settings.spec.label, *settings.display_thresholds)


def rename_person(
    gallery: Gallery, session: Session, old_name: str, new_name: str, *, force: bool
) -> bool:
    """Rename a person, or merge them into the person who already has `new_name`.

    Returns:
        Whether two people were merged.

    Raises:
        FacecliError: If `old_name` is not enrolled or, unless `force` is true, if the merge would
            combine faces that do not match.
    """
    with gallery.begin_write():
        source, target = gallery.get_person(old_name), gallery.find_person(new_name)
        if target is None or target == source:
            gallery.rename_person(source, new_name)
            return False
        settings = updates.apply_pending_updates(gallery, session)
        embeddings = [gallery.load_embeddings(person.id) for person in (source, target)]
        if not force and not (
            settings.matcher and LabelValidator(settings.matcher).could_be_same_person(*embeddings)
        ):
            problem = "look like different people" if settings.matcher else "cannot be compared yet"
            raise FacecliError(
                f"{source.name} and {target.name} {problem}, and this would merge them: "
                f"choose another name, or use {Argument('force', True)} if they are one person."
            )
        gallery.merge_people(source, target)
        updates.update_templates(gallery, settings, [source.id, target.id], removed=False)
        updates.apply_pending_updates(gallery, session)
    return True


def remove_person(gallery: Gallery, session: Session, name: str, image: MediaSource | None) -> int:
    """Erase a person, or only their record of `image`, and vacuum the file.

    If the vacuum fails, the same call can be repeated, and then returns 0.

    Returns:
        The number of images that were removed.

    Raises:
        FacecliError: If `name` is not enrolled, or `image` is not one of the person's images.
    """
    if gallery.is_vacuum_pending(name):
        _vacuum_gallery(gallery, name)
        if not _has_records(gallery, name, image):
            return 0
    if (
        image is None
        and not gallery.find_person(name)
        and gallery.rejections.list_rejections(name, include_undone=True)
    ):
        with gallery.begin_write():  # the rejections outlasted the person's last image
            _delete_history(gallery, name)
            gallery.mark_vacuum_pending(name)
        _vacuum_gallery(gallery, name)
        return 0
    with gallery.begin_write():
        person, settings = gallery.get_person(name), gallery.load_settings()
        records = gallery.list_images(person)
        if image is None:
            _delete_history(gallery, name)
        else:
            records = _find_image_records(person, records, image)
        for record in records:
            gallery.remove_image(record.id)
            if image is not None:
                gallery.exclude_image(person.name, record.digest)
        settings = updates.update_templates(gallery, settings, [person.id], removed=True)
        if not gallery.is_empty():
            updates.apply_pending_updates(gallery, session)
        gallery.mark_vacuum_pending(name)
    _vacuum_gallery(gallery, name)
    if settings.needs_fit and settings.matcher and settings.matcher.uses_external_dataset:
        session.observer.note(
            f"The gallery was fitted again from its own faces: run {format_command('train')} on "
            "the directory of other people to include them again."
        )
    existing_paths = [record.path for record in records if os.path.isfile(record.path)]  # noqa: PTH113
    if existing_paths and image is None:
        session.observer.note(
            f"{format_count(len(existing_paths), 'image')} of {person.name} can still be found, "
            f"such as {existing_paths[0]}: move or delete them, or `enroll` will add "
            f"{person.name} again."
        )
    return len(records)


def _delete_history(gallery: Gallery, name: str) -> None:
    gallery.clear_excluded_images(name)
    gallery.rejections.delete_for_name(name)


def _vacuum_gallery(gallery: Gallery, name: str) -> None:
    try:
        gallery.vacuum()
    except GalleryError as error:
        raise GalleryError(
            f"{error} The removal from {name} is saved, but fragments of the data may remain in "
            "the file: repeat the same `remove` to erase them."
        ) from error


def _has_records(gallery: Gallery, name: str, source: MediaSource | None) -> bool:
    """Return whether removing `source`, or the person if it is None, has anything to delete."""
    try:
        person = gallery.get_person(name)
        return source is None or bool(
            _find_image_records(person, gallery.list_images(person), source)
        )
    except FacecliError:
        return source is None and bool(
            gallery.rejections.list_rejections(name, include_undone=True)
        )


def _find_image_records(
    person: Person, records: list[ImageRecord], source: MediaSource
) -> list[ImageRecord]:
    """Return the `records` of `source`, matched by digest, else by path, else by file name."""
    path = source.path
    digest = (
        source.compute_digest()
        if source.in_memory_data is not None or Path(path).is_file()
        else None
    )
    for matches in (
        [record for record in records if record.digest == digest],
        [record for record in records if record.path in (path, resolve_parent_directory(path))],
        [record for record in records if not digest and Path(record.path).name == path],
    ):
        if len({record.path for record in matches}) == 1:
            return matches
    raise FacecliError(
        f"{path} is not one of {person.name}'s images: `facecli list NAME` shows their paths."
    )
