"""The ids of a family's control tokens in one checkpoint, and the tokens that end its answers."""

from dataclasses import replace

from lown.checkpoints import files
from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.config import config_advice
from lown.errors import check_ids
from lown.models.family import Family
from lown.text.tokenizer import Tokenizer


def resolve_control_tokens(
    checkpoint: Checkpoint, family: Family, tokenizer: Tokenizer | None, embedding_rows: int
) -> tuple[Family, dict[str, int]]:
    """Return the family with the end tokens of this checkpoint, and each control token's id.

    The tokenizer decides the ids. A checkpoint that has none takes those of the family's release.
    """
    ids = dict(family.control_tokens)
    if tokenizer:
        ids = {name: index for name in ids if (index := tokenizer.token_id(name)) is not None}
    ids[family.mask_token] = _mask_id(checkpoint, family, tokenizer, embedding_rows)

    usual_ends = (*family.stops, *family.text_ends_at)
    lacking = [name for name in usual_ends if name not in ids]
    own_end_ids = []
    closing_ids = tokenizer.chat_encoder.closing_ids() if tokenizer else []
    if not any(ids.get(name) in closing_ids for name in usual_ends):
        own_end_ids += closing_ids[:1]  # a fine-tune's template may end a turn in its own way
    if checkpoint.config.overrides.has("eos_token_id") or lacking:
        own_end_ids += _eos_ids(checkpoint, embedding_rows)
    if lacking and len(lacking) == len(usual_ends) and not own_end_ids:
        raise ValueError(
            f"{checkpoint.folder}: the tokenizer lacks {lacking[0]}, which ends an answer, and the "
            "config has no usable eos_token_id, so no answer would end. Give "
            "config={'eos_token_id': ID} (--config eos_token_id=ID), or another `tokenizer`"
        )

    own_ends = []
    names_by_id = {index: name for name, index in ids.items()}
    for index in own_end_ids:
        name = names_by_id.get(index) or (tokenizer and tokenizer.token_name(index)) or str(index)
        ids[name] = index
        own_ends.append(name)
    return _with_ends(family, ids, own_ends), ids


def _with_ends(family: Family, ids: dict[str, int], own_ends: list[str]) -> Family:
    """Return the family without the tokens that have no id, and with the checkpoint's own ends."""

    def present(*names: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in names if name in ids))

    repeatable = family.repeatable
    if repeatable is not None and repeatable not in ids:
        repeatable = own_ends[-1] if own_ends else None
    return replace(
        family,
        stops=present(*family.stops, *own_ends) if family.stops else (),
        text_ends_at=present(*family.text_ends_at, *own_ends) if family.text_ends_at else (),
        banned=tuple(name for name in present(*family.banned) if name not in own_ends),
        hidden_from_text=present(*family.hidden_from_text),
        repeatable=repeatable,
    )


def _mask_id(
    checkpoint: Checkpoint, family: Family, tokenizer: Tokenizer | None, embedding_rows: int
) -> int:
    """Return the `config` option's id; else the tokenizer's, the config's or the release's."""
    config = checkpoint.config
    mask = family.mask_token
    mask_id = config.integer("mask_token_id", family.control_tokens[mask], lowest=0)
    in_tokenizer = tokenizer.token_id(mask) if tokenizer else None
    if in_tokenizer not in (None, mask_id) and not config.overrides.has("mask_token_id"):
        if config.get("mask_token_id") is not None:
            raise ValueError(
                f"{config.where('mask_token_id')} is {mask_id}, but the tokenizer's {mask} is "
                f"{in_tokenizer}. Give the id that the model was trained with, such as "
                f"{config_advice('mask_token_id', in_tokenizer)}"
            )
        assert in_tokenizer is not None
        mask_id = in_tokenizer
    if mask_id >= embedding_rows:
        raise ValueError(
            f"{checkpoint.folder}: the mask id {mask_id} is outside the {embedding_rows} "
            "embeddings; give a folder with its tokenizer.json as tokenizer= (--tokenizer), "
            "or config={'mask_token_id': ID} (--config mask_token_id=ID)"
        )
    return mask_id


def _eos_ids(checkpoint: Checkpoint, embedding_rows: int) -> list[int]:
    """Return the ids that the checkpoint says end an answer, less any outside the vocabulary."""
    config = checkpoint.config
    for folder in reversed(checkpoint.folders):
        path = folder / files.GENERATION_CONFIG
        if files.read_optional_json(path).get("eos_token_id") is not None:
            config = config.under(path)
    stated = config.get("eos_token_id", [])
    where = config.where("eos_token_id")
    highest = embedding_rows - 1 if config.overrides.has("eos_token_id") else 2**63 - 1
    ids = check_ids(where, stated if isinstance(stated, list) else [stated], highest=highest)
    return [index for index in ids if index < embedding_rows]
