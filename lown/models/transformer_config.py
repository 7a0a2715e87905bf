"""The language model's sizes: from the tensors where those tell, and else from config.json."""

from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.config import Config, config_advice
from lown.layers.transformer import TransformerConfig
from lown.models.family import Family

_PLAIN_POSITIONS = "only unscaled rotary positions are supported"


def tie_head(checkpoint: Checkpoint, family: Family) -> None:
    """Read the head from the embedding, if the config says that the two are one tensor."""
    head = f"{family.tensors.head}.weight"
    key = family.tied_head_key
    if checkpoint.config.flag(key, False):
        checkpoint.tie(head, f"{family.tensors.embedding}.weight")
    elif head not in checkpoint.shapes:
        checkpoint.problems.add(
            f"{checkpoint.folder}: tensor {head} is missing; if the model's head is its "
            f"embedding, give {config_advice(key, True)}"
        )
        checkpoint.tie(head, f"{family.tensors.embedding}.weight")  # so that the rest is checked


def read_transformer_config(
    checkpoint: Checkpoint, family: Family, max_positions: int
) -> TransformerConfig:
    config = checkpoint.config
    keys = family.config_keys
    names = family.tensors
    config.require(family.supported_config)
    _refuse_scaled_positions(config)

    layers = config.integer(keys.num_layers)
    hidden_size = config.integer(keys.hidden_size)
    heads = config.integer(keys.num_heads)
    num_kv_heads = config.integer(keys.num_kv_heads, heads)
    if hidden_size % (2 * heads) or heads % num_kv_heads:
        raise ValueError(
            f"{config.where(keys.num_heads)}: {heads} heads and {num_kv_heads} key-value heads "
            f"do not fit a hidden size of {hidden_size}"
        )
    # The last layer must be stored, so that a wild count is refused before any layer is built.
    checkpoint.shape(f"{names.in_block(layers - 1, 'ffn_norm')[0]}.weight", 1)

    rotate_in_float32 = family.rotate_in_float32
    if key := family.rotate_in_float32_key:
        rotate_in_float32 = config.flag(key, rotate_in_float32)
    return TransformerConfig(
        num_layers=layers,
        hidden_size=hidden_size,
        num_heads=heads,
        num_kv_heads=num_kv_heads,
        intermediate_size=config.integer(keys.intermediate_size),
        vocab_size=checkpoint.shape(f"{names.head}.weight", 2)[0],
        embedding_rows=checkpoint.shape(f"{names.embedding}.weight", 2)[0],
        rope_theta=config.number(config.choose_key("rope_theta", "rope_parameters.rope_theta")),
        norm_eps=config.number("rms_norm_eps"),
        max_positions=max_positions,
        rotate_in_float32=rotate_in_float32,
        qkv_bias=family.qkv_bias,
    )


def _refuse_scaled_positions(config: Config) -> None:
    """Refuse rope_scaling, which transformers 5 saves inside rope_parameters."""
    scaling = config.get("rope_scaling")
    is_default = isinstance(scaling, dict) and "default" in map(scaling.get, ("rope_type", "type"))
    if scaling and not is_default:
        config.refuse("rope_scaling", _PLAIN_POSITIONS, instead=None)
    kind = config.choose_key("rope_parameters.rope_type", "rope_parameters.type")
    if config.get(kind, "default") != "default":
        config.refuse(kind, _PLAIN_POSITIONS, instead="default")
    config.require({"partial_rotary_factor": 1, "rope_parameters.partial_rotary_factor": 1})
