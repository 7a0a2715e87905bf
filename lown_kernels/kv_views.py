"""`KVViews`: zero-copy KV caches in one arena, with the bookkeeping in C++."""

import torch
from torch import Tensor

from lown_kernels import extension
from lown_kernels.arguments import integer
from lown_kernels.errors import BackendError


class KVViews:
    """A FULL and a TEXT-ONLY key-value cache for each live request, in one tensor.

    The two views share nothing: in a bidirectional model, the text's keys in the FULL view depend
    on the image. Asking for a released view raises `ValueError`, as do rows out of bounds; tensors
    already handed out are not protected. Memory starts uninitialised.

    Args:
        layers, kv_heads, head_dim: the model's sizes.
        capacity_tokens: the most rows, over both views of all live requests.
        dtype, device: of the keys and values.

    Example:
        >>> views = KVViews(2, 4, 8, capacity_tokens=100, dtype=torch.float32, device="cpu")
        >>> handle = views.allocate(full_length=60, text_length=20)
        >>> keys, values = views.view(handle, "full", layer=0)
        >>> keys.shape, views.needs_refresh(handle, "full", interval=2)
        (torch.Size([60, 4, 8]), True)
        >>> views.mark_written(handle, "full", 0, 60)  # after a whole forward
        >>> views.needs_refresh(handle, "full", interval=2)
        False
        >>> views.mark_written(handle, "full", 44, 60)  # after a cached step
        >>> views.age(handle, "full"), views.needs_refresh(handle, "full", interval=2)
        (1, True)
        >>> views.release(handle)
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        capacity_tokens: int,
        *,
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> None:
        if extension.native is None:
            raise BackendError(f"a KV cache cannot be used: {extension.problem}")
        shape = (
            integer("layers", layers, 1),
            2,
            integer("capacity_tokens", capacity_tokens, 1),
            integer("kv_heads", kv_heads, 1),
            integer("head_dim", head_dim, 1),
        )
        self._arena = extension.native.KVArena(capacity_tokens)
        self._storage = torch.empty(shape, dtype=dtype, device=device)

    @property
    def storage(self) -> Tensor:
        """The whole arena, as [layers, 2, capacity_tokens, kv_heads, head_dim], keys first."""
        return self._storage

    @property
    def capacity_tokens(self) -> int:
        return self._storage.shape[2]

    @property
    def free_tokens(self) -> int:
        return self._arena.free_tokens()

    def can_allocate(self, full_length: int, text_length: int) -> bool:
        """Return whether one free range holds both views."""
        return self._arena.can_allocate(full_length, text_length)

    def allocate(self, full_length: int, text_length: int) -> int:
        """Reserve both views of a request, all rows unwritten, and return its handle."""
        return self._arena.allocate(full_length, text_length)

    def release(self, handle: int) -> None:
        """Free both views of a request."""
        self._arena.release(handle)

    def grow(self, capacity_tokens: int) -> None:
        """Move to a larger tensor. Each view keeps its span, its contents and its age.

        Both tensors are held during the copy. If memory runs out, nothing changes. `storage` and
        the tensors of views must be asked for again afterwards.
        """
        shape = list(self._storage.shape)
        shape[2] = integer("capacity_tokens", capacity_tokens, self.capacity_tokens + 1)
        larger = self._storage.new_empty(shape)
        for handle in self._arena.handles():
            slots = self._slots(handle)
            larger[:, :, slots] = self._storage[:, :, slots]
        self._storage = larger
        self._arena.grow(capacity_tokens)

    def compact(self) -> None:
        """Move the views to the start of `storage`, so that all free tokens are in one range.

        Each view keeps its contents and its age. Spans and the tensors of views must be asked for
        again afterwards. It takes memory for a copy of one request's views.
        """
        first_free = 0
        for handle in self._arena.handles():
            slots = self._slots(handle)
            if slots.start > first_free:
                # The two places may overlap. Copying first also loses nothing if memory runs out.
                contents = self._storage[:, :, slots].clone()
                self._arena.slide_down(handle)
                self._storage[:, :, self._slots(handle)] = contents
                del contents  # before the next is made
            first_free += slots.stop - slots.start

    def span(self, handle: int, view: str) -> tuple[int, int]:
        """Return the "full" or "text" view's first token in `storage`, and its length."""
        return self._arena.span(handle, view)

    def all_layers(self, handle: int, view: str) -> Tensor:
        """Return a view as [layers, 2, tokens, kv_heads, head_dim], keys first."""
        return self._storage.narrow(2, *self.span(handle, view))

    def view(self, handle: int, view: str, layer: int) -> tuple[Tensor, Tensor]:
        """Return one layer's keys and values, each a contiguous [tokens, kv_heads, head_dim]."""
        both = self.all_layers(handle, view)[integer("layer", layer, 0, len(self._storage) - 1)]
        return both[0], both[1]

    def mark_written(self, handle: int, view: str, start: int = 0, stop: int | None = None) -> None:
        """Record one forward, which wrote these rows in every layer."""
        self._arena.mark_written(handle, view, start, stop)

    def invalidate(self, handle: int, view: str, start: int = 0, stop: int | None = None) -> None:
        """Mark these rows as unwritten."""
        self._arena.invalidate(handle, view, start, stop)

    def age(self, handle: int, view: str, start: int = 0, stop: int | None = None) -> int | None:
        """Return how many forwards ago the oldest of these rows was written.

        Only this view's forwards count. It is `None` if a row is unwritten.
        """
        return self._arena.age(handle, view, start, stop)

    def needs_refresh(
        self, handle: int, view: str, interval: int, start: int = 0, stop: int | None = None
    ) -> bool:
        """Return whether a row is unwritten, or will be `interval` forwards old at the next."""
        return self._arena.needs_refresh(handle, view, interval, start, stop)

    def _slots(self, handle: int) -> slice:
        """Return the tokens of `storage` that hold both of a request's views."""
        start, full_length = self.span(handle, "full")
        _, text_length = self.span(handle, "text")
        return slice(start, start + full_length + text_length)
