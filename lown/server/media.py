"""Checking a client's image or video from its header. A client's string is never a path."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from lown.errors import INPUT_ERRORS, OutOfMemoryError, install_advice
from lown.server.errors import ApiError, bad_media
from lown.text.messages import Media
from lown.vision.animation import is_animation
from lown.vision.images import opened_image
from lown.vision.payloads import decode_data_uri

# FFmpeg's formats that hold their own frames. Others, such as playlists, name further files.
_VIDEO_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf"


def check_image(part: Media, download: bytes | None, max_pixels: int) -> tuple[bytes, int]:
    """Return an image's bytes and its number of pixels, without decoding it."""
    with naming_errors(part):
        data = decode_data_uri(part.source) if download is None else download
        return data, _checked_pixels(part, data, max_pixels)


@contextmanager
def video_file() -> Iterator[Path]:
    """Yield a path for a client's video, in a folder of its own that is removed afterwards."""
    with TemporaryDirectory(prefix="lown-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "video")
        try:
            yield path
        finally:
            # If the client has left, a thread may still be decoding. An empty file ends that.
            with suppress(OSError), path.open("r+b") as file:
                file.truncate()


def save_video(part: Media, download: bytes | None, path: Path, max_pixels: int) -> None:
    """Write a video to `path`, and check its format and the size of its frames."""
    with naming_errors(part):
        data = decode_data_uri(part.source) if download is None else download
    try:
        path.write_bytes(data)
    except OSError as error:
        raise ApiError(503, f"the server cannot store the video ({error.strerror})") from None
    with naming_errors(part, path):
        if is_animation(path):
            _checked_pixels(part, path, max_pixels)
        elif _frame_pixels(path) > max_pixels:
            raise _too_large(part, max_pixels)


@contextmanager
def naming_errors(part: Media, path: Path | None = None) -> Iterator[None]:
    """Turn an error about an image or a video into one that names its field, and no file."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except INPUT_ERRORS as error:
        raise bad_media(part, without_path(str(error), path)) from None


def without_path(message: str, path: Path | None) -> str:
    """Return a message with the name of the video's temporary file taken out."""
    return message.replace(str(path), "the video") if path else message


def _checked_pixels(part: Media, source: bytes | Path, max_pixels: int) -> int:
    try:
        with opened_image(source) as (image, _):
            num_pixels = image.width * image.height
    except ValueError as error:
        if isinstance(error.__cause__, Image.DecompressionBombError):
            raise _too_large(part, max_pixels) from None
        raise
    if num_pixels > max_pixels:
        raise _too_large(part, max_pixels)
    return num_pixels


def _frame_pixels(path: Path) -> int:
    """Return the number of pixels in a video's largest stream."""
    try:
        import av
    except ImportError:
        raise ValueError(f"this server cannot read video; {install_advice('video')}") from None
    only_frames = {"format_whitelist": _VIDEO_FORMATS, "protocol_whitelist": "file"}
    # Before version 19, a title that is not UTF-8 would make the whole file unreadable.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(f"file:{path}", container_options=only_frames, **lenient) as container:
            codecs = [stream.codec_context for stream in container.streams.video]
            return max((codec.width * codec.height for codec in codecs if codec), default=0)
    except av.FFmpegError:
        raise ValueError(
            "not a video in a usual format, such as MP4 or WebM, or a cut one"
        ) from None


def _too_large(part: Media, max_pixels: int) -> ApiError:
    problem = f"the {part.kind} is over this server's limit of {max_pixels:,} pixels; resize it"
    return bad_media(part, problem)
