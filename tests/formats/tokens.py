"""Small tokenizers of each kind, and walks through an automaton over their tokens."""

import functools
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lown.formats.cache import compiled
from lown.formats.options import format_of
from lown.formats.vocabulary import ModelTokens
from lown.request import Request, checked_options
from lown_kernels.automaton import END_STATE, START_STATE

END, BANNED, SPECIAL, UNKNOWN = range(4)
_RESERVED = ["<end>", "banned", "<special>", "<unk>"]
_PIECES = [*string.printable.strip(), '{"', '":', '",', '"}]}', "red", "yes", "no", "true", "null"]
_SPACED = [*_PIECES, *(f"▁{piece}" for piece in _PIECES), "▁", "▁▁", "a▁b", "é", "\n"]
_LLAMA = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
# "Ã©" is é, and "æĹ" and "¥" are the parts of 日.
_BYTES = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ã©", "æĹ", '¥"', 'Ġ"', "Ġred", "a b"]
KINDS = {
    "byte-level": (decoders.ByteLevel(), [*_BYTES, *_PIECES]),
    "metaspace": (decoders.Metaspace(), _SPACED),
    "llama": (decoders.Sequence(_LLAMA), [*_SPACED, "<0x41>"]),
    "fallback": (
        decoders.Sequence([_LLAMA[0], decoders.ByteFallback(), *_LLAMA[1:]]),
        [*_SPACED, *(f"<0x{byte:02X}>" for byte in range(256))],
    ),
    "wordpiece": (decoders.WordPiece(), [*_PIECES, *(f"##{piece}" for piece in _PIECES), "n't"]),
    "none": (None, _PIECES),
}


def make_tokens(decoder, names):
    vocab = {name: index for index, name in enumerate(dict.fromkeys([*_RESERVED, *names]))}
    tokenizer = Tokenizer(models.WordLevel(vocab, "<unk>"))
    tokenizer.add_special_tokens(["<special>"])
    if decoder is not None:
        tokenizer.decoder = decoder
    return ModelTokens(tokenizer, len(vocab) + 2, end_tokens=(END,), banned=(BANNED,))


@functools.cache
def tokens_of(kind):
    return make_tokens(*KINDS[kind])


def compile_for(tokens, **options):
    return compiled(format_of(checked_options(Request("", **options))), tokens)


def random_answers(automaton, rng, count):
    """Yield accepted answers. Each wanders for a while, and then takes a shortest way to an end."""
    distances = automaton.distances.tolist()
    members = [
        torch.nonzero(automaton.token_classes == token_class)[:, 0].tolist()
        for token_class in range(automaton.num_classes)
    ]
    edges = [{} for _ in distances]
    for source, token_class, target in automaton.edges.T.tolist():
        if target != END_STATE:
            edges[source].setdefault(target, []).append(token_class)
    for _ in range(count):
        state, answer, length = START_STATE, [], rng.choice([0, 5, 20, 80, 200])
        while distances[state] or (edges[state] and len(answer) < length):
            targets = list(edges[state])
            if len(answer) >= length:
                targets = [target for target in targets if distances[target] < distances[state]]
            target = rng.choice(targets)
            answer.append(rng.choice(members[rng.choice(edges[state][target])]))
            state = target
        yield answer
