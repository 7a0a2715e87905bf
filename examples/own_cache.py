"""Both KV caches, and their attention, for a decoder of your own: `KVViews` and `attend`."""

import torch
from torch import Tensor

from lown_kernels import KVViews, attend

LAYERS, HEADS, HEAD_DIM = 2, 4, 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def cached_attention(
    views: KVViews, runs: list[tuple[int, str, int]], layer: int, qkv: Tensor
) -> Tensor:
    """One layer's attention for several requests, each in its own view.

    A run is a handle, "full" or "text", and how many of that view's last rows are in this forward.
    `qkv` is [3, rows, heads, head_dim], with the runs end to end.
    """
    spans = torch.tensor([views.span(handle, view) for handle, view, _ in runs])
    starts, lengths = spans.unbind(1)
    rows = [count for _, _, count in runs]
    ends = (starts + lengths).tolist()
    slots = torch.cat([torch.arange(end - n, end) for end, n in zip(ends, rows, strict=True)])
    offsets = torch.tensor([0, *rows]).cumsum(0)

    # A real decoder builds and uploads these four once a forward, and not once a layer.
    slots, offsets, starts, lengths = (t.to(DEVICE) for t in (slots, offsets, starts, lengths))
    views.storage[layer][:, slots] = qkv[1:]
    keys, values = views.storage[layer]
    return attend(qkv[0], keys, values, offsets, starts, lengths, max(rows))


if __name__ == "__main__":
    views = KVViews(LAYERS, HEADS, HEAD_DIM, 700, dtype=torch.float32, device=DEVICE)
    first, second = views.allocate(300, 40), views.allocate(200, 30)
    full, text = torch.randn(3, 330, HEADS, HEAD_DIM, device=DEVICE).split([300, 30], 1)

    # A whole forward fills one request's FULL cache and the other's TEXT-ONLY cache.
    runs = [(first, "full", 300), (second, "text", 30)]
    whole = cached_attention(views, runs, 0, torch.cat([full, text], 1))
    # A cached step then runs only the last 16 rows of each.
    runs = [(first, "full", 16), (second, "text", 16)]
    step = cached_attention(views, runs, 0, torch.cat([full[:, -16:], text[:, -16:]], 1))

    difference = (step - torch.cat([whole[284:300], whole[314:]])).abs().max()
    print(f"{len(step)} rows ran instead of {len(whole)}; they differ by {difference:.1e}")
