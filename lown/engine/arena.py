"""The one owner of an engine's KV memory: it sizes it, grows it, lends it and gives it back."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from lown.devices import free_bytes
from lown.engine.graphs import StepGraphs
from lown.errors import is_out_of_memory
from lown.models.loaded import LoadedModel
from lown_kernels import KVViews, next_power_of_2

_DEFAULT_HOST_BYTES = 4 * 2**30
# Each growth copies the live caches, and their graphs are captured again, so it should be rare.
_MIN_GROWTH = 1.5
# The graphs of cached steps point into one tensor. So a tensor up to this size outlives its
# engine, and the model's next engine takes it over, with those graphs.
MAX_IDLE_BYTES = 4 * 2**30
_idle_views: WeakKeyDictionary[StepGraphs, KVViews] = WeakKeyDictionary()
# With graphs, slot 0 belongs to no request. Padding rows write their keys to it.
_PADDING_SLOT = 0


def bytes_per_token(loaded: LoadedModel) -> int:
    return loaded.transformer.config.cached_values_per_token * loaded.dtype.itemsize


class Arena:
    """One tensor for the caches of an engine's live requests, which grows within a budget.

    It holds no memory until `make_room` is called. That call may move every cache, and replace the
    tensor, so neither a slot nor the tensor may be kept from one step to the next.

    Args:
        max_bytes: the budget. By default it is half of what a GPU has free, or 4 GiB on a CPU,
            and a request that is alone may exceed it.
        graphs: the model's CUDA graphs, if it uses them.
    """

    def __init__(
        self, loaded: LoadedModel, max_bytes: int | None = None, graphs: StepGraphs | None = None
    ) -> None:
        self._loaded = loaded
        self._max_bytes = max_bytes
        self._graphs = graphs
        self._bytes_per_token = bytes_per_token(loaded)
        self._num_padding_slots = 1 if graphs else 0
        self._views: KVViews | None = None
        self._max_tokens = 0  # the budget, which is worked out whenever the arena starts empty
        self._can_move = True  # false once the device has lacked the memory to move the caches

    @property
    def views(self) -> KVViews:
        assert self._views is not None
        return self._views

    @property
    def storage(self) -> Tensor:
        return self.views.storage

    @property
    def padding_slot(self) -> int | None:
        return _PADDING_SLOT if self._num_padding_slots else None

    @property
    def capacity(self) -> int:
        """The number of tokens that requests can use now."""
        return self._views.capacity_tokens - self._num_padding_slots if self._views else 0

    @property
    def used_tokens(self) -> int:
        return self.capacity - self._views.free_tokens if self._views else 0

    @property
    def reserved_bytes(self) -> int:
        return self.capacity * self._bytes_per_token

    def has_free_range(self, num_tokens: int) -> bool:
        """Return whether that many tokens fit in one range, with no cache moved."""
        return self._views is not None and self._views.can_allocate(num_tokens, 0)

    def lend(self, num_tokens: int) -> int:
        """Return the first slot of a free range, which the caller may use for one pass."""
        handle = self.views.allocate(num_tokens, 0)
        first_slot, _ = self.views.span(handle, "full")
        self.views.release(handle)
        return first_slot

    def can_make_room(self, num_tokens: int) -> bool:
        """Return whether the budget has room for that many tokens beside the live caches."""
        if self.used_tokens == 0 or self.has_free_range(num_tokens):
            return True
        max_tokens = max(self._max_tokens, self.capacity)
        return self._can_move and self.used_tokens + num_tokens <= max_tokens

    def make_room(self, num_tokens: int, batch_tokens: int) -> bool:
        """Provide a free range of `num_tokens`, for which `can_make_room` is true.

        If that takes a new tensor, it is sized for `batch_tokens`, within the budget. Returns false
        if the device lacks the memory to move the live caches: the request must then wait.
        """
        if self.used_tokens == 0:
            self._start_empty(num_tokens, batch_tokens)
        if self.has_free_range(num_tokens):
            return True
        needed = self.used_tokens + num_tokens
        try:
            if needed > self.capacity:
                wanted = max(batch_tokens, int(self.capacity * _MIN_GROWTH))
                _reserve_the_most(self._grow, self._capacities_to_try(needed, wanted))
            if not self.has_free_range(num_tokens):
                self.views.compact()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._can_move = False
            return False
        return True

    def reserve_exactly(self, num_tokens: int) -> None:
        """Give an empty arena room for one request, and no more."""
        self._views = None
        self._create(num_tokens)

    def put_away(self) -> None:
        """Give up an empty arena's tensor. It is kept for the next engine if graphs can use it."""
        views, self._views = self._views, None
        if self._graphs is None:
            return
        if self._graphs.problem:
            _idle_views.pop(self._graphs, None)
        elif views and views.storage.nbytes <= MAX_IDLE_BYTES:
            _idle_views[self._graphs] = views

    def free_unused_memory(self) -> None:
        if self.used_tokens == 0:
            self._views = None
        if self._graphs:
            _idle_views.pop(self._graphs, None)

    def _start_empty(self, needed: int, wanted: int) -> None:
        """Work out the budget anew, and keep the tensor at hand if it will do, or replace it."""
        if self._views is None and self._graphs:
            self._views = _idle_views.pop(self._graphs, None)
        max_bytes = self._max_bytes or self._default_max_bytes()
        self._max_tokens = max(max_bytes // self._bytes_per_token, needed)
        self._can_move = True
        is_far_too_small = self.capacity * _MIN_GROWTH < min(wanted, self._max_tokens)
        is_over_budget = self._max_bytes is not None and self.reserved_bytes > self._max_bytes
        if self.capacity < needed or is_far_too_small or is_over_budget:
            self._views = None  # its memory may be needed
            _reserve_the_most(self._create, self._capacities_to_try(needed, wanted))

    def _default_max_bytes(self) -> int:
        device = self._loaded.device
        free = free_bytes(device) if device.type == "cuda" else None
        return _DEFAULT_HOST_BYTES if free is None else (free + self.reserved_bytes) // 2

    def _capacities_to_try(self, needed: int, wanted: int) -> list[int]:
        """Return the wanted capacity within the budget, and its halves down to the needed one."""
        capacity = max(min(wanted, self._max_tokens), needed)
        # A tensor that will be kept is rounded up, so that the next call's request fits it too.
        rounded = next_power_of_2(capacity + self._num_padding_slots)
        will_be_kept = self._graphs and rounded * self._bytes_per_token <= MAX_IDLE_BYTES
        if will_be_kept and rounded <= self._max_tokens:
            capacity = rounded - self._num_padding_slots
        capacities = [capacity]
        while capacities[-1] > needed:
            capacities.append(max(capacities[-1] // 2, needed))
        return capacities

    def _create(self, capacity: int) -> None:
        loaded = self._loaded
        config = loaded.transformer.config
        views = KVViews(
            config.num_layers,
            config.num_kv_heads,
            config.head_dim,
            capacity + self._num_padding_slots,
            dtype=loaded.dtype,
            device=loaded.device,
        )
        if self._num_padding_slots:
            views.allocate(self._num_padding_slots, 0)  # the first range, which never moves
        self._views = views

    def _grow(self, capacity: int) -> None:
        self.views.grow(capacity + self._num_padding_slots)


def _reserve_the_most(reserve: Callable[[int], None], capacities: Sequence[int]) -> None:
    """Try each capacity in turn, until the device has the memory for one."""
    for capacity in capacities[:-1]:
        try:
            reserve(capacity)
            return
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
    reserve(capacities[-1])
