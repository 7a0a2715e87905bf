"""From a checkpoint's name to its family and its weights, with no remote code."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.files import CONFIG, INDEX, read_json_object
from lown.checkpoints.hub import Repository
from lown.checkpoints.opening import CheckpointOpener
from lown.decoding.settings import MAX_GEN_LENGTH
from lown.errors import check_choice
from lown.layers.precisions import quiet_torchao
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.dream_vl import DREAM_VL
from lown.models.family import Family
from lown.models.lavida import LAVIDA
from lown.models.llada_v import LLADA_V
from lown.models.loaded import LoadedModel
from lown.models.mmada import MMADA
from lown.models.options import LoadOptions, Location
from lown.models.vidlada import VIDLADA
from lown.models.warm_up import preparing_kernels
from lown.text.tokenizer import Tokenizer

# The first that recognises a checkpoint takes it.
FAMILIES = {family.name: family for family in (DREAM_VL, MMADA, LAVIDA, VIDLADA, LLADA_V)}
MAX_PROMPT_TOKENS = 2**17
DEMO_CHECKPOINT = Path(__file__).parents[1] / "demo" / "checkpoint"
NAMED_FOLDERS = {"demo": DEMO_CHECKPOINT}


def open_model(model: str | os.PathLike, options: LoadOptions) -> "BlankModel":
    """Find a checkpoint, tell its family and check it. No shard is downloaded yet."""
    if options.family is not None:
        check_choice("family", options.family, FAMILIES)

    def candidates(folder: Path) -> list[Family]:
        if options.family:
            return [FAMILIES[options.family]]
        config = read_json_object(folder / CONFIG) | dict(options.config or {})
        return _families_by_model_type(folder, config)

    opener = CheckpointOpener(
        candidates, NAMED_FOLDERS, options.config, options.ignore_tensors or ()
    )
    checkpoint = opener.open(model, options.revision, options.subfolder, options.adapter)
    for family in candidates(checkpoint.folder):
        if options.family or family.recognises(checkpoint, checkpoint.name):
            if family.refuse_lookalikes:
                family.refuse_lookalikes(checkpoint)
            return BlankModel(checkpoint, family, options)
    raise _unknown_family(checkpoint.folder, "its tensors have other names")


def _families_by_model_type(folder: Path, config: Mapping[str, object]) -> list[Family]:
    """Tensor names are not enough: causal models store the same tensors under the same names."""
    model_type = str(config.get("model_type") or "").lower()
    candidates = [family for family in FAMILIES.values() if family.has_model_type(model_type)]
    if candidates:
        return candidates
    for family in FAMILIES.values():
        for word, reason in family.unsupported_model_types.items():
            if word in model_type:
                raise ValueError(f"{folder}: {reason}")
    raise _unknown_family(folder, f"its model_type is {model_type!r}")


def _unknown_family(folder: Path, cause: str) -> ValueError:
    return ValueError(
        f"{folder}: unknown model family ({cause}); if it is one of {', '.join(FAMILIES)}, "
        "say which with the `family` option"
    )


class BlankModel:
    """A checkpoint's model with every tensor's name and shape checked, and no weight read yet."""

    def __init__(self, checkpoint: Checkpoint, family: Family, options: LoadOptions) -> None:
        self.checkpoint = checkpoint
        self.family = family
        self.options = options
        # Every repository that the model is read from, by its role.
        self.sources = {"model": checkpoint.repository}
        if checkpoint.adapter:
            self.sources["adapter"] = checkpoint.adapter.repository
        stated_limit = checkpoint.integer("tokenizer_model_max_length", family.prompt_limit)
        self.prompt_limit = min(stated_limit, MAX_PROMPT_TOKENS)
        self.gen_length = checkpoint.integer("default_gen_length", 128)
        config = _transformer_config(checkpoint, family, self.prompt_limit)

        pool_images = options.pool_images
        if pool_images is None:
            release = family.unpooled_release
            pool_images = family.pool_images and not (release and release in checkpoint.name)
        self.image_tokenizer = _image_tokenizer(family, options.image_tokenizer)
        self._vision_checkpoint = checkpoint
        if self.image_tokenizer is not None:
            name = options.image_tokenizer or self.image_tokenizer
            self._vision_checkpoint = _open_image_tokenizer(name)
            self.sources["image_tokenizer"] = self._vision_checkpoint.repository
        with quiet_torchao():  # which transformers imports with a tower, if it is installed
            self.vision = family.make_vision(self._vision_checkpoint, config.width, pool_images)

        self.tokenizer = self._load_tokenizer()
        self.token_ids = _token_ids(checkpoint, family, self.tokenizer, config.embedding_rows)
        self._check_tensors(config)

        # Rows of padding past the tokenizer's end must take no part in the softmax.
        size = self.tokenizer.size if self.tokenizer else config.vocab
        if family.cut_head_to_tokenizer and self.token_ids[family.mask_token] < size < config.vocab:
            config = replace(config, vocab=size)
        self.config = replace(config, quantize=options.quantize)

    def _load_tokenizer(self) -> Tokenizer | None:
        given = self.options.tokenizer
        if given is not None:
            source = Repository(NAMED_FOLDERS.get(given, given))  # type: ignore[arg-type]
            self.sources["tokenizer"] = source
            tokenizer = self.family.load_tokenizer(source.fetch_tokenizer())
            if tokenizer is None:
                raise ValueError(f"{given}: this tokenizer has no tokenizer.json")
            return tokenizer
        # A fine-tune that added tokens saves its tokenizer beside its adapter.
        adapter = self.checkpoint.adapter
        adapters_tokenizer = adapter and self.family.load_tokenizer(adapter.folder)
        return adapters_tokenizer or self.family.load_tokenizer(self.checkpoint.folder)

    def download(self) -> None:
        """Download whichever weights are on the hub."""
        self.checkpoint.download()
        self._vision_checkpoint.download()
        for source in self.sources.values():
            source.mark_downloaded()

    def _check_tensors(self, config: TransformerConfig) -> None:
        language = dict(Transformer.blank(config).stored_tensors(self.family.tensors))
        vision = dict(self.vision.stored_tensors())
        unused = self.vision.unused_prefixes
        if self._vision_checkpoint is self.checkpoint:
            self.checkpoint.check_tensors(language | vision, unused)
        else:
            self.checkpoint.check_tensors(language, ())
            self._vision_checkpoint.check_tensors(vision, unused)

    def load(
        self, device: torch.device, dtype: torch.dtype, backend: str, vision_dtype: torch.dtype
    ) -> LoadedModel:
        """Read the weights, a layer at a time."""
        adapter = self.checkpoint.adapter
        transformer = Transformer.blank(self.config)
        self.vision.connect(transformer)
        with preparing_kernels(transformer, backend, device, dtype):
            transformer.load(self.checkpoint, self.family.tensors, device, dtype)
            self.vision.load(self._vision_checkpoint, device, vision_dtype)
        return LoadedModel(
            family=self.family,
            transformer=transformer,
            vision=self.vision,
            tokenizer=self.tokenizer,
            token_ids=self.token_ids,
            backend=backend,
            prompt_limit=self.prompt_limit,
            gen_length=self.gen_length,
            adapter=adapter.digest() if adapter else None,
            image_tokenizer=self.image_tokenizer,
            options=self.options,
        )


def gpu_dtype(family: Family, quantize: str | None) -> torch.dtype:
    """Return the language model's default dtype. Float8 products give bfloat16."""
    return torch.bfloat16 if quantize == "fp8" else family.gpu_dtype


def _image_tokenizer(family: Family, given: Location | None) -> str | None:
    if given is None:
        return family.image_tokenizer
    if family.image_tokenizer is None:
        raise ValueError(
            f"image_tokenizer does not apply to {family.name}, which has a vision tower"
        )
    return os.fspath(given)


def _open_image_tokenizer(name: str | os.PathLike) -> Checkpoint:
    try:
        repository = Repository(name)
        repository.fetch([CONFIG, INDEX])
        return Checkpoint(repository)
    except OSError as error:
        raise OSError(
            f"{error}. This model needs an image tokenizer: give its folder as `image_tokenizer`"
        ) from error


def _transformer_config(
    checkpoint: Checkpoint, family: Family, prompt_limit: int
) -> TransformerConfig:
    """The sizes come from the tensors where those tell, and else from config.json."""
    checkpoint.require(family.supported_config)
    keys = family.config_keys
    names = family.tensors
    layers = checkpoint.integer(keys.layers)
    width = checkpoint.integer(keys.width)
    heads = checkpoint.integer(keys.heads)
    kv_heads = checkpoint.integer(keys.kv_heads, heads)
    if width % (2 * heads) or heads % kv_heads:
        raise ValueError(
            f"{checkpoint.config_path}: {heads} heads and {kv_heads} key-value heads do not fit a "
            f"width of {width}"
        )
    # The last layer must be stored, so that a wild count is refused before any layer is built.
    checkpoint.shape(f"{names.in_block(layers - 1, 'ffn_norm')[0]}.weight", 1)
    rope = checkpoint.config.get("rope_parameters") or {}  # where transformers 5 saves it
    if not isinstance(rope, dict) or rope.get("rope_type", "default") != "default":
        raise ValueError(
            f"{checkpoint.config_path}: rope_parameters asks for scaled positions, which are not "
            "supported"
        )
    return TransformerConfig(
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        ffn_width=checkpoint.integer(keys.ffn_width),
        vocab=checkpoint.shape(f"{names.head}.weight", 2)[0],
        embedding_rows=checkpoint.shape(f"{names.embedding}.weight", 2)[0],
        rope_theta=checkpoint.number("rope_theta", rope.get("rope_theta")),
        norm_eps=checkpoint.number("rms_norm_eps"),
        max_positions=prompt_limit + MAX_GEN_LENGTH,
        rotate_in_float32=family.rotate_in_float32,
        qkv_bias=family.qkv_bias,
    )


def _token_ids(
    checkpoint: Checkpoint, family: Family, tokenizer: Tokenizer | None, embedding_rows: int
) -> dict[str, int]:
    """The tokenizer's ids; else, for the mask, the config's; else the released models'."""
    ids = dict(family.control_tokens)
    mask = family.mask_token
    if checkpoint.config.get("mask_token_id") is not None:
        ids[mask] = checkpoint.integer("mask_token_id")
    for name in ids:
        if tokenizer and (found := tokenizer.token_id(name)) is not None:
            ids[name] = found
    if ids[mask] >= embedding_rows:
        raise ValueError(
            f"{checkpoint.folder}: the mask id {ids[mask]} is outside the {embedding_rows} "
            "embeddings; add the model's tokenizer.json, or mask_token_id to config.json"
        )
    return ids
