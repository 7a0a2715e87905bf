"""A format for answers: a deterministic automaton over tokens, as tensors."""

import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lown_kernels.arguments import INTEGERS, check_shape, check_tensor, integer

MAX_STATES = 4096
MAX_CLASSES = 4096
MAX_EDGES = 2**18  # pairs of a state and a class
MAX_ID = 2**24 - 1  # of a token, or of a state as it is given

END_STATE = 0  # an end token leads here, and here any token may follow
START_STATE = 1


class Automaton:
    """The token sequences that an answer may be, in the form that `predict_constrained` reads.

    Tokens that act alike in every state form a class, and the edges are kept by class. States
    that lie on no accepted path are dropped, and the others are numbered anew: the end state is 0
    and the start is 1. Limits: 4,096 states, 4,096 classes and 262,144 edges by class.

    Args:
        sources, tokens, targets: 1-D integer tensors on the CPU, with one entry for each edge.
            A state has at most one edge for a token. States are any numbers below 2**24.
        start: the state before the first token.
        accepting: the states in which an answer may end.
        end_tokens: the tokens that end an answer. They are never part of one, so any edges that
            are given for them are dropped.
        vocab_size: the width of the model's logits.
        banned: tokens whose edges are dropped too.

    Attributes:
        token_classes: int16 [vocab_size]. The largest class is 0.
        edges: int16 [3, edges]: the sources, classes and targets, sorted by source and class.
        distances: int16 [states], the fewest tokens from each state to an accepting one.
        is_forced: bool [states], true where only one token may come next, or only an end token.

    Example:
        >>> sources, tokens, targets = torch.tensor([[0, 0, 1], [2, 3, 4], [1, 1, 2]])
        >>> automaton = Automaton(
        ...     sources, tokens, targets, start=0, accepting=[2], end_tokens=[0], vocab_size=5
        ... )
        >>> automaton.shortest, automaton.accepts([3, 4]), automaton.accepts([3])
        (2, True, False)
    """

    def __init__(
        self,
        sources: Tensor,
        tokens: Tensor,
        targets: Tensor,
        *,
        start: int,
        accepting: Iterable[int],
        end_tokens: Iterable[int],
        vocab_size: int,
        banned: Iterable[int] = (),
    ) -> None:
        self.vocab_size = integer("vocab_size", vocab_size, 1, MAX_ID + 1)
        start = integer("start", start, 0, MAX_ID)
        final_states = _ids("accepting", accepting, MAX_ID)
        banned_ids = _ids("banned", banned, vocab_size - 1)
        ends = set(_ids("end_tokens", end_tokens, vocab_size - 1)) - set(banned_ids)
        if not ends:
            raise ValueError("end_tokens must hold a token that is not banned")
        self.end_tokens = tuple(sorted(ends))
        _check_edges(sources, tokens, targets, vocab_size)

        with torch.device("cpu"):
            is_text = torch.ones(vocab_size, dtype=torch.bool)
            is_text[[*ends, *banned_ids]] = False
            edges = _kept((sources, tokens, targets), is_text[tokens])
            edges, self.distances = _live_part(edges, start, final_states)
            self.token_classes = _group(edges, self.end_tokens, vocab_size)
            self.edges = _edges_by_class(edges, self.token_classes, self.distances, self.end_tokens)
            self.is_forced = _count_choices(self.edges, self.token_classes, self.end_tokens) == 1
        self.num_states = len(self.distances)
        self.num_classes = int(self.token_classes.max()) + 1
        self.num_edges = self.edges.shape[1]

    def __repr__(self) -> str:
        sizes = f"{self.num_states} states, {self.num_classes} classes, {self.num_edges} edges"
        return f"<Automaton: {sizes}>"

    @property
    def shortest(self) -> int:
        """The number of tokens in the shortest answer, which needs no end token."""
        return int(self.distances[START_STATE])

    def walk(self, tokens: Sequence[int]) -> int | None:
        """Return the state after these tokens, or `None` if no answer starts with them."""
        if not all(0 <= token < self.vocab_size for token in tokens):
            return None
        state = START_STATE
        for token_class in self.token_classes[list(tokens)].tolist():
            if (state, token_class) not in self._targets:
                return None
            state = self._targets[state, token_class]
        return state

    def accepts(self, tokens: Sequence[int]) -> bool:
        """Return whether the tokens are a whole answer. An end token and any more may follow it."""
        state = self.walk(tokens)
        return state is not None and int(self.distances[state]) == 0

    @functools.cached_property
    def _targets(self) -> dict[tuple[int, int], int]:
        sources, classes, targets = self.edges.tolist()
        return dict(zip(zip(sources, classes, strict=True), targets, strict=True))


_Edges = tuple[Tensor, ...]  # the sources, the tokens and the targets


def _ids(name: str, ids: Iterable[int], highest: int) -> list[int]:
    return [integer(f"each of {name}", value, 0, highest) for value in ids]


def _check_edges(sources: Tensor, tokens: Tensor, targets: Tensor, vocab_size: int) -> None:
    for name, ids, highest in (
        ("sources", sources, MAX_ID),
        ("tokens", tokens, vocab_size - 1),
        ("targets", targets, MAX_ID),
    ):
        check_tensor(name, ids, INTEGERS)
        if not ids.is_cpu:
            raise ValueError(f"{name} must be on the CPU, not on {ids.device}")
        check_shape(name, ids, [sources.numel()])
        if len(ids):
            _ids(name, map(int, ids.aminmax()), highest)


def _check_limit(count: int, things: str, limit: int) -> None:
    if count > limit:
        raise ValueError(f"the automaton has at least {count:,} {things}; the limit is {limit:,}")


def _kept(edges: _Edges, is_kept: Tensor) -> _Edges:
    if is_kept.all():
        return edges
    indices = is_kept.nonzero()[:, 0]
    return tuple(column.index_select(0, indices) for column in edges)


def _steps_from(origins: Iterable[int], links: Iterable[Sequence[int]]) -> dict[int, int]:
    """Return the fewest links from any origin to each state that can be reached."""
    neighbours = defaultdict(list)
    for state, neighbour in links:
        neighbours[state].append(neighbour)
    steps = dict.fromkeys(origins, 0)
    queue = deque(steps)
    while queue:
        state = queue.popleft()
        for neighbour in neighbours[state]:
            if neighbour not in steps:
                steps[neighbour] = steps[state] + 1
                queue.append(neighbour)
    return steps


def _live_part(edges: _Edges, start: int, accepting: list[int]) -> tuple[_Edges, Tensor]:
    """Return the edges that lie on accepted paths, with states numbered anew, and the distances."""
    sources, tokens, targets = edges
    # Millions of edges link a few thousand pairs of states. Counting finds those with no sort.
    named = torch.cat([sources, targets, torch.tensor([start], dtype=sources.dtype)])
    is_named = torch.bincount(named) > 0
    state_ids = is_named.nonzero()[:, 0]
    _check_limit(len(state_ids) + 1, "states", MAX_STATES)
    ranks = (is_named.cumsum(0) - 1).int()
    is_linked = torch.zeros(len(state_ids), len(state_ids), dtype=torch.bool)
    is_linked[ranks.index_select(0, sources), ranks.index_select(0, targets)] = True
    _check_limit(int(is_linked.count_nonzero()), "edges", MAX_EDGES)
    links = state_ids[is_linked.nonzero()]

    to_accepting = _steps_from(accepting, links.flip(1).tolist())
    if start not in to_accepting:
        raise ValueError("the automaton accepts no answer")
    live = [state for state in _steps_from([start], links.tolist()) if state in to_accepting]
    numbers = torch.full_like(ranks, -1)
    numbers[live] = torch.arange(START_STATE, START_STATE + len(live), dtype=torch.int32)
    sources = numbers.index_select(0, sources)
    targets = numbers.index_select(0, targets)
    distances = torch.tensor([0, *(to_accepting[state] for state in live)], dtype=torch.int16)
    return _kept((sources, tokens, targets), torch.minimum(sources, targets) >= 0), distances


def _group(edges: _Edges, end_tokens: Sequence[int], vocab_size: int) -> Tensor:
    """Return each token's class, by a 64-bit hash of the set of its edges."""
    sources, tokens, targets = edges
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(-(2**63), 2**63 - 1, (2, MAX_STATES), generator=generator) | 1
    edge_hashes = keys[0].index_select(0, sources) * keys[1].index_select(0, targets)
    hashes = torch.zeros(vocab_size, dtype=torch.int64).scatter_add_(0, tokens.long(), edge_hashes)
    hashes[list(end_tokens)] = keys[0, END_STATE]
    _, classes, sizes = hashes.unique(return_inverse=True, return_counts=True)
    _check_limit(len(sizes), "classes of tokens", MAX_CLASSES)
    rank_by_size = sizes.argsort(descending=True, stable=True).argsort()
    return rank_by_size[classes].short()


def _edges_by_class(
    edges: _Edges, token_classes: Tensor, distances: Tensor, end_tokens: Sequence[int]
) -> Tensor:
    """Return int16 [3, edges], with the edges into the end state and inside it."""
    sources, tokens, targets = edges
    class_sizes = torch.bincount(token_classes)
    table = torch.full((len(distances), len(class_sizes)), -1, dtype=torch.int16)
    table[sources, token_classes.int().index_select(0, tokens)] = targets.short()
    # Each cell stands for one edge of each token in its class. An edge beyond those is a second.
    if (table >= 0).sum(0) @ class_sizes != len(tokens):
        raise ValueError("a state has two edges for one token; the automaton must be deterministic")

    table[distances == 0, int(token_classes[end_tokens[0]])] = END_STATE
    table[END_STATE] = END_STATE
    has_edge = table >= 0
    _check_limit(int(has_edge.count_nonzero()), "edges", MAX_EDGES)
    return torch.cat([has_edge.nonzero().T.short(), table[has_edge][None]])


def _count_choices(edges: Tensor, token_classes: Tensor, end_tokens: Sequence[int]) -> Tensor:
    """Return how many tokens each state takes, with all the end tokens as one."""
    sources, classes, _ = edges.long()
    class_sizes = torch.bincount(token_classes)
    class_sizes[int(token_classes[end_tokens[0]])] = 1
    return torch.bincount(sources, class_sizes[classes].double())
