"""The sampling noise that every backend draws.

Token t takes word t % 4 of Philox4x32-10 (Salmon et al., 2011), with the seed as key and
(t // 4, 0, offset's low word, offset's high word) as counter. The word's top 23 bits, plus a half,
make a float32 strictly inside (0, 1).
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(counter: list[Tensor], key: list[Tensor]) -> list[Tensor]:
    """Return four random words for a counter of four and a key of two. An int64 holds each."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # may wrap, which keeps the 64 bits
        c0, c2 = ((p1 >> 32) ^ c1 ^ k0) & _WORD, ((p0 >> 32) ^ c3 ^ k1) & _WORD
        c1, c3 = p1 & _WORD, p0 & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def gumbel(seed: Tensor, offset: Tensor, vocab: int) -> Tensor:
    """Return float32 [rows, vocab] noise for int64 [rows, 1] seeds and offsets."""
    groups = torch.arange((vocab + 3) // 4, device=seed.device).expand(len(seed), -1)
    counter = [groups, torch.zeros_like(groups), offset & _WORD, (offset >> 32) & _WORD]
    words = torch.stack(philox(counter, [seed & _WORD, (seed >> 32) & _WORD]), -1)
    uniform = ((words.flatten(1)[:, :vocab] >> 9).float() + 0.5) * 2.0**-23
    return -torch.log(-torch.log(uniform))
