"""What the families built on LLaDA share: its control tokens, its chat format and its name."""

from lown.checkpoints.checkpoint import Checkpoint
from lown.text.chat import ChatFormat
from lown.vision.siglip import PROJECTOR, TOWER

START_OF_TEXT = "<|startoftext|>"
END_OF_TEXT = "<|endoftext|>"
MASK = "<|mdm_mask|>"
START_HEADER = "<|start_header_id|>"
END_HEADER = "<|end_header_id|>"
END_OF_TURN = "<|eot_id|>"
END_OF_HOLE = "<|reserved_token_1|>"
HOLE_PADDING = "<|reserved_token_2|>"
# The tokens that every chat needs. The other two serve only to fill holes in a draft.
CHAT_TOKENS = (START_OF_TEXT, END_OF_TEXT, MASK, START_HEADER, END_HEADER, END_OF_TURN)

# Their ids in the released tokenizers, for a checkpoint that comes without one.
RELEASED_IDS = {
    START_OF_TEXT: 126080,
    END_OF_TEXT: 126081,
    END_OF_HOLE: 126085,
    HOLE_PADDING: 126086,
    MASK: 126336,
    START_HEADER: 126346,
    END_HEADER: 126347,
    END_OF_TURN: 126348,
}

CHAT = ChatFormat(
    # The last newlines are an expression, since Jinja would drop one.
    template=(
        "<|startoftext|>{% for turn in messages %}"
        "<|start_header_id|>{{ turn['role'] }}<|end_header_id|>\n\n{{ turn['content'] }}<|eot_id|>"
        "{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}"
    ),
    system_message=(
        "You are a helpful language and vision assistant. You are able to understand the visual "
        "content that the user provides, and assist the user with a variety of tasks using natural "
        "language."
    ),
    between_visuals=" ",
    after_visuals="\n",
    drops_separators=True,
)

UNSUPPORTED_MODEL_TYPES = {
    "dream": (
        "LaViDa-Dream is not supported, since it shifts its logits and decodes by other rules; use "
        "the LLaDA-based jacklishufan/lavida-llada-v1.0-instruct"
    )
}


def has_model_type(model_type: str) -> bool:
    return model_type == "" or ("llada" in model_type and "dream" not in model_type)


def refuse_lookalikes(checkpoint: Checkpoint) -> None:
    # LaViDa-Dream shares LLaDA-V's tensor names, but has Qwen's biases and vocabulary.
    embedding_rows = (checkpoint.shapes.get("model.embed_tokens.weight") or (0,))[0]
    if embedding_rows > 150_000 and "model.layers.0.self_attn.q_proj.bias" in checkpoint.shapes:
        raise ValueError(f"{checkpoint.folder}: {UNSUPPORTED_MODEL_TYPES['dream']}")
    if not any(name.startswith((TOWER, PROJECTOR)) for name in checkpoint.shapes):
        raise ValueError(
            f"{checkpoint.folder}: unknown model family (it has no vision tower and no "
            "projector); use a vision-language checkpoint, such as GSAI-ML/LLaDA-V"
        )
