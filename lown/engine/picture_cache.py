"""The pictures that a model encoded last, so that several questions about one encode it once."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from lown.errors import collect_notices, notify
from lown.models.loaded import LoadedModel
from lown.vision.encoder import EncodedVisual, TokenLayout, VisionEncoder, Visual
from lown.vision.pixels import stack_tiles
from lown.vision.pruning import Sensitivity

# Four or five of LLaDA-V's pictures in 16 bits, or one video of 64 frames.
DEFAULT_CAPACITY_BYTES = 128 * 2**20
MAX_PICTURES = 16


@dataclass(frozen=True)
class _Entry:
    """One encoded image or video."""

    layout: TokenLayout
    encoded: EncodedVisual
    scoring_flops: int  # what its ZOO-Prune scores cost
    notices: list[str]

    @property
    def size_bytes(self) -> int:
        tensors = [self.encoded.embeddings, self.encoded.scores]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)


@dataclass
class Picture:
    """An image or a video, ready for the engine's thread: as tiles, or encoded already."""

    key: Hashable | None = None  # `None` while the cache is off
    # Held here, since the cache may drop it before the request's turn comes.
    entry: _Entry | None = None
    tiles: np.ndarray | None = None
    notices: list[str] = field(default_factory=list)  # what its reading had to say
    reading: threading.Lock = field(default_factory=threading.Lock)


class PictureCache:
    """A least-recently-used cache of encoded pictures, keyed by their sources and their resizing.

    A request is charged the same FLOPs either way, so its cost does not depend on earlier ones.
    Setting `capacity_bytes` to 0 turns the cache off.
    """

    def __init__(self) -> None:
        self.capacity_bytes = DEFAULT_CAPACITY_BYTES
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        # Requests that wait with the same picture share one reading of it.
        self._waiting: WeakValueDictionary[Hashable, Picture] = WeakValueDictionary()
        self._lock = threading.Lock()

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in list(self._entries.values()))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._waiting.clear()

    def read(self, visual: Visual, is_scored: bool) -> Picture:
        """Return a visual's picture, which is decoded only if it is new. Any thread may call it."""
        if not self.capacity_bytes:
            return _with_tiles(Picture(), visual)
        if visual.identify is None:
            picture = _with_tiles(Picture(), visual)
            picture.key = (_digest(picture), visual.layout.tokens, is_scored)
            return picture

        key = (visual.identify(), is_scored)
        if entry := self._find(key, visual):
            for notice in entry.notices:
                notify(notice)
            return Picture(key, entry)
        with self._lock:
            picture = self._waiting.setdefault(key, Picture(key))
        return _with_tiles(picture, visual)

    def encode(
        self,
        vision: VisionEncoder,
        visual: Visual,
        picture: Picture,
        sensitivity: Sensitivity | None,
    ) -> EncodedVisual:
        """Return what `vision.encode` would. The tensors are shared, and must not be changed."""
        if not self.capacity_bytes:
            self.clear()
        if entry := picture.entry or self._find(picture.key, visual):
            if sensitivity:
                sensitivity.flops += entry.scoring_flops
            return entry.encoded

        assert picture.tiles is not None
        flops_before = sensitivity.flops if sensitivity else 0
        encoded = vision.encode(visual, picture.tiles, sensitivity)
        scoring_flops = sensitivity.flops - flops_before if sensitivity else 0
        self._keep(picture.key, _Entry(visual.layout, encoded, scoring_flops, picture.notices))
        return encoded

    def _find(self, key: Hashable | None, visual: Visual) -> _Entry | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or entry.layout != visual.layout:
                return None
            self._entries.move_to_end(key)
            return entry

    def _keep(self, key: Hashable | None, entry: _Entry) -> None:
        if key is None or entry.size_bytes > self.capacity_bytes:
            return
        with self._lock:
            self._entries[key] = entry
            while len(self._entries) > MAX_PICTURES or self.size_bytes > self.capacity_bytes:
                self._entries.popitem(last=False)


_caches: WeakKeyDictionary[VisionEncoder, PictureCache] = WeakKeyDictionary()


def picture_cache(loaded: LoadedModel) -> PictureCache:
    """Return the cache that a model's requests share. It is freed with the vision encoder."""
    return _caches.setdefault(loaded.vision, PictureCache())


def _with_tiles(picture: Picture, visual: Visual) -> Picture:
    """Read a picture's tiles, unless another request has. Each request gets the notices."""
    with picture.reading:
        if picture.tiles is None:
            with collect_notices() as notices:
                picture.tiles = stack_tiles(visual.read_tiles())
            picture.notices = notices
    for notice in picture.notices:
        notify(notice)
    return picture


def _digest(picture: Picture) -> Hashable:
    assert picture.tiles is not None
    return picture.tiles.shape, hashlib.sha256(picture.tiles.data).digest()
