"""A model that has been checked and sized, and whose weights are still unread."""

import os
from dataclasses import replace

import torch

from lown.checkpoints import files
from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.config import Overrides, config_advice
from lown.checkpoints.hub import Repository
from lown.decoding.lengths import MAX_GEN_LENGTH
from lown.layers.precisions import quiet_torchao
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.broken_torchvision import explain_broken_torchvision
from lown.models.control_tokens import resolve_control_tokens
from lown.models.family import Family
from lown.models.loaded import LoadedModel
from lown.models.options import LoadOptions
from lown.models.transformer_config import read_transformer_config, tie_head
from lown.models.warm_up import preparing_kernels, tune_attention_of
from lown.text.tokenizer import Tokenizer
from lown.text.tokenizer_files import has_vocabulary, read_chat_template
from lown.vision.encoder import VisionEncoder

MAX_PROMPT_TOKENS = 2**17


class BlankModel:
    """A checkpoint's model on the meta device. Making it raises one error for all that is wrong.

    It reads the configs, the tokenizer, the tensors' headers and any adapter, but no shard.

    Args:
        tokenizer_source: the repository of the `tokenizer` option, if that is given.
    """

    config: TransformerConfig
    vision: VisionEncoder
    tokenizer: Tokenizer | None
    token_ids: dict[str, int]

    def __init__(
        self,
        checkpoint: Checkpoint,
        family: Family,
        options: LoadOptions,
        tokenizer_source: Repository | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.family = family
        self.options = options
        self.image_tokenizer = _image_tokenizer(family, options)
        self._vision_checkpoint = checkpoint
        # Every repository that the model is read from, by its role.
        self.sources = {"model": checkpoint.repository}
        if checkpoint.adapter:
            self.sources["adapter"] = checkpoint.adapter.repository
        if tokenizer_source:
            self.sources["tokenizer"] = tokenizer_source

        # A stage that is refused does not stop the next, which may find more.
        problems = checkpoint.problems
        tie_head(checkpoint, family)
        checkpoint.attach_updates()
        wanted: dict[str, dict[str, torch.Tensor]] = {}
        with problems.catching():
            wanted["language"] = self._check_language_model()
        with problems.catching():
            wanted["vision"] = self._check_vision()
        if len(wanted) == 2:  # only then is it known which tensors have a place
            with problems.catching():
                self._check_together(wanted["language"], wanted["vision"])
        with problems.catching():
            self._check_text()
        problems.raise_if_any()

        stored_keys = checkpoint.config.stored_keys + checkpoint.preprocessor.stored_keys
        checkpoint.config.overrides.check_used(stored_keys)
        checkpoint.warn_of_idle_patterns()
        self.config = replace(self.config, vocab_size=self._head_rows(), quantize=options.quantize)

    @property
    def _embedding_shape(self) -> tuple[int, ...]:
        return self.checkpoint.shape(f"{self.family.tensors.embedding}.weight", 2)

    def _check_language_model(self) -> dict[str, torch.Tensor]:
        """Set the language model's config, and return the tensors that it needs."""
        config = self.checkpoint.config
        stated_limit = config.integer("tokenizer_model_max_length", self.family.prompt_limit)
        self.prompt_limit = min(stated_limit, MAX_PROMPT_TOKENS)
        self.gen_length = config.integer("default_gen_length", 128)
        max_positions = self.prompt_limit + MAX_GEN_LENGTH
        self.config = read_transformer_config(self.checkpoint, self.family, max_positions)
        self._transformer = Transformer.blank(self.config)
        wanted = dict(self._transformer.stored_tensors(self.family.tensors))
        self.checkpoint.check_tensors(wanted)
        return wanted

    def _check_vision(self) -> dict[str, torch.Tensor]:
        """Build the vision side, and return the tensors that it needs."""
        pool_images = self.options.pool_images
        if pool_images is None:
            release = self.family.unpooled_release
            is_unpooled = release is not None and release in self.checkpoint.name
            pool_images = self.family.pool_images and not is_unpooled
        if self.image_tokenizer is not None:
            name = self.options.image_tokenizer or self.image_tokenizer
            self._vision_checkpoint = _open_image_tokenizer(name)
            self.sources["image_tokenizer"] = self._vision_checkpoint.repository

        _, hidden_size = self._embedding_shape
        # With a tower, transformers imports each of these two that is installed.
        with quiet_torchao(), explain_broken_torchvision():
            self.vision = self.family.make_vision(self._vision_checkpoint, hidden_size, pool_images)
        wanted = dict(self.vision.stored_tensors())
        self._vision_checkpoint.check_tensors(wanted)
        if self._vision_checkpoint is self.checkpoint:
            return wanted
        self._vision_checkpoint.check_leftovers(wanted, self.vision.unused_prefixes)
        self._vision_checkpoint.problems.raise_if_any()
        return {}

    def _check_together(
        self, language: dict[str, torch.Tensor], vision: dict[str, torch.Tensor]
    ) -> None:
        unused = self.vision.unused_prefixes if vision else ()
        self.checkpoint.check_leftovers(language | vision, unused)
        self.vision.connect(self._transformer)

    def _check_text(self) -> None:
        """Load the tokenizer, try its chat template, and settle the control tokens."""
        # A fine-tune that added tokens or changed the template saves them beside its adapter.
        folders = self.checkpoint.folders
        if source := self.sources.get("tokenizer"):
            if not has_vocabulary(source.fetch_tokenizer(), self.family.split_pattern):
                raise ValueError(f"{source.name}: this `tokenizer` has no {files.TOKENIZER}")
            folders = [source.folder, *folders]
        self.tokenizer = self.family.load_tokenizer(*folders, template=self._forced_template())
        if self.tokenizer:
            try:
                self.tokenizer.chat_encoder.check()
            except ValueError as error:
                advice = config_advice("chat_template", None)
                self.checkpoint.problems.add(f"{error}. To use the family's own, give {advice}")

        rows, _ = self._embedding_shape
        self.family, self.token_ids = resolve_control_tokens(
            self.checkpoint, self.family, self.tokenizer, rows
        )

    def _forced_template(self) -> str | None:
        """Return a chat template that replaces the usual choice, if there is one."""
        config = self.checkpoint.config
        if config.overrides.has("chat_template"):
            template = config.get("chat_template", self.family.chat.template)
            if not isinstance(template, str) or not template:
                raise ValueError(f"{config.where('chat_template')} must be text in Jinja, or null")
            return template
        adapter = self.checkpoint.adapter
        if adapter and self.family.chat.overrides_checkpoint:
            # The family distrusts its releases' template, but a fine-tune changed it on purpose.
            template = read_chat_template(adapter.folder)
            if template != read_chat_template(self.checkpoint.folder):
                return template
        return None

    def _head_rows(self) -> int:
        """Return the head's size, less any rows of padding that must stay out of the softmax."""
        vocab = self.config.vocab_size
        if not self.tokenizer or not self.family.cut_head_to_tokenizer:
            return vocab
        family = self.family
        needed = [self.token_ids[name] for name in (family.mask_token, *family.stops)]
        return self.tokenizer.size if max(needed) < self.tokenizer.size < vocab else vocab

    def download(self) -> None:
        """Download whichever weights are on the hub."""
        self.checkpoint.download()
        self._vision_checkpoint.download()

    def check_unchanged(self) -> None:
        """Raise unless all that has been read so far came from one state of the files."""
        for source in self.sources.values():
            source.check_unchanged()

    def load(
        self, device: torch.device, dtype: torch.dtype, backend: str, vision_dtype: torch.dtype
    ) -> LoadedModel:
        """Read the weights, a layer at a time. `download` comes first."""
        adapter = self.checkpoint.adapter
        transformer = Transformer.blank(self.config)
        self.vision.connect(transformer)
        tune_attention_of(self.vision, backend, device, vision_dtype)
        try:
            with preparing_kernels(transformer, backend, device, dtype):
                transformer.load(self.checkpoint, self.family.tensors, device, dtype)
                self.vision.load(self._vision_checkpoint, device, vision_dtype)
        finally:  # a file that changed also explains an error in reading it
            self.check_unchanged()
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


def _image_tokenizer(family: Family, options: LoadOptions) -> str | None:
    if options.image_tokenizer is None:
        return family.image_tokenizer
    if family.image_tokenizer is None:
        raise ValueError(
            f"image_tokenizer does not apply to {family.name}, which has a vision tower"
        )
    return os.fspath(options.image_tokenizer)


def _open_image_tokenizer(name: str | os.PathLike) -> Checkpoint:
    try:
        repository = Repository(name, role="an image tokenizer")
        repository.fetch([files.CONFIG, files.INDEX])
        return Checkpoint(repository, Overrides())
    except OSError as error:
        raise OSError(
            f"{error}. This model needs an image tokenizer: give its folder as `image_tokenizer`"
        ) from error
