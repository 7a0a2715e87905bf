"""`lown.decode`: the loop around someone else's model."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.loop import iterate
from lown.decoding.result import Result
from lown.decoding.settings import make_settings
from lown.decoding.state import State
from lown.decoding.tables import TableSizes
from lown.devices import choose_device
from lown.errors import check_ids, check_integer, explain_out_of_memory
from lown.request import Request, checked_options


class _CallersForward:
    """The caller's function as the loop's `Forward`, for one state's due forward."""

    def __init__(
        self,
        function: Callable[[Tensor, bool], Tensor],
        state: State,
        banned: Sequence[int],
        device: torch.device,
        backend: str | None,
    ) -> None:
        self.backend = backend
        self.sizes = TableSizes.fitting([state])
        self.inputs: transfer.Arrays = {
            "token_ids": state.response,
            "logit_rows": state.candidates,
            "banned": np.array([state.settings.mask_id, *banned], np.int64),
        }
        self._function = function
        self._with_image = state.view == "full"
        self._highest_ban = max(banned, default=-1)
        self._device = device

    def logits(self, uploaded: Mapping[str, Tensor]) -> Tensor:
        length = len(uploaded["token_ids"])
        logits = self._function(uploaded["token_ids"], self._with_image)
        if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != length:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"forward must return logits of shape [{length}, vocab], not {got}")
        if self._highest_ban >= logits.shape[1]:
            raise ValueError(
                f"banned id {self._highest_ban} is outside the {logits.shape[1]} logits"
            )
        if logits.dtype == torch.float64:
            logits = logits.float()
        return logits.to(self._device).index_select(0, uploaded["logit_rows"])

    def run(self, arrays: transfer.Arrays, compute: transfer.Compute) -> np.ndarray:
        return transfer.run_eagerly(arrays, compute, self._device)

    def commit(self) -> None:
        """The caller's model keeps its own records."""


def decode(
    forward: Callable[[Tensor, bool], Tensor],
    *,
    mask_id: int,
    gen_length: int = 128,
    steps: int | None = None,
    block_length: int | None = None,
    banned: Sequence[int] | Tensor | None = None,
    temperature: float = 0.0,
    seed: int | None = None,
    stop: Sequence[Sequence[int]] | None = None,
    draft: Sequence[int] | None = None,
    schedule: str | None = None,
    policy: str = "lown",
    accept: str | None = None,
    parallel: str | None = None,
    repeatable_token: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
) -> Result:
    """Decode with any masked-diffusion model.

    `forward(response_ids, with_image)` takes int64 [gen_length] ids on `device` and returns
    logits [gen_length, vocab]. When `with_image` is false it must leave the visual tokens out and
    keep every other token's position id. The mask token is always banned. The other options are
    those of `Request`, in token ids.

    Example:
        >>> answer = torch.tensor([3, 1, 2])
        >>> def forward(response_ids, with_image):
        ...     return torch.nn.functional.one_hot(answer, 5).float()
        >>> result = decode(forward, mask_id=4, gen_length=3, device="cpu")
        >>> result.tokens, result.cost.full_forwards
        ([3, 1, 2], 1)
    """
    if repeatable_token is not None:
        repeatable_token = check_integer("repeatable_token", repeatable_token, 0)
    request = Request(
        prompt=(),  # the caller's forward holds the prompt
        gen_length=check_integer("gen_length", gen_length, 1),
        steps=steps,
        block_length=block_length,
        temperature=temperature,
        seed=seed,
        stop=stop,
        draft=draft,
        schedule=schedule,
        policy=policy,
        accept=accept,
        parallel=parallel,
    )
    mask_id = check_integer("mask_id", mask_id, 0)
    settings = make_settings(checked_options(request), mask_id, repeatable_token, has_image=True)
    bans = () if banned is None else check_ids("banned", banned)
    device = choose_device(device)
    state = State(settings)
    with torch.no_grad(), explain_out_of_memory("lower gen_length or the image's size"):
        while not state.done:
            iterate([state], _CallersForward(forward, state, bans, device, backend))
    if state.error:
        raise state.error
    return state.result()
