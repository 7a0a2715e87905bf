"""`Model.prepare`: a model and one prompt, as a function from a response to its logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lown.decoding.lengths import MAX_GEN_LENGTH
from lown.decoding.policies import View
from lown.engine.planning import make_plan
from lown.engine.runner import decoding_mode
from lown.engine.single_forward import SingleForwards
from lown.errors import check_ids, explain_out_of_memory
from lown.models.loaded import LoadedModel
from lown.request import INPUT_OPTIONS, Prompt, Request, check_option_name

# The fields of a request that shape the model's input. The others belong to the caller's loop.
_INPUT_FIELDS = ("video", *INPUT_OPTIONS)
_WHAT_TO_LOWER = "use a shorter response, or fewer or smaller images"


class PreparedForward:
    """Holds a prompt with its images encoded. It keeps nothing from one call to the next."""

    def __init__(self, loaded: LoadedModel, prompt: Prompt, images: Any, **options: Any) -> None:
        for name in options:
            if check_option_name(name) not in _INPUT_FIELDS:
                raise ValueError(
                    f"{name} is an option of the loop: give it to lown.decode. prepare takes "
                    f"{', '.join(_INPUT_FIELDS)}"
                )
        # Positions are laid out for the longest response, so that a call may bring any length.
        request = Request(
            prompt, images, gen_length=MAX_GEN_LENGTH, block_length=MAX_GEN_LENGTH, **options
        )
        plan = make_plan(loaded, request)
        self._loaded = loaded
        with decoding_mode(loaded), explain_out_of_memory(_WHAT_TO_LOWER):
            self._forwards = SingleForwards(loaded, plan, has_cache=False)

    def __call__(self, response_ids: Tensor | Sequence[int], with_image: bool) -> Tensor:
        """Return logits [gen_length, vocab] for ids [gen_length], with or without the image."""
        loaded = self._loaded
        highest_id = loaded.transformer.config.embedding_rows - 1
        response = check_ids("response_ids", response_ids, highest=highest_id)
        if not 1 <= len(response) <= MAX_GEN_LENGTH:
            raise ValueError(
                f"response_ids must hold 1 to {MAX_GEN_LENGTH} ids, not {len(response)}"
            )

        view: View = "full" if with_image else "text"
        every_position = np.arange(len(response))
        with decoding_mode(loaded), explain_out_of_memory(_WHAT_TO_LOWER):
            logits = self._forwards.logits(view, np.array(response, np.int64), every_position)
        return logits.clone()  # an ordinary tensor, which the caller may change in place
