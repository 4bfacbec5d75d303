"""The methods of `Recognizer` that detect, compare, identify and group faces."""

from collections.abc import Iterable, Iterator
from datetime import date

from facecli.api.base import RecognizerBase, convert_to_path, convert_to_path_string
from facecli.detection.liveness import load_liveness_detector
from facecli.media.file_discovery import MediaFileFinder, PathLike
from facecli.media.foreign_directories import check_output_path
from facecli.media.source import ImageInput, ImageInputs, MediaSource, ensure_iterable
from facecli.options import DEFAULT_MIN_FACES, Channels, DetectorName, Pick, validate_arguments
from facecli.pipeline.face_selection import FaceSelector
from facecli.types import DetectedFace, DetectionRow, Presence, Row
lazy from facecli.clustering.group import group_faces
lazy from facecli.export.outputs import OutputOptions, write_outputs
lazy from facecli.identification.detect import DetectionOptions, FaceLister
lazy from facecli.identification.identify import identify_sources
lazy from facecli.identification.query import FileQuery
lazy from facecli.identification.summary import summarize_rows
lazy from facecli.identification.verify import compare_images, verify_identity
lazy from facecli.identification.watch import watch_source
lazy from facecli.pipeline.batch_analysis import AnalysisOptions


class RecognitionMixin(RecognizerBase):
    """Detection, verification, identification and clustering."""

    def verify(
        self,
        name: str,
        photo: ImageInput,
        *,
        pick: Pick | None = None,
        face: int | None = None,
        threshold: float | None = None,
        liveness: PathLike | None = None,
        channels: Channels = "rgb",
    ) -> Row:
        """Decide whether an image shows the claimed person (1:1 verification).

        Args:
            name: An enrolled person.
            photo: The probe image.
            pick: Which face to use if the image has several in the foreground.
            face: The 1-based number of the face to use, from the left.
            threshold: A score in [-1, 1] that replaces the gallery's threshold.
            liveness: An ONNX liveness model; the default is `$FACECLI_LIVENESS`. A face that
                fails the check is never a match, and has the `reason_code` "spoof".
            channels: The channel order of an array.

        Returns:
            A row that is true only for status "match". The other statuses are "no_match",
            "no_face", and "unknown" for a face that is ambiguous or of too low quality.

        Raises:
            ModelError: If `liveness` is empty, missing or not a liveness model.
            PhotoError: If `photo` cannot be read.
            FacecliError: If `name` is not enrolled.
        """
        validate_arguments(threshold=threshold, channels=channels)
        liveness_detector = load_liveness_detector(convert_to_path_string(liveness))
        source = MediaSource.from_input(photo, channels)
        return verify_identity(
            self._gallery_provider,
            name,
            source,
            face_selector=FaceSelector(pick, face),
            threshold=threshold,
            liveness_detector=liveness_detector,
        )

    def compare(
        self,
        first: ImageInput,
        second: ImageInput,
        *,
        pick: Pick | None = None,
        threshold: float | None = None,
        channels: Channels = "rgb",
    ) -> Row:
        """Decide whether two images show the same person, without using the gallery.

        Args:
            first: The reference image.
            second: The probe image.
            pick: Which face to use if an image has several in the foreground.
            threshold: A score in [-1, 1] that replaces the default threshold.
            channels: The channel order of arrays.

        Returns:
            The row of `second`, as from `verify`, with the path of `first` as the claimed name.
            If `first` has no usable face, its row is returned instead.

        Raises:
            PhotoError: If an image cannot be read.
        """
        validate_arguments(threshold=threshold, channels=channels)
        reference = MediaSource.from_input(first, channels, 1)
        probe = MediaSource.from_input(second, channels, 2)
        return compare_images(
            self._session, reference, probe, face_selector=FaceSelector(pick), threshold=threshold
        )

    def identify(
        self,
        paths: ImageInputs,
        *,
        top: int = 1,
        threshold: float | None = None,
        channels: Channels = "rgb",
        only: str | Iterable[str] | None = None,
        with_: str | Iterable[str] | None = None,
        without: str | Iterable[str] | None = None,
        after: str | int | date | None = None,
        before: str | int | date | None = None,
        videos: bool = False,
        index: PathLike | None = None,
        annotate: PathLike | None = None,
        xmp: bool = False,
        link: PathLike | None = None,
        copy: PathLike | None = None,
    ) -> Iterator[Row]:
        """Search the gallery for every face in images and videos (1:N identification).

        The work is done, and output files are written, as the result is iterated.

        Args:
            paths: An image, a video's path, a directory, or an iterable of them. A generator is
                read on the calling thread, slightly ahead of the rows, and may reuse its array.
            top: The number of candidates in each row.
            threshold: A score in [-1, 1] that replaces the gallery's threshold.
            channels: The channel order of arrays.
            only: Limit the rows and all outputs to these people. Error rows are kept.
            with_: Keep only the files that show all of these people. This and the next three
                arguments select whole files, and leave the outputs of other files as they are.
            without: Keep only the files that show none of these people.
            after: Keep only the files captured in this period or later, such as 2019, "2019-06"
                or "2019-06-30". Undated files are left out, and the observer gets their number.
            before: Keep only the files captured before this period, likewise.
            videos: Also read the videos inside directories.
            index: A file that caches the faces, so that later runs analyze only new files.
            annotate: A directory for copies with boxes and names.
            xmp: Write the names to XMP sidecars.
            link: A directory that gets a subdirectory of links for each person.
            copy: Like `link`, with copies of the files.

        Returns:
            In input order, a row for each face or video track, and one for each file that has no
            face or cannot be read.

        Raises:
            EmptyGalleryError: If no person is enrolled.
            OutputError: If an output directory is unusable.
            FacecliError: If a name is not enrolled, or if a date is malformed.
        """
        validate_arguments(top=top, threshold=threshold, channels=channels)
        inputs = ensure_iterable(paths)
        snapshot = self._gallery_provider.get_snapshot()
        snapshot.create_policy(threshold)  # raises now if the gallery has no threshold
        finder = MediaFileFinder(self._session.observer, include_videos=videos)
        query = FileQuery.from_arguments(
            with_=self._resolve_names(with_),
            without=self._resolve_names(without),
            after=after,
            before=before,
        )
        output_options = OutputOptions(
            only=self._resolve_names(only),
            query=query,
            annotate_directory=convert_to_path(annotate),
            xmp=xmp,
            link_directory=convert_to_path(link),
            copy_directory=convert_to_path(copy),
            searched_directories=finder.searched_directories,
        )
        sources = self._list_sources("Identifying", inputs, finder, channels)
        analysis_options = AnalysisOptions(
            convert_to_path(index),
            keep_trajectories=annotate is not None,
            digests=link is not None or copy is not None,
            searched_directories=finder.searched_directories,
            date_filter=query.matches_date,
        )
        results = identify_sources(
            sources,
            self._gallery_provider,
            snapshot.settings.spec,
            analysis_options,
            top=top,
            threshold=threshold,
        )
        return write_outputs(results, output_options, self._gallery_provider)

    def summary(self, rows: Iterable[Row]) -> list[Presence]:
        """Aggregate matches by person.

        Args:
            rows: Rows from `identify`.

        Returns:
            How often and when each matched person appears.
        """
        return summarize_rows(rows, self._session.job_count)

    def group(
        self,
        paths: ImageInputs,
        *,
        out: PathLike | None = None,
        min_faces: int = DEFAULT_MIN_FACES,
        videos: bool = False,
        index: PathLike | None = None,
        channels: Channels = "rgb",
    ) -> list[Row]:
        """Cluster the faces that match no person in the gallery, which need not exist.

        Args:
            paths: As for `identify`.
            out: A directory that gets the face crops of each group, and an HTML overview.
            min_faces: The size of the smallest group.
            videos: Also read the videos inside directories.
            index: A file that caches the faces, so that later runs analyze only new files.
            channels: The channel order of arrays.

        Returns:
            The rows of `identify`, with a `group` number for each clustered face.
        """
        validate_arguments(min_faces=min_faces, channels=channels)
        if out is not None:
            check_output_path(out)
        finder = MediaFileFinder(self._session.observer, include_videos=videos)
        sources = self._list_sources("Reading", ensure_iterable(paths), finder, channels)
        analysis_options = AnalysisOptions(
            convert_to_path(index), searched_directories=finder.searched_directories
        )
        return group_faces(
            sources,
            self._gallery_provider,
            analysis_options,
            min_faces=min_faces,
            output_directory=convert_to_path(out),
        )

    def watch(
        self,
        source: PathLike | int,
        *,
        only: str | Iterable[str] | None = None,
        threshold: float | None = None,
        liveness: PathLike | None = None,
    ) -> Iterator[Row]:
        """Identify people in a live video as they appear.

        Args:
            source: A camera's number or device, a stream's URL, a video file, or "-" for
                standard input.
            only: Yield only the matches of these people.
            threshold: A score in [-1, 1] that replaces the gallery's threshold.
            liveness: An ONNX liveness model; the default is `$FACECLI_LIVENESS`. A face that
                fails the check is never a match, and has the `reason_code` "spoof".

        Returns:
            A row as soon as a track is matched or is found to be unknown, until the source ends.

        Raises:
            ModelError: If `liveness` is empty, missing or not a liveness model.
            EmptyGalleryError: If no person is enrolled.
            FacecliError: If `source` cannot be opened, or a name in `only` is not enrolled.
        """
        validate_arguments(threshold=threshold)
        liveness_detector = load_liveness_detector(convert_to_path_string(liveness))
        snapshot = self._gallery_provider.get_snapshot()
        snapshot.create_policy(threshold)  # raises now if the gallery has no threshold
        selected_names = self._resolve_names(only)
        address = str(source) if isinstance(source, int) else convert_to_path_string(source)
        rows = watch_source(address or "", self._gallery_provider, threshold, liveness_detector)
        return (row for row in rows if not selected_names or row.name in selected_names)

    def detect(
        self,
        photo: ImageInput,
        *,
        crops: PathLike | None = None,
        detector: DetectorName | None = None,
        channels: Channels = "rgb",
    ) -> list[DetectedFace]:
        """Detect and embed the faces in one image. For many images, use `detect_all`.

        The gallery's models are used if it exists, and the default models otherwise.

        Args:
            photo: The image.
            crops: A directory that gets a JPEG of each face.
            detector: Replaces the gallery's detector, or the default one.
            channels: The channel order of an array.

        Returns:
            The faces from left to right. The first is `face=1` in other methods.

        Raises:
            PhotoError: If `photo` cannot be read.
        """
        validate_arguments(detector=detector, channels=channels)
        source = MediaSource.from_input(photo, channels)
        options = DetectionOptions(
            detector=detector, with_embeddings=True, crop_directory=convert_to_path(crops)
        )
        return FaceLister(self._gallery_provider, options).list_faces(source)

    def detect_all(
        self,
        paths: ImageInputs,
        *,
        embeddings: bool = False,
        crops: PathLike | None = None,
        videos: bool = False,
        detector: DetectorName | None = None,
        channels: Channels = "rgb",
    ) -> Iterator[DetectionRow]:
        """Detect the faces in many images and videos, in parallel, as the `detect` command does.

        The gallery's models are used if it exists, and the default models otherwise.

        Args:
            paths: As for `identify`.
            embeddings: Also compute each face's embedding.
            crops: A directory that gets a JPEG of each face, as the result is iterated.
            videos: Also read the videos inside directories.
            detector: Replaces the gallery's detector, or the default one.
            channels: The channel order of arrays.

        Returns:
            In input order, a row for each face or video track, and one for each file that has no
            face or cannot be read.

        Raises:
            FacecliError: If `crops` cannot be written.
        """
        validate_arguments(detector=detector, channels=channels)
        options = DetectionOptions(
            detector=detector, with_embeddings=embeddings, crop_directory=convert_to_path(crops)
        )
        face_lister = FaceLister(self._gallery_provider, options)
        finder = MediaFileFinder(self._session.observer, include_videos=videos)
        sources = self._list_sources("Detecting", ensure_iterable(paths), finder, channels)
        return face_lister.iterate_rows(sources)
