"""`lown.load`, and the `Model` that it returns."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from lown.decoding.result import Result, Step
from lown.devices import choose_device, choose_dtype
from lown.engine import fast_paths
from lown.engine.engine import Engine, Event
from lown.engine.graphs import StepGraphs
from lown.engine.loops import run_alone, stream_iterator, stream_list
from lown.engine.scheduler import DEFAULT_BATCH_SIZE
from lown.errors import INPUT_ERRORS, check_flag, check_integer, explain_out_of_memory
from lown.models.loaded import LoadedModel
from lown.models.loading import load_weights, open_checkpoint
from lown.request import Prompt, Request
from lown.text.tokenizer import Tokenizer
from lown_kernels.backends import resolve_backend

DEMO_CHECKPOINT = Path(__file__).parent / "demo" / "checkpoint"
LOAD_OPTIONS = (
    "device",
    "dtype",
    "backend",
    "family",
    "compile",
    "pool_images",
    "revision",
    "cuda_graphs",
    "image_tokenizer",
)
# These choose how the work is done, and not what the answers are.
SPEED_OPTIONS = ("backend", "compile", "cuda_graphs")


class Model:
    """A loaded model. It holds no decoding state, so threads may share it."""

    def __init__(
        self,
        name: str,
        parts: LoadedModel,
        revision: str | None = None,
        cuda_graphs: bool | None = None,
    ) -> None:
        self.name = name
        self.revision = revision
        self.parts = parts
        can_replay = fast_paths.graphs_problem(parts.device, parts.transformer.kernels) is None
        self.graphs = StepGraphs(parts.device) if can_replay and cuda_graphs is not False else None

    @property
    def family(self) -> str:
        return self.parts.family.name

    @property
    def device(self) -> torch.device:
        return self.parts.device

    @property
    def dtype(self) -> torch.dtype:
        return self.parts.dtype

    @property
    def quantize(self) -> str | None:
        """The precision of the language model's layers, or `None` if they are in `dtype`."""
        return self.parts.quantize

    @property
    def adapter(self) -> str | None:
        """A digest of the merged adapter's content, the same wherever its folder is; or `None`."""
        return self.parts.adapter

    @property
    def image_tokenizer(self) -> str | None:
        """The checkpoint that turns pictures into token ids, in a family that has one."""
        return self.parts.image_tokenizer

    @property
    def backend(self) -> str:
        return self.parts.backend

    @property
    def mask_id(self) -> int:
        return self.parts.mask_id

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Has `encode(text)` and `decode(ids)`. `None` if the checkpoint has no tokenizer.json."""
        return self.parts.tokenizer

    @property
    def fast_paths(self) -> dict[str, str]:
        """For each fused kernel and for "cuda_graphs": "in use", or "off: " and the reason."""
        return fast_paths.describe(self.device, self.parts.transformer.kernels, self.graphs)

    def __repr__(self) -> str:
        return (
            f"<lown.Model {self.name} ({self.family}) on {self.device}, {self.dtype}, "
            f"{self.backend}>"
        )

    def generate(
        self,
        prompt: Prompt,
        images: Any = None,
        *,
        on_step: Callable[[list[int], list[Step]], None] | None = None,
        **options: Any,
    ) -> Result:
        """Answer one request; `options` are the fields of `Request`.

        After each step, `on_step` gets the response up to any stop, masks included, and the trace.
        Both are copies, which it may keep or change.
        """
        trace: list[Step] = []

        def report(event: Event) -> None:
            if on_step and event.step and event.response is not None:
                trace.append(event.step)
                on_step(event.response, [step.copy() for step in trace])

        return run_alone(Engine(self, batch_size=1), Request(prompt, images, **options), report)

    def generate_batch(
        self,
        requests: Iterable[Request],
        batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        max_batch_tokens: int | None = None,
        max_cache_bytes: int | None = None,
    ) -> list[Result]:
        """Answer many requests, in their order. The first bad one raises; see `generate_stream`.

        The other arguments are those of `Engine`.
        """
        results = {}
        stream = self.generate_stream(
            requests, batch_size, max_batch_tokens=max_batch_tokens, max_cache_bytes=max_cache_bytes
        )
        with closing(stream):  # which frees the caches at once after an error
            for index, outcome in stream:
                if isinstance(outcome, INPUT_ERRORS):
                    kind = type(outcome) if isinstance(outcome, OSError) else ValueError
                    raise kind(f"request {index}: {outcome}") from outcome
                if isinstance(outcome, Exception):
                    raise outcome
                results[index] = outcome
        return [results[index] for index in range(len(results))]

    def generate_stream(
        self,
        requests: Iterable[Request],
        batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        max_batch_tokens: int | None = None,
        max_cache_bytes: int | None = None,
    ) -> Generator[tuple[int, Result | Exception], None, None]:
        """Yield each request's index with its result, or its error, as it finishes.

        A list is checked whole before any request runs, so refusals come first. Any other iterable
        is read two batches ahead, and may be endless.
        """
        batch_size = check_integer("batch_size", batch_size, 1)
        if not isinstance(requests, Sequence):
            engine = Engine(self, batch_size, max_batch_tokens, max_cache_bytes)
            return stream_iterator(engine, requests, ahead=2 * batch_size)
        # An engine reserves cache for a whole batch, which a short list would never use.
        batch_size = min(batch_size, max(len(requests), 1))
        return stream_list(Engine(self, batch_size, max_batch_tokens, max_cache_bytes), requests)


def load(
    model: str | os.PathLike,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    backend: str | None = None,
    *,
    family: str | None = None,
    compile: bool = False,
    pool_images: bool | None = None,
    revision: str | None = None,
    cuda_graphs: bool | None = None,
    image_tokenizer: str | os.PathLike | None = None,
) -> Model:
    """Load LLaDA-V, LaViDa or VidLaDA.

    Args:
        model: a hub id, a folder, or "demo".
        device: by default a GPU if there is one, else the CPU.
        dtype: by default the family's own on a GPU, and float32 on the CPU.
        backend: the kernels' backend. By default the device chooses.
        family: "llada-v", "lavida" or "vidlada". By default told from the files.
        compile: compile the transformer's block with `torch.compile`, for long forwards.
        pool_images: halve each side of an image's tiles. By default only LaViDa does, less its
            "lowres" release.
        revision: a branch, tag or commit on the hub.
        cuda_graphs: replay TEXT-ONLY and cached steps as CUDA graphs. By default they are on
            wherever the backend "triton" runs on a GPU.
        image_tokenizer: for MMaDA, the folder or hub id of the network that turns a picture into
            token ids. By default the released one.
    """
    # A typo should not wait for the download.
    device = choose_device(device)
    backend = resolve_backend(backend, device)
    choose_dtype(dtype, device, torch.float32)
    check_flag("compile", compile)
    if pool_images is not None:
        check_flag("pool_images", pool_images)
    asks_for_graphs = cuda_graphs is not None and check_flag("cuda_graphs", cuda_graphs)
    if asks_for_graphs and (device.type, backend) != ("cuda", "triton"):
        raise ValueError(
            f"cuda_graphs needs the backend 'triton' on a GPU, not {backend!r} on {device}"
        )

    source = DEMO_CHECKPOINT if model == "demo" else model
    advice = f"{model} does not fit on {device}; use a 16-bit dtype or a larger device"
    with explain_out_of_memory(advice):
        checkpoint, its_family = open_checkpoint(source, revision, family)
        dtype = choose_dtype(dtype, device, its_family.gpu_dtype)
        parts = load_weights(
            checkpoint, its_family, device, dtype, backend, pool_images, image_tokenizer
        )
    if compile:
        parts.transformer.compile_block()
    return Model(os.fspath(model), parts, revision, cuda_graphs)
