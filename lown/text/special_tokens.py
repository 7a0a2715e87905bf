"""LLaDA's control tokens, which all three families share."""

PLACEHOLDER = -200  # stands in token ids for an image or a video; it is no token

START_OF_TEXT = "<|startoftext|>"
END_OF_TEXT = "<|endoftext|>"
MASK = "<|mdm_mask|>"
START_HEADER = "<|start_header_id|>"
END_HEADER = "<|end_header_id|>"
END_OF_TURN = "<|eot_id|>"
END_OF_HOLE = "<|reserved_token_1|>"
HOLE_PADDING = "<|reserved_token_2|>"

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
