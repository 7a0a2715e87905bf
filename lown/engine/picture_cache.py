"""The pictures that a model encoded last, so that several questions about one encode it once."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from PIL import Image

from lown.models.loaded import LoadedModel
from lown.vision.encoder import EncodedVisual, TokenLayout, VisionEncoder, Visual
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

    @property
    def size_bytes(self) -> int:
        tensors = [self.encoded.embeddings, self.encoded.scores]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)


class PictureCache:
    """A least-recently-used cache of encoded pictures, keyed by the pixels that the encoder sees.

    A request is charged the same FLOPs either way, so its cost does not depend on earlier ones.
    Setting `capacity_bytes` to 0 turns the cache off.
    """

    def __init__(self) -> None:
        self.capacity_bytes = DEFAULT_CAPACITY_BYTES
        self._entries: OrderedDict[object, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in list(self._entries.values()))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def encode(
        self,
        vision: VisionEncoder,
        visual: Visual,
        tiles: Sequence[Image.Image],
        sensitivity: Sensitivity | None,
    ) -> EncodedVisual:
        """Return what `vision.encode` would. The tensors are shared, and must not be changed."""
        if not self.capacity_bytes:
            self.clear()
            return vision.encode(visual, tiles, sensitivity)
        key = (_digest(tiles), visual.layout.tokens, sensitivity is not None)
        entry = self._find(key)
        if entry is not None and entry.layout == visual.layout:
            if sensitivity:
                sensitivity.flops += entry.scoring_flops
            return entry.encoded

        flops_before = sensitivity.flops if sensitivity else 0
        encoded = vision.encode(visual, tiles, sensitivity)
        scoring_flops = sensitivity.flops - flops_before if sensitivity else 0
        self._keep(key, _Entry(visual.layout, encoded, scoring_flops))
        return encoded

    def _find(self, key: object) -> _Entry | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _keep(self, key: object, entry: _Entry) -> None:
        if entry.size_bytes > self.capacity_bytes:
            return
        with self._lock:
            self._entries[key] = entry
            while len(self._entries) > MAX_PICTURES or self.size_bytes > self.capacity_bytes:
                self._entries.popitem(last=False)


_caches: WeakKeyDictionary[VisionEncoder, PictureCache] = WeakKeyDictionary()


def picture_cache(loaded: LoadedModel) -> PictureCache:
    """Return the cache that a model's requests share. It is freed with the vision encoder."""
    return _caches.setdefault(loaded.vision, PictureCache())


def _digest(tiles: Sequence[Image.Image]) -> bytes:
    digest = hashlib.sha256()
    for tile in tiles:
        digest.update(f"{tile.mode}{tile.size}".encode())
        digest.update(tile.tobytes())
    return digest.digest()
