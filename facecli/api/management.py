"""The methods of `Recognizer` that list and change the people in the gallery."""

from collections.abc import Callable

from facecli.api.base import RecognizerBase, convert_to_path_string
from facecli.media.file_discovery import PathLike
from facecli.media.foreign_directories import check_output_path
from facecli.media.source import ImageInput, ImageInputs, MediaSource, ensure_iterable
from facecli.options import Channels, DetectorName, Pick, validate_arguments
from facecli.parallel import FLUSH
from facecli.pipeline.face_selection import FaceSelector
from facecli.types import EnrolledPerson, Row
lazy from facecli.enrollment.enroll import enroll_images
lazy from facecli.enrollment.inputs import collect_inputs
lazy from facecli.enrollment.reject import (
    create_sources,
    list_rejections,
    reject_faces,
    undo_rejections,
)
lazy from facecli.gallery.people import (
    GallerySummary,
    remove_person,
    rename_person,
    summarize_gallery,
)


class ManagementMixin(RecognizerBase):
    """Enrollment and gallery management."""

    def enroll(
        self,
        paths: ImageInputs,
        *,
        name: str | None = None,
        pick: Pick | None = None,
        face: int | None = None,
        from_tags: bool = False,
        encoder: PathLike | None = None,
        detector: DetectorName | None = None,
        force: bool = False,
        channels: Channels = "rgb",
        on_row: Callable[[Row], None] | None = None,
    ) -> list[Row]:
        """Add images of people to the gallery, which is created if it does not exist.

        Args:
            paths: An image, a directory, a CSV roster, another gallery to merge, or an iterable
                of images and directories.
            name: The person in every image. By default, names come from the directory names or
                the file names.
            pick: Which face to use if an image has several in the foreground.
            face: The 1-based number of the face to use, from the left.
            from_tags: Take the names and faces from the images' XMP face tags.
            encoder: For a new gallery: "sface" (the default), "eigenfaces" or an ONNX file.
            detector: For a new gallery. The default is "yunet", or "haar" with eigenfaces.
            force: Also enroll images that fail the identity checks, or were removed or rejected.
            channels: The channel order of arrays.
            on_row: Called with each row once its result is committed.

        Returns:
            A row for each image. It is false, and has a `reason`, if the image was skipped.

        Raises:
            MissingLabelsError: If `name` is None and no name can be derived from the paths.
            GalleryError: If the gallery cannot be written.
        """
        validate_arguments(detector=detector, channels=channels)
        if self._gallery_provider.path is not None:
            check_output_path(self._gallery_provider.path)
        images = collect_inputs(
            paths,
            self._session,
            name=name,
            face_selector=FaceSelector(pick, face),
            from_tags=from_tags,
            channel_order=channels,
        )
        return enroll_images(
            self._gallery_provider,
            images,
            encoder=convert_to_path_string(encoder),
            detector=detector,
            force=force,
            on_row=on_row,
        )

    def people(self) -> list[EnrolledPerson]:
        """List the enrolled people.

        Returns:
            Each person's name and image count, sorted by name.
        """
        with self._gallery_provider.open_gallery() as gallery:
            return gallery.get_image_counts()

    def photos(self, name: str) -> list[Row]:
        """List one person's enrolled images.

        Args:
            name: An enrolled person.

        Returns:
            A row with status "enrolled" and the path of each image.

        Raises:
            FacecliError: If `name` is not enrolled.
        """
        with self._gallery_provider.open_gallery() as gallery, gallery.begin_read():
            records = gallery.list_images(gallery.get_person(name))
        return [Row(record.path, "enrolled", record.person.name) for record in records]

    def overview(self) -> GallerySummary:
        """Describe the gallery's configuration.

        Returns:
            Its detector, its encoder, and its verification and identification thresholds.

        Raises:
            EmptyGalleryError: If no person is enrolled.
        """
        return summarize_gallery(self._gallery_provider)

    def rename(self, old: str, new: str, *, force: bool = False) -> bool:
        """Rename a person, or merge them into another.

        Args:
            old: An enrolled person.
            new: The new name. If it is already enrolled, that person gets the images of `old`.
            force: Merge even if the faces appear to be of different people.

        Returns:
            Whether two people were merged.

        Raises:
            FacecliError: If `old` is not enrolled, or a merge fails the identity check.
        """
        with self._gallery_provider.open_gallery() as gallery:
            return rename_person(gallery, self._session, old, new, force=force)

    def remove(self, name: str, *, photo: ImageInput | None = None) -> int:
        """Erase a person, or one of their images, from the gallery. Source files are kept.

        Args:
            name: An enrolled person.
            photo: The only image to erase. Later enrollments skip it, unless they use `force`.

        Returns:
            The number of erased images.

        Raises:
            FacecliError: If `name` is not enrolled, or `photo` is not one of their images.
        """
        source = None if photo is None else MediaSource.from_input(photo)
        with self._gallery_provider.open_gallery() as gallery:
            return remove_person(gallery, self._session, name, source)

    def reject(
        self,
        name: str,
        photos: ImageInputs,
        *,
        face: int | None = None,
        undo: bool = False,
        channels: Channels = "rgb",
    ) -> list[Row]:
        """Record that a face in each image is not `name`, so that it never gets that name.

        Args:
            name: An enrolled person.
            photos: One image or several.
            face: The face's 1-based number from the left. By default it is the face that is
                most similar to the person or, with `undo`, every rejected face.
            undo: Erase the rejections instead.
            channels: The channel order of arrays.

        Returns:
            A row with status "rejected" or "restored" for each face, and a row with a `reason`
            and no `name` for each image that was skipped.

        Raises:
            FacecliError: If `name` is not enrolled or the gallery cannot be written.
        """
        validate_arguments(face=face, channels=channels)
        images = (image for image in ensure_iterable(photos) if image is not FLUSH)
        sources = create_sources(
            MediaSource.from_input(image, channels, input_number)
            for input_number, image in enumerate(images, 1)
        )
        update_rejections = undo_rejections if undo else reject_faces
        with self._gallery_provider.open_gallery() as gallery:
            return update_rejections(gallery, self._session, name, sources, face_number=face)

    def list_rejections(self, name: str) -> list[Row]:
        """List the faces that are rejected as one person.

        Args:
            name: A person who is enrolled or has rejections.

        Returns:
            A row with the path, the box and, for a video, the time of each face.

        Raises:
            FacecliError: If `name` is unknown.
        """
        with self._gallery_provider.open_gallery() as gallery:
            return list_rejections(gallery, name)
