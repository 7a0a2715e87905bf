"""How pixels become tiles, and the tiles' features become a run of visual tokens."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from lown.vision.images import bands
from lown.vision.resizing import resize

# A strip longer than this is shrunk before it is padded: its square would take gigabytes.
_LONGEST_PADDED_STRIP = 4096


@dataclass(frozen=True)
class Layout:
    """Whole tiles' tokens, then a map of features with a separator after each row."""

    side: int  # tokens along a tile's side, after any pooling
    whole_tiles: int = 0
    grid: tuple[int, int] = (0, 0)  # the map's tiles, as (rows, columns)
    margins: tuple[int, int] = (0, 0)  # rows and columns of padding on each side of the map
    size: tuple[int, int] = (0, 0)  # the final map

    @property
    def tiles(self) -> int:
        return self.whole_tiles + math.prod(self.grid)

    @property
    def tokens(self) -> int:
        rows, columns = self.size
        return self.whole_tiles * self.side**2 + rows * (columns + 1)

    def is_patch(self) -> np.ndarray:
        """Return a mask of the tokens, which is false at each row separator."""
        mask = np.ones(self.tokens, bool)
        mask[self.whole_tiles * self.side**2 + self.size[1] :: self.size[1] + 1] = False
        return mask

    def pool(self, features: Tensor) -> Tensor:
        """Return features [tiles, patches, width] resampled to [tiles, side, side, width]."""
        side = math.isqrt(features.shape[1])
        return _resample(features.unflatten(1, (side, side)), (self.side, self.side))

    def arrange(self, pooled: Tensor, separator: Tensor) -> Tensor:
        """Return the pooled tiles as the model's run of tokens, [tokens, width]."""
        whole = pooled[: self.whole_tiles].flatten(0, 2)
        rows, columns = self.size
        if rows == 0:
            return whole
        if columns == 0:
            return torch.cat([whole, separator.expand(rows, -1)])
        joined = pooled[self.whole_tiles :].unflatten(0, self.grid).transpose(1, 2)
        joined = joined.flatten(0, 1).flatten(1, 2)
        top, left = self.margins
        unpadded = joined[top : joined.shape[0] - top, left : joined.shape[1] - left]
        lines = torch.cat(
            [_resample(unpadded[None], (rows, columns))[0], separator.expand(rows, 1, -1)], 1
        )
        return torch.cat([whole, lines.flatten(0, 1)])


def _resample(maps: Tensor, size: tuple[int, int]) -> Tensor:
    if maps.shape[1:3] == size:
        return maps
    return interpolate(maps.permute(0, 3, 1, 2), size, mode="bilinear").permute(0, 2, 3, 1)


@dataclass(frozen=True)
class Tiling:
    """A model's image geometry. The order of the float arithmetic is the models' own."""

    tile_size: int
    side: int  # patches along a tile's side
    pinpoints: tuple[tuple[int, int], ...]  # the canvases on offer, as (width, height)
    max_map_tiles: int | None  # the map is shrunk to about this many tiles' tokens
    pool_images: bool
    single_image_mode: str = "anyres"  # several images are padded, unless a request says otherwise
    is_flat: bool = False  # the tiles' tokens go end to end, with no cropping and no separator
    pad_colour: tuple[int, ...] = (127, 127, 127)

    @property
    def pooled_side(self) -> int:
        return math.ceil(self.side / 2)

    def padded_layout(self) -> Layout:
        """Return the layout of an image that is one tile."""
        if self.pool_images and self.single_image_mode != "anyres":
            # A model that was trained on single tiles saw them pooled, and then one separator.
            return Layout(self.pooled_side, whole_tiles=1, size=(0 if self.is_flat else 1, 0))
        return Layout(self.side, whole_tiles=1)

    def video_layout(self, frames: int) -> Layout:
        """Return the layout of a video, whose pooled frames are stacked as one tall map."""
        side = self.pooled_side
        if self.is_flat:
            return Layout(side, whole_tiles=frames)
        return Layout(side, grid=(frames, 1), size=(frames * side, side))

    def anyres_layout(self, width: int, height: int) -> Layout:
        """Return the layout of an image of this size: an overview, and the unpadded map."""
        side = self.pooled_side if self.pool_images else self.side
        canvas_width, canvas_height = self._canvas(width, height)
        grid = (canvas_height // self.tile_size, canvas_width // self.tile_size)
        if self.is_flat:
            return Layout(side, whole_tiles=1 + math.prod(grid))
        rows, columns = grid[0] * side, grid[1] * side
        if width / height > columns / rows:
            margins = ((rows - int(height * (columns / width))) // 2, 0)
        else:
            margins = (0, (columns - int(width * (rows / height))) // 2)
        rows, columns = rows - 2 * margins[0], columns - 2 * margins[1]
        if self.max_map_tiles:
            excess = math.sqrt(rows * columns / (self.max_map_tiles * side**2))
            if excess > 1.1:
                rows, columns = int(rows // excess), int(columns // excess)
        return Layout(side, 1, grid, margins, (rows, columns))

    def squash(self, image: Image.Image) -> Image.Image:
        """Return the image resized to one tile, whatever its proportions."""
        return image.resize((self.tile_size, self.tile_size), Image.Resampling.BICUBIC)

    def padded_tiles(self, image: Image.Image) -> list[Image.Image]:
        """Return the one tile of an image that is padded to a square."""
        side = max(image.size)
        if side > max(_LONGEST_PADDED_STRIP, 4 * min(image.size)):
            width, height = (math.ceil(n * _LONGEST_PADDED_STRIP / side) for n in image.size)
            image = image.resize((width, height), Image.Resampling.BICUBIC)
            side = max(width, height)
        return [self.squash(self._padded_and_narrowed(image, side))]

    def _padded_and_narrowed(self, image: Image.Image, side: int) -> Image.Image:
        """Return the image padded to a square, with each row resized to the width of a tile.

        Pillow resizes rows first, and then columns. So doing the rows here, a band at a time, gives
        the same tile as resizing the whole square, which can be many times the image's size.
        """
        narrowed = Image.new("RGB", (self.tile_size, side), self.pad_colour)
        first_row = (side - image.height) // 2
        for top, band in bands(image):
            padded = _centred(band, (side, band.height), self.pad_colour)
            rows = padded.resize((self.tile_size, band.height), Image.Resampling.BICUBIC)
            narrowed.paste(rows, (0, first_row + top))
        return narrowed

    def anyres_tiles(self, image: Image.Image) -> list[Image.Image]:
        """Return an overview of the image, and then the tiles of its canvas, row by row."""
        width, height = self._canvas(*image.size)
        if width / image.width < height / image.height:
            fitted = (width, min(math.ceil(image.height * (width / image.width)), height))
        else:
            fitted = (min(math.ceil(image.width * (height / image.height)), width), height)
        image.load()  # two threads must not both start to decode it
        # Each resize reads every pixel, and Pillow lets other threads run meanwhile.
        with ThreadPoolExecutor(1, "lown-resizer") as resizer:
            overview = resizer.submit(self.squash, image)
            resized = resize(image, fitted)
        # It lies in the middle of a black canvas, and a crop is black beyond its edges.
        left, top = (width - resized.width) // 2, (height - resized.height) // 2
        step = self.tile_size
        tiles = [
            resized.crop((x, y, x + step, y + step))
            for y in range(-top, height - top, step)
            for x in range(-left, width - left, step)
        ]
        return [overview.result(), *tiles]

    def _canvas(self, width: int, height: int) -> tuple[int, int]:
        """Return the canvas that keeps the most pixels, then wastes the fewest, then is first."""

        def merit(canvas: tuple[int, int]) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            useful = min(int(width * scale) * int(height * scale), width * height)
            return useful, useful - canvas[0] * canvas[1]

        if not self.pinpoints:
            raise ValueError("this checkpoint has no image_grid_pinpoints: use image_mode 'pad'")
        return max(self.pinpoints, key=merit)


def _centred(image: Image.Image, size: tuple[int, int], colour: tuple[int, ...]) -> Image.Image:
    canvas = Image.new("RGB", size, colour)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas
