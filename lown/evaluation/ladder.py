"""The settings that `tune` tries by default."""

from collections.abc import Sequence

from lown.evaluation.samples import Sample
from lown.request import lengths_of

_PARALLEL = "parallel=factor:1"
_PREFIX_CACHE = "cache=prefix"
# Fast-dLLM's own block length, and then one for shorter answers.
_BLOCK_LENGTHS = (32, 16)


def default_ladder(samples: Sequence[Sample], default_length: int) -> list[str]:
    """Return settings that try fewer steps, LOWN, the parallel rule and the caches."""
    ladder = ["baseline,steps=T/2", "baseline,steps=T/4"]
    ladder += ["lown,accept=all", "lown", "lown,steps=T/2"]
    additions = [_PARALLEL, _PREFIX_CACHE, f"{_PREFIX_CACHE},{_PARALLEL}"]
    if dual_cache := _dual_cache(samples, default_length):
        additions += [dual_cache, f"{dual_cache},{_PARALLEL}"]
    for addition in additions:
        ladder += [f"baseline,{addition}", f"lown,{addition}"]
    return ladder


def _dual_cache(samples: Sequence[Sample], default_length: int) -> str | None:
    """Return the dual cache's options, or None. With one block it would equal the prefix cache."""
    if any(sample.request.block_length for sample in samples):
        return "cache=dual"
    lengths = {lengths_of(sample.request, default_length).gen_length for sample in samples}
    for block_length in _BLOCK_LENGTHS:
        if all(length > block_length and length % block_length == 0 for length in lengths):
            return f"cache=dual,block_length={block_length}"
    return None
