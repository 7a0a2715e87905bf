"""A PDF's pages as pictures, drawn by pypdfium2."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

from PIL import Image

from lown.errors import install_advice

SIGNATURE = b"%PDF-"
_PIXELS_PER_POINT = 2  # 144 to the inch, at which small print can be read
_LONGEST_SIDE = 4096  # in pixels. A larger page is drawn at a smaller scale
# PDFium is not thread-safe, even across documents. Each of its objects is also closed under the
# lock, or the garbage collector would close it on any thread.
_pdfium_lock = threading.Lock()


def page_sizes(file: IO[bytes], limit: int | None) -> list[tuple[int, int]]:
    """Return the (width, height) in pixels of the first `limit` pages, without drawing them."""
    with _opened(file) as document:
        sizes = [document.get_page_size(index) for index in range(len(document))[:limit]]
    return [(math.ceil(w * _scale(w, h)), math.ceil(h * _scale(w, h))) for w, h in sizes]


def draw_page(file: IO[bytes], number: int) -> Image.Image:
    """Return a page as a viewer shows it: turned, on white, and with its forms filled in."""
    with _opened(file) as document:
        if number > len(document):
            raise ValueError("the file has no such page")
        with (
            closing(document[number - 1]) as page,
            closing(page.render(scale=_scale(*page.get_size()))) as bitmap,
        ):
            return bitmap.to_pil().convert("RGB")


def _scale(width: float, height: float) -> float:
    longest = _LONGEST_SIDE - 0.5  # since sizes are rounded up
    return min(_PIXELS_PER_POINT, longest / max(width, height, 1))


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[Any]:
    try:
        import pypdfium2
    except ImportError:
        raise ValueError(f"reading a PDF needs pypdfium2: {install_advice('pdf')}") from None
    try:
        with _pdfium_lock, closing(pypdfium2.PdfDocument(file)) as document:
            document.init_forms()
            yield document
    except pypdfium2.PdfiumError as error:
        raise ValueError(f"the PDF is encrypted, cut or damaged: {error}") from error
