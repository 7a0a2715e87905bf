"""A fine-tune in PEFT's format: low-rank updates (LoRA), and tensors that were trained whole."""

import hashlib
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lown.checkpoints import files
from lown.checkpoints.files import ADAPTER_CONFIG, StoredTensor
from lown.checkpoints.hub import Repository
from lown.digests import hash_file_into
from lown.errors import check_flag, check_integer, check_number

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# LLaVA's training saves the projector apart: after training it alone, and again after LoRA.
PROJECTOR_WEIGHTS = "mm_projector.safetensors"
NON_LORA_WEIGHTS = "non_lora_trainables.safetensors"
EXTRA_WEIGHTS = (PROJECTOR_WEIGHTS, NON_LORA_WEIGHTS)  # the later replaces the earlier
WEIGHT_FILES = (ADAPTER_WEIGHTS, *EXTRA_WEIGHTS)
PEFT_PREFIX = "base_model.model."

_OPTIONS_READ = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "init_lora_weights", "base_model_name_or_path", "revision"),
    "ensure_weight_tying",
}
# These steer only the training, or choose modules, which the tensors' names tell us anyway.
_OPTIONS_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_dropout", "inference_mode", "task_type", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size", "runtime_config", "eva_config", "loftq_config"),
}
# These leave the base weights alone. Others, such as PiSSA, subtract their first update from them.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")
_MERGE_IT_YOURSELF = (
    "merge this adapter with peft's merge_and_unload(), save the model, and load that"
)

# A state dict that was saved by hand keeps the adapter's own name, "default", in its keys.
_FACTOR_KEY = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save(?:\.default)?)(?=\.)")


@dataclass(frozen=True)
class LowRankUpdate:
    """What LoRA adds to one weight: `scale` times the product of the factors B and A."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_embedding: bool  # an embedding's factors give its update transposed

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_embedding:
            return self.a.shape[1], self.b.shape[0]
        return self.b.shape[0], *self.a.shape[1:]

    def factors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return float32 [rows, rank] and [rank, columns]. A convolution's kernel is flattened."""
        a = self.a.read().to(device).float().flatten(1)
        b = self.b.read().to(device).float().flatten(1)
        return (a.T, b.T) if self.is_embedding else (b, a)


class Adapter:
    """An adapter's folder. Opening it reads only its config and its tensors' headers."""

    def __init__(self, repository: Repository) -> None:
        folder = repository.folder
        self.repository = repository
        self.folder = folder
        self.config_path = folder / ADAPTER_CONFIG
        self.config: dict[str, Any] = {}
        # Both are keyed by the name of the base model's tensor.
        self.updates: dict[str, LowRankUpdate] = {}
        self.replacements: dict[str, StoredTensor] = {}

        has_lora = holds_lora(folder)
        if has_lora:
            self.config = files.read_json_object(self.config_path)
            self._refuse_other_methods()
        self._refuse_pickles()
        extras = [folder / name for name in EXTRA_WEIGHTS if (folder / name).exists()]
        if not has_lora and not extras:
            raise ValueError(
                f"{folder}: not an adapter, since it has no {ADAPTER_CONFIG} or {ADAPTER_WEIGHTS}; "
                "a whole checkpoint is loaded as the model"
            )
        for path in extras:
            self.replacements |= {_base_name(t.key): t for t in files.read_header(path)}
        if has_lora:
            self._read_lora(files.read_header(folder / ADAPTER_WEIGHTS))

    @property
    def modules_to_save(self) -> list[str]:
        modules = self.config.get("modules_to_save") or []
        if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
            raise ValueError(f"{self.config_path}: modules_to_save must be a list of names")
        return modules

    @property
    def keeps_weights_tied(self) -> bool:
        """Whether a tied head took part in each change to the embedding."""
        return bool(self.config.get("ensure_weight_tying"))

    def digest(self) -> str:
        """Return `Model.adapter`: moving the folder keeps it, and training changes it."""
        # Stored records hold this digest, so the list of files must never change.
        names = [ADAPTER_CONFIG, *WEIGHT_FILES, files.CONFIG, files.TOKENIZER]
        names += ["tokenizer_config.json", "chat_template.jinja", *files.VOCABULARY_FILES]
        digest = hashlib.sha256()
        for name in names:
            if (self.folder / name).is_file():
                digest.update(name.encode())
                hash_file_into(digest, self.folder / name)
        return f"sha256:{digest.hexdigest()[:16]}"

    def _refuse_other_methods(self) -> None:
        for option, supported in (
            ("peft_type", ("LORA",)),
            ("init_lora_weights", _PLAIN_INITIALISATIONS),
        ):
            if self.config.get(option) not in supported:
                raise self._unsupported(option)
        # peft adds each new kind of LoRA, such as DoRA, as a switch or as a config of its own.
        for option, value in self.config.items():
            if value and option not in _OPTIONS_READ | _OPTIONS_WITHOUT_EFFECT:
                raise self._unsupported(option, ". If it steered only the training, delete the key")

    def _unsupported(self, option: str, note: str = "") -> ValueError:
        value = str(self.config.get(option))[:100]
        return ValueError(
            f"{self.config_path}: {option} is {value}, and only plain LoRA and rsLoRA are "
            f"supported; {_MERGE_IT_YOURSELF}{note}"
        )

    def _refuse_pickles(self) -> None:
        for name in WEIGHT_FILES:
            pickle = (self.folder / name).with_suffix(".bin")
            if pickle.exists() and not (self.folder / name).exists():
                raise ValueError(f"{pickle}: {conversion_advice(pickle)}")

    def _read_lora(self, tensors: list[StoredTensor]) -> None:
        factors: dict[str, dict[str, StoredTensor]] = {}
        embeddings = set()
        for tensor in tensors:
            name = _base_name(tensor.key)
            if match := _FACTOR_KEY.fullmatch(name):
                module, embedding, letter = match.groups()
                factors.setdefault(module, {})[letter] = tensor
                if embedding:
                    embeddings.add(module)
            elif ".lora_" in name:
                raise ValueError(
                    f"{tensor.path}: tensor {tensor.key} is not part of plain LoRA; "
                    f"{_MERGE_IT_YOURSELF}"
                )
            elif ".original_module." not in name:  # peft's untrained copy of a saved module
                self.replacements[name] = tensor
        if not tensors:
            raise ValueError(f"{self.folder / ADAPTER_WEIGHTS}: the file holds no tensors")
        for module, pair in factors.items():
            self.updates[f"{module}.weight"] = self._update(module, pair, module in embeddings)

    def _update(
        self, module: str, pair: dict[str, StoredTensor], is_embedding: bool
    ) -> LowRankUpdate:
        path = self.folder / ADAPTER_WEIGHTS
        for letter in "AB":
            if letter not in pair:
                raise ValueError(f"{path}: lora_{letter} of {module} is missing")
        a = pair["A"]
        b = pair["B"]
        for factor in (a, b):
            if not factor.is_dense:
                raise ValueError(
                    f"{path}: {factor.key} is {factor.dtype}; {files.QUANTISED_ADVICE}"
                )
        where = self.config_path
        rank = check_integer(f"{where}: r", self._setting(module, "r", "rank_pattern"), 1)
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        alpha = check_number(f"{where}: lora_alpha", alpha, 1e9, zero=True)
        has_columns = len(a.shape) >= 2 and len(b.shape) == len(a.shape)
        if not has_columns or a.shape[0] != rank or math.prod(b.shape[1:]) != rank:
            raise ValueError(
                f"{path}: the factors of {module} have the shapes {list(a.shape)} and "
                f"{list(b.shape)}, but {ADAPTER_CONFIG} gives it the rank {rank}"
            )
        uses_rslora = check_flag(f"{where}: use_rslora", self.config.get("use_rslora") or False)
        scale = alpha / math.sqrt(rank) if uses_rslora else alpha / rank
        return LowRankUpdate(a, b, scale, is_embedding)

    def _setting(self, module: str, option: str, patterns_option: str) -> Any:
        """Return a module's rank or alpha. As in peft, the first pattern that matches decides."""
        patterns = self.config.get(patterns_option) or {}
        if not isinstance(patterns, dict):
            raise ValueError(f"{self.config_path}: {patterns_option} must map names to numbers")
        for pattern, value in patterns.items():
            try:
                if re.fullmatch(rf"(.*\.)?({files.without_wrappers(pattern)})", module):
                    return value
            except re.error as error:
                raise ValueError(
                    f"{self.config_path}: {pattern!r} in {patterns_option} is not a regular "
                    f"expression ({error})"
                ) from error
        return self.config.get(option)


def holds_lora(folder: Path) -> bool:
    names = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
    return any((folder / name).exists() for name in names)


def _base_name(key: str) -> str:
    """Return a tensor's name without what peft and other wrappers add to it."""
    # A model may have been wrapped before peft took it, or afterwards.
    name = files.without_wrappers(files.without_wrappers(key).removeprefix(PEFT_PREFIX))
    return _WRAPPER.sub("", name)


def conversion_advice(pickle: Path) -> str:
    program = (
        "import sys, torch, safetensors.torch as st; "
        "tensors = torch.load(sys.argv[1], map_location='cpu', weights_only=True); "
        "st.save_file({k: v.contiguous().clone() for k, v in tensors.items()}, sys.argv[2])"
    )
    paths = shlex.join([str(pickle), str(pickle.with_suffix(".safetensors"))])
    return (
        "pickles can run code and are never loaded. If you trust this one, convert it with: "
        f'python -c "{program}" {paths}'
    )
