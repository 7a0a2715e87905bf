"""How much an engine may run at once."""

from dataclasses import dataclass, replace

from lown.engine.arena import bytes_per_token
from lown.engine.planning import Plan
from lown.errors import check_integer
from lown.models.loaded import LoadedModel

DEFAULT_BATCH_SIZE = 8
DEFAULT_BATCH_TOKENS = 32768


@dataclass(frozen=True)
class Budget:
    """Limits on the live requests together. A default never refuses a request that is alone."""

    batch_size: int = DEFAULT_BATCH_SIZE
    max_batch_tokens: int | None = None
    max_cache_bytes: int | None = None

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size, 1)
        for name in ("max_batch_tokens", "max_cache_bytes"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)

    def refuse_if_too_large(self, loaded: LoadedModel, plan: Plan) -> None:
        if self.max_batch_tokens and plan.full_length > self.max_batch_tokens:
            raise ValueError(
                f"the request has {plan.full_length} tokens: raise max_batch_tokens from "
                f"{self.max_batch_tokens}"
            )
        needed = sum(plan.cache_lengths) * bytes_per_token(loaded)
        if self.max_cache_bytes and needed > self.max_cache_bytes:
            raise ValueError(
                f"the request's cache takes {needed} bytes: raise max_cache_bytes from "
                f"{self.max_cache_bytes}"
            )

    def with_growth_limited(self, loaded: LoadedModel, plan: Plan) -> Plan:
        """Return the plan with its `max_tokens` lowered to what could run alone."""
        settings = plan.settings
        spare_tokens = settings.max_tokens
        if self.max_batch_tokens:
            spare_tokens = min(spare_tokens, self.max_batch_tokens - plan.full_length)
        num_cached_views = sum(length > 0 for length in plan.cache_lengths)
        if self.max_cache_bytes and num_cached_views:
            spare_rows = self.max_cache_bytes // bytes_per_token(loaded) - sum(plan.cache_lengths)
            spare_tokens = min(spare_tokens, spare_rows // num_cached_views)
        num_additions = max(spare_tokens, 0) // settings.gen_length
        longest = (1 + num_additions) * settings.gen_length
        if longest >= settings.max_tokens:
            return plan
        return replace(plan, settings=replace(settings, max_tokens=longest))
