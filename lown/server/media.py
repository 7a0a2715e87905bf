"""Checking a client's image or video from its header. A client's string is never a path."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from lown.errors import INPUT_ERRORS, OutOfMemoryError
from lown.server.errors import ApiError, bad_media
from lown.text.messages import Media
from lown.vision.animation import is_animation
from lown.vision.images import opened_image, page_sizes
from lown.vision.payloads import decode_data_uri
from lown.vision.sampling import MAX_FRAMES
from lown.vision.video import frame_pixels

# FFmpeg's formats that hold their own frames. Others, such as playlists, name further files.
_VIDEO_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf"
# Reading an animation takes up to six copies of a frame, and two may be read at once.
_MAX_ANIMATION_PIXELS = 2**24


def read_bytes(part: Media, download: bytes | None) -> bytes:
    """Return the file that a part holds, or that was downloaded for it."""
    with naming_errors(part):
        return decode_data_uri(part.source) if download is None else download


def check_image(part: Media, data: bytes, max_pixels: int) -> int:
    """Return the number of pixels in an image, or in its largest page, without decoding it."""
    with naming_errors(part):
        return _checked_pixels(part, data, max_pixels, max_pages=MAX_FRAMES + 1)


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
    data = read_bytes(part, download)
    try:
        path.write_bytes(data)
    except OSError as error:
        raise ApiError(503, f"the server cannot store the video ({error.strerror})") from None
    with naming_errors(part, path):
        if is_animation(path):
            _checked_pixels(part, path, min(max_pixels, _MAX_ANIMATION_PIXELS))
        elif frame_pixels(path, _VIDEO_FORMATS) > max_pixels:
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


def _checked_pixels(
    part: Media, source: bytes | Path, max_pixels: int, max_pages: int | None = None
) -> int:
    try:
        sizes = page_sizes(source, max_pages)
        if not sizes:
            with opened_image(source) as (image, _):
                sizes = [image.size]
    except ValueError as error:
        if isinstance(error.__cause__, Image.DecompressionBombError):
            raise _too_large(part, max_pixels) from None
        raise
    num_pixels = max(width * height for width, height in sizes)
    if num_pixels > max_pixels:
        raise _too_large(part, max_pixels)
    return num_pixels


def _too_large(part: Media, max_pixels: int) -> ApiError:
    problem = f"the {part.kind} is over this server's limit of {max_pixels:,} pixels; resize it"
    return bad_media(part, problem)
