"""`lown.load`, and the `Model` that it returns."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from lown.decoding.result import Result, Step
from lown.devices import choose_device, choose_dtype
from lown.engine import fast_paths
from lown.engine.budget import DEFAULT_BATCH_SIZE
from lown.engine.engine import Engine, Event
from lown.engine.graphs import StepGraphs
from lown.engine.loops import run_alone, stream_iterator, stream_list
from lown.engine.prepared import PreparedForward
from lown.errors import INPUT_ERRORS, check_flag, check_integer, explain_out_of_memory
from lown.layers.precisions import check_quantize
from lown.models.identity import digest_of
from lown.models.loaded import LoadedModel
from lown.models.loading import gpu_dtype, open_model
from lown.models.memory import check_weights_fit
from lown.models.options import LoadOptions
from lown.progress import Progress
from lown.request import Prompt, Request
from lown.text.tokenizer import Tokenizer
from lown_kernels import resolve_backend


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
    def banned(self) -> list[int]:
        """The ids that this family's decoder never chooses, for `lown.decode` or `predict`."""
        vocab = self.parts.transformer.config.vocab_size
        return [token for token in self.parts.banned_ids if token < vocab]

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer, with `encode(text)` and `decode(ids)`, or `None` if the model has none."""
        return self.parts.tokenizer

    @property
    def fast_paths(self) -> dict[str, str]:
        """Maps each fused kernel, and "cuda_graphs", to "in use" or to "off: " and the reason."""
        return fast_paths.describe(self.device, self.parts.transformer.kernels, self.graphs)

    def __repr__(self) -> str:
        details = [str(self.dtype), self.backend]
        if self.quantize:
            details.append(self.quantize)
        if self.adapter:
            details.append(f"adapter {self.adapter}")
        return f"<lown.Model {self.name} ({self.family}) on {self.device}, {', '.join(details)}>"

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

    def prepare(self, prompt: Prompt, images: Any = None, **options: Any) -> PreparedForward:
        """Encode a prompt once, for `lown.decode` or a loop of your own.

        Returns `forward(response_ids, with_image)`, which gives logits [gen_length, vocab].
        `options` are the fields of `Request` that shape the input, such as `video`.
        """
        return PreparedForward(self.parts, prompt, images, **options)

    def generate_batch(
        self,
        requests: Iterable[Request],
        batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        max_batch_tokens: int | None = None,
        max_cache_bytes: int | None = None,
        progress: bool = False,
    ) -> list[Result]:
        """Answer many requests, in their order. The first bad one raises; see `generate_stream`.

        `progress` counts the answers on standard error. The other arguments are those of `Engine`.
        """
        check_flag("progress", progress)
        total = len(requests) if isinstance(requests, Sequence) else None
        results = {}
        stream = self.generate_stream(
            requests, batch_size, max_batch_tokens=max_batch_tokens, max_cache_bytes=max_cache_bytes
        )
        # Closing the stream frees the caches at once after an error.
        with closing(stream), Progress(total, enabled=progress) as shown:
            for index, outcome in shown.track(stream):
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
    quantize: str | None = None,
    adapter: str | os.PathLike | None = None,
    image_tokenizer: str | os.PathLike | None = None,
    config: Mapping[str, Any] | None = None,
    ignore_tensors: Sequence[str] | None = None,
    tokenizer: str | os.PathLike | None = None,
    subfolder: str | None = None,
) -> Model:
    """Load LLaDA-V, LaViDa, VidLaDA, Dream-VL or MMaDA.

    Args:
        model: a hub id, a folder, or "demo". An adapter loads on the base model that it names.
        device: by default a GPU if there is one, else the CPU.
        dtype: by default the family's own on a GPU, and float32 on the CPU.
        backend: the kernels' backend. By default the device chooses.
        family: "llada-v", "lavida", "vidlada", "dream-vl" or "mmada". By default told from the
            files.
        compile: compile the transformer's block with `torch.compile`, for long forwards.
        pool_images: halve each side of an image's tiles. By default only LaViDa does, less its
            "lowres" release.
        revision: a branch, tag or commit on the hub.
        cuda_graphs: replay TEXT-ONLY and cached steps as CUDA graphs. By default they are on
            wherever the backend "triton" runs on a GPU.
        quantize: round the language model's layers as they load. "w8a8" and "fp8" also run
            their matmuls in eight bits, for speed. "int8" and "int4" only save memory.
        adapter: a LoRA fine-tune in PEFT's format, as a folder or a hub id, to merge as it loads.
        image_tokenizer: for MMaDA, the folder or hub id of the network that turns a picture into
            token ids. By default the released one.
        config: values that replace those of the checkpoint's config.json.
        ignore_tensors: stored tensors to leave out, by name. `*` matches anything.
        tokenizer: a folder or a hub id with the tokenizer and the chat template to use.
        subfolder: the checkpoint's folder inside `model`.
    """
    options = LoadOptions(
        device=device,
        dtype=dtype,
        backend=backend,
        family=family,
        compile=compile,
        pool_images=pool_images,
        revision=revision,
        cuda_graphs=cuda_graphs,
        quantize=quantize,
        adapter=adapter,
        image_tokenizer=image_tokenizer,
        config=config,
        ignore_tensors=ignore_tensors,
        tokenizer=tokenizer,
        subfolder=subfolder,
    )

    # A typo should not wait for the download.
    device = choose_device(device)
    backend = resolve_backend(backend, device)
    trial_dtype = choose_dtype(dtype, device, torch.bfloat16)
    if quantize is not None:
        check_quantize(quantize, device, trial_dtype)
    if cuda_graphs and (device.type, backend) != ("cuda", "triton"):
        raise ValueError(
            f"cuda_graphs needs the backend 'triton' on a GPU, not {backend!r} on {device}"
        )

    advice = f"{model} does not fit on {device}; use a 16-bit dtype, quantize, or a larger device"
    with explain_out_of_memory(advice):
        blank = open_model(model, options)
        chosen_dtype = choose_dtype(dtype, device, gpu_dtype(blank.family, quantize))
        check_weights_fit(
            os.fspath(model), blank.config, blank.vision, device, chosen_dtype, dtype is None
        )
        # Under fp8 too the tower keeps the family's dtype, since bfloat16 is far coarser there.
        vision_dtype = choose_dtype(dtype, device, blank.family.gpu_dtype)
        blank.download()
        loaded = blank.load(device, chosen_dtype, backend, vision_dtype)
    loaded = replace(loaded, digest=digest_of(blank))
    if compile:
        loaded.transformer.compile_block()
    return Model(os.fspath(model), loaded, revision, cuda_graphs)
