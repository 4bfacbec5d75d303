"""Opening cameras, network streams and pipes, without revealing credentials."""

import errno
import re
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import av
from av.container import InputContainer
from av.device import enumerate_input_devices

from facecli.errors import PhotoError
from facecli.media.video.decoder import CONTAINER_FORMATS, VideoDecoder

STREAM_FORMATS = (
    f"{CONTAINER_FORMATS},live_flv,rtsp,mpjpeg,mjpeg,jpeg_pipe,h264,hevc,nut,yuv4mpegpipe"
)
PROTOCOLS_BY_SCHEME = {
    "http": "http,tcp",
    "https": "https,tls,tcp",
    "rtsp": "rtsp,rtp,udp,tcp",
    "rtsps": "rtsps,rtp,udp,tls,tcp",
    "rtmp": "rtmp,tcp",
    "tcp": "tcp",
    "udp": "udp",
}
TLS_SCHEMES = ("https", "rtsps")
REAL_TIME_SCHEMES = ("rtsp", "rtsps", "rtmp", "udp")
# Some servers send nothing before a keyframe, and cameras space keyframes up to 12 s apart.
OPEN_TIMEOUT_SECONDS = 15
READ_TIMEOUT_SECONDS = 5
# By default FFmpeg reads up to 1 MB to detect a format, and then analyzes 5 s of the stream.
FAST_PROBE_OPTIONS = {"formatprobesize": "8192", "analyzeduration": "300000", "fpsprobesize": "0"}
FULL_PROBE_OPTIONS = {"analyzeduration": str(OPEN_TIMEOUT_SECONDS * av.time_base)}

_URL_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_PATH_SECRET = re.compile(r"(pass(word|wd)?|pwd|token|auth|secret|key)=[^/&;]*", re.IGNORECASE)


def redact_url(source: str) -> str:
    """Return a URL without its user, password, query and fragment. Other text is unchanged."""
    if not (scheme_match := _URL_SCHEME.match(source)):
        return source
    try:
        url = urlsplit(source)
        _ = url.port
    except ValueError:
        return f"{scheme_match[0]}***"
    # An unescaped /, ? or # in a password ends the authority early, before its @.
    # An @ in a query value is unambiguous only if no colon, and so no password, precedes it.
    has_misplaced_at_sign = "@" in url.path + url.fragment + url.query.partition("=")[0]
    may_contain_password = ":" in source[scheme_match.end() :].rpartition("@")[0]
    if has_misplaced_at_sign or ("@" in url.query and may_contain_password):
        return f"{scheme_match[0]}***"
    return scheme_match[0] + url.netloc.rpartition("@")[2] + _PATH_SECRET.sub(r"\1=***", url.path)


@dataclass(frozen=True)
class StreamSource:
    """The FFmpeg input for a live source.

    Attributes:
        url: FFmpeg's name for the input. It may contain credentials.
        scheme: The lowercase URL scheme of a network stream.
        device_format: The libavdevice format of a camera.
        options: Protocol and demuxer options.
    """

    url: str = field(repr=False)
    scheme: str | None = None
    device_format: str | None = None
    options: dict[str, str] = field(default_factory=dict)

    @property
    def is_pipe(self) -> bool:
        return not (self.scheme or self.device_format)

    @property
    def is_real_time(self) -> bool:
        """False if the source may be a recording that arrives faster than it plays."""
        return bool(self.device_format) or self.scheme in REAL_TIME_SCHEMES

    @contextmanager
    def open_decoder(self) -> Iterator[VideoDecoder]:
        """Connect to the source.

        Raises:
            PhotoError: It cannot be opened. The message contains no part of `url`.
        """
        try:
            container = self._open_container()
        except av.FFmpegError as error:
            raise PhotoError(self._describe_error(error)) from None
        with container:
            yield VideoDecoder(container, use_frame_threads=False)

    def _open_container(self) -> InputContainer:
        timeout = (OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS) if self.scheme else None

        def open_with(probe_options: dict[str, str]) -> InputContainer:
            options = self.options | probe_options
            return av.open(
                self.url, "r", self.device_format, container_options=options, timeout=timeout
            )

        container = open_with(FAST_PROBE_OPTIONS)
        if container.streams.video or not self.scheme:
            return container
        container.close()  # only audio has arrived: the video stream starts at its next keyframe
        return open_with(FULL_PROBE_OPTIONS)

    def _describe_error(self, error: av.FFmpegError) -> str:
        cause = str(error.strerror).lower()
        match error:
            case _ if self.device_format:
                return f"the camera cannot be opened ({cause})"
            case av.HTTPUnauthorizedError() | av.HTTPForbiddenError():
                return "the server rejected the user name or password"
            case av.HTTPNotFoundError():
                return "the server has no stream at this path"
            case av.ExitError() | TimeoutError():
                return f"no video arrived within {OPEN_TIMEOUT_SECONDS} s"
            case _ if self.scheme in TLS_SCHEMES and error.errno == errno.EIO:
                return (
                    "the TLS connection failed; check that the server's certificate names this "
                    "host, and set SSL_CERT_FILE to the certificate if it is self-signed"
                )
        return f"it cannot be opened as a video stream ({cause})"


def parse_stream_source(source: str) -> StreamSource | None:
    """Parse a camera index or device, a URL, a named pipe, or "-" for standard input.

    Returns:
        None if `source` is a regular file, a directory or a missing path.

    Raises:
        PhotoError: The URL's scheme is unsupported, or there is no camera with that index.
    """
    if source.isdecimal():
        return find_camera(int(source))
    options = {"format_whitelist": STREAM_FORMATS}
    if scheme_match := _URL_SCHEME.match(source):
        scheme = scheme_match[1].lower()
        url = scheme + source[len(scheme) :]
        return StreamSource(url, scheme, options=options | _get_protocol_options(scheme))
    if source == "-":
        return StreamSource("pipe:0", options=options | {"protocol_whitelist": "pipe"})
    path = Path(source)
    if str(path.resolve()).startswith("/dev/video"):  # also by way of /dev/v4l/by-id
        return StreamSource(source, device_format="v4l2")
    if not path.exists() or path.is_file() or path.is_dir():
        return None
    return StreamSource(f"file:{path.absolute()}", options=options | {"protocol_whitelist": "file"})


def _get_protocol_options(scheme: str) -> dict[str, str]:
    if scheme not in PROTOCOLS_BY_SCHEME:
        schemes = ", ".join(PROTOCOLS_BY_SCHEME)
        raise PhotoError(f"the URL scheme {scheme} is not one of {schemes}")
    options = {"protocol_whitelist": PROTOCOLS_BY_SCHEME[scheme]}
    if scheme.startswith("rtsp"):
        options |= {"rtsp_transport": "tcp", "allowed_media_types": "video"}
    if scheme.startswith("http"):
        options["max_redirects"] = "0"
    if scheme in TLS_SCHEMES:
        options["tls_verify"] = "1"
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
    return options


def find_camera(index: int, platform: str = sys.platform) -> StreamSource:
    """Return the camera at `index` for a `sys.platform` value."""
    if platform == "darwin":
        # AVFoundation needs an exact rate, and most cameras lack FFmpeg's default of 29.97.
        options = {"framerate": "30"}
        return StreamSource(f"{index}:none", device_format="avfoundation", options=options)
    if platform != "win32":
        return StreamSource(f"/dev/video{index}", device_format="v4l2")
    try:
        devices = enumerate_input_devices("dshow")
    except av.FFmpegError:
        devices = []
    cameras = [device for device in devices if "video" in device.media_types]
    if index >= len(cameras):
        raise PhotoError(f"there is no camera {index} among the {len(cameras)} connected")
    return StreamSource(f"video={cameras[index].name}", device_format="dshow")
