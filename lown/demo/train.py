"""Train the demo model from a seed: `python -m lown.demo.train FOLDER`. Run it again to resume.

As with the real models, the tower is trained first (to name what is in each patch's corner), then
the projector and the language model learn to fill masked answers from its frozen features.
"""

import argparse
import functools
import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, pad

from lown.demo import CHECKPOINT, export, scenes
from lown.demo.examples import Examples, pick
from lown.demo.optimising import optimise
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.llada_v import LLADA_V
from lown.vision.siglip import SiglipEncoder, TowerConfig, normalise
from lown.vision.tiling import Tiling

TOWER = TowerConfig(
    num_layers=3,
    hidden_size=64,
    num_heads=2,
    intermediate_size=128,
    tile_size=scenes.SIZE,
    patch_size=8,
)
TILING = Tiling(TOWER.tile_size, TOWER.side, (), None, pool_images=False)
PATCHES = TOWER.side**2
TOWER_BATCH = 16
LANGUAGE_BATCH = 24
HINTED_LAYERS = (2, 3)
HINT_WEIGHT = 0.5
RENUMBERED_SHARE = 0.25  # a pruner closes the gaps between the patches that it keeps
CPU = torch.device("cpu")
_IS_FAR_HALF = (torch.arange(TOWER.side) >= TOWER.side // 2).long()
_CORNER_OF_PATCH = (2 * _IS_FAR_HALF[:, None] + _IS_FAR_HALF).flatten()


@dataclass(frozen=True)
class Stage:
    """How often an example has each task and each number of patches, from some step on.

    Few patches are far quicker. Examples with none teach the model what a TEXT-ONLY forward sees.
    """

    first_step: int
    tasks: dict[str, float]
    patch_counts: dict[int, float]
    has_hints: bool = True
    scenes_for_a_list: int = 1  # it is asked about the one with the most shapes
    # A list must count alike figures, which it can if each corner has as many patches.
    has_even_lists: bool = False


# The model learns to read a scene, to match words with figures, and to list each figure once.
READING = Stage(
    first_step=0,
    tasks={"caption": 0.2, "list": 0.27, "short": 0.3, "choice": 0.23},
    patch_counts={0: 20, 24: 71, 64: 4, 128: 2, PATCHES: 3},
    has_hints=False,
)
MATCHING = Stage(
    first_step=4250,
    tasks={"caption": 0.1, "list": 0.34, "short": 0.34, "choice": 0.22},
    patch_counts={0: 10, 24: 84, 64: 3, 128: 1, PATCHES: 2},
)
LISTING = replace(
    MATCHING,
    first_step=8500,
    tasks={"caption": 0.08, "list": 0.46, "short": 0.2, "choice": 0.26},
    scenes_for_a_list=3,
)
COUNTING = replace(
    LISTING,
    first_step=9500,
    patch_counts={0: 10, 24: 68, 64: 9, 128: 4, PATCHES: 9},
    has_even_lists=True,
)
STAGES = (READING, MATCHING, LISTING, COUNTING)


def even_patches(count: int, rng: random.Random) -> list[int]:
    """Return random patches, of which each corner has as many."""
    patches = []
    for corner in range(len(scenes.CORNERS)):
        in_corner = np.flatnonzero(_CORNER_OF_PATCH.numpy() == corner).tolist()
        patches += rng.sample(in_corner, count // len(scenes.CORNERS))
    return patches


def random_tile(scene: scenes.Scene, rng: random.Random) -> Image.Image:
    """Return the scene as the tower gets it, and most often after it has been stretched."""
    picture = scene.draw()
    if rng.random() < 0.3:
        return picture
    longer = rng.randint(96, 256)
    sides = [longer, round(longer * rng.uniform(0.5, 1))]
    width, height = rng.sample(sides, 2)
    (tile,) = TILING.padded_tiles(picture.resize((width, height)))
    return tile


def patch_labels(scene: scenes.Scene) -> Tensor:
    """Return each patch's corner, and the colour and shape there or else 0, as [patches, 3]."""
    by_corner = [[corner, 0, 0] for corner in range(len(scenes.CORNERS))]
    for figure in scene.figures:
        colour = list(scenes.COLOURS).index(figure.colour)
        shape = scenes.SHAPES.index(figure.shape)
        by_corner[scenes.CORNERS.index(figure.corner)][1:] = [1 + colour, 1 + shape]
    return torch.tensor(by_corner)[_CORNER_OF_PATCH]


def tower_features(
    vision: SiglipEncoder, batch: Sequence[scenes.Scene], rng: random.Random
) -> Tensor:
    return vision.tower(normalise([random_tile(scene, rng) for scene in batch], CPU))


def train_tower(vision: SiglipEncoder, seed: int, steps: int, save_file: Path) -> None:
    classes = 1 + len(scenes.COLOURS)
    head = nn.Linear(TOWER.hidden_size, 3 * classes)

    def loss_at(_: int, rng: random.Random) -> Tensor:
        indices = [rng.getrandbits(32) for _ in range(TOWER_BATCH)]
        batch = [scenes.make_scene("train", seed, index) for index in indices]
        logits = head(tower_features(vision, batch, rng)).view(-1, classes)
        return cross_entropy(logits, torch.stack([*map(patch_labels, batch)]).flatten())

    modules = nn.ModuleList([vision.embeddings, vision.encoder, head])
    optimise(modules, vision.encoder, loss_at, steps, seed, save_file)


def divergence(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the sum of each row's KL divergence, times the weight that its targets sum to."""
    weights = targets.sum(1, keepdim=True)
    return (weights * kl_div(logits.log_softmax(1), targets / weights, reduction="none")).sum()


def train_language(
    transformer: Transformer,
    vision: SiglipEncoder,
    tokenizer: Tokenizer,
    scene_count: int,
    seed: int,
    steps: int,
    save_file: Path,
) -> None:
    examples = Examples(tokenizer)
    opening = np.array(examples.opening)

    @functools.cache
    @torch.no_grad()
    def scene_and_features(index: int) -> tuple[scenes.Scene, Tensor]:
        scene = scenes.make_scene("train", seed, index)
        features = tower_features(vision, [scene], random.Random(f"stretch/{seed}/{index}"))
        return scene, features[0].bfloat16()

    def example(stage: Stage, rng: random.Random) -> tuple[Tensor, ...]:
        """Return a random example's embeddings, positions, masked rows, targets and hints."""
        num_patches = pick(stage.patch_counts, rng)
        indices = [rng.randrange(scene_count)]
        task = pick(stage.tasks, rng)
        if task == "list":
            indices += [rng.randrange(scene_count) for _ in range(stage.scenes_for_a_list - 1)]
        drawn = map(scene_and_features, indices)
        scene, features = max(drawn, key=lambda pair: len(pair[0].figures))
        text = examples.make(scene, task, rng)
        if task == "list" and stage.has_even_lists:
            patches = even_patches(num_patches, rng)
        else:
            patches = rng.sample(range(PATCHES), num_patches)
        seen = np.array(sorted(patches), np.int64)
        patch_positions, span = seen, PATCHES
        if rng.random() < RENUMBERED_SHARE:
            span = rng.randint(max(num_patches, 16), PATCHES)
            patch_positions = np.arange(num_patches) * span // max(num_patches, 1)
        # Only their positions say where the patches are, so they can go last.
        embeddings = [
            transformer.embed(torch.from_numpy(np.concatenate([opening, text.tokens]))),
            vision.project(features[seen].float()),
        ]
        positions = [
            np.arange(len(opening)),
            len(opening) + span + np.arange(len(text.tokens)),
            len(opening) + patch_positions,
        ]
        arrays = (np.concatenate(positions), len(opening) + text.masked, text.targets)
        hints = pad(torch.from_numpy(np.stack(text.hints)), (0, 0, len(opening), num_patches))
        return torch.cat(embeddings), *map(torch.from_numpy, arrays), hints * bool(num_patches)

    # A layer's normalised output is the input of the next one's first matmul.
    layer_outputs: list[Tensor] = []
    for layer in HINTED_LAYERS:
        qkv = transformer.blocks[layer].get_submodule("qkv")
        qkv.register_forward_pre_hook(lambda _, inputs: layer_outputs.append(inputs[0]))

    def loss_at(step: int, rng: random.Random) -> Tensor:
        stage = next(stage for stage in reversed(STAGES) if step >= stage.first_step)
        layer_outputs.clear()
        batch = [example(stage, rng) for _ in range(LANGUAGE_BATCH)]
        embeddings, positions, rows, targets, hints = zip(*batch, strict=True)
        lengths = [len(sequence) for sequence in embeddings]
        starts = torch.tensor([0, *lengths]).cumsum(0)
        packed_rows = torch.cat([own + start for own, start in zip(rows, starts, strict=False)])
        states = transformer.run_sequences(
            torch.cat(embeddings), lengths, torch.cat(positions), packed_rows
        )
        loss = divergence(transformer.logits(states), torch.cat(targets))
        if stage.has_hints:
            for outputs, layer_hints in zip(layer_outputs, torch.cat(hints, 1), strict=True):
                is_hinted = layer_hints.any(1)
                hinted_logits = transformer.logits(outputs[is_hinted])
                loss = loss + HINT_WEIGHT * divergence(hinted_logits, layer_hints[is_hinted])
        return loss / LANGUAGE_BATCH

    modules = nn.ModuleList([transformer, vision.projector_in, vision.projector_out])
    optimise(modules, transformer.blocks, loss_at, steps, seed, save_file)


def untrained_model(vocab_size: int) -> tuple[Transformer, SiglipEncoder]:
    config = TransformerConfig(
        num_layers=5,
        hidden_size=96,
        num_heads=6,
        num_kv_heads=6,
        intermediate_size=192,
        vocab_size=vocab_size,
        embedding_rows=vocab_size,
        rope_theta=10000.0,
        norm_eps=1e-5,
        max_positions=1024,
    )
    vision = SiglipEncoder(TOWER, TILING, config.hidden_size)
    nn.init.zeros_(vision.newline)
    # The patches of a corner start alike, which helps them to find each other.
    by_corner = 0.5 * torch.randn(len(scenes.CORNERS), TOWER.hidden_size)
    by_patch = 0.1 * torch.randn(PATCHES, TOWER.hidden_size)
    vision.embeddings.position_embedding.weight.data = by_corner[_CORNER_OF_PATCH] + by_patch

    transformer = Transformer(config)
    transformer.make_rotary_table()
    for _, weight in transformer.stored_tensors(LLADA_V.tensors):
        if weight.dim() == 1:
            nn.init.ones_(weight)
        else:
            nn.init.normal_(weight, std=0.05)
    nn.init.normal_(transformer.embedding.weight, std=0.5)
    return transformer, vision


def train(folder: Path, seed: int, tower_steps: int, language_steps: int, scene_count: int) -> None:
    # Only a run with the same settings resumes from what this one saves.
    saves = folder / f"unfinished-{seed}-{tower_steps}-{language_steps}-{scene_count}"
    saves.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    tokenizer = export.make_tokenizer()
    transformer, vision = untrained_model(tokenizer.get_vocab_size())
    train_tower(vision, seed, tower_steps, saves / "tower.pt")
    train_language(
        transformer, vision, tokenizer, scene_count, seed, language_steps, saves / "language.pt"
    )
    export.save(folder, transformer, vision, tokenizer)
    shutil.rmtree(saves)


def _holds_another_model(folder: Path) -> bool:
    config = folder / "config.json"
    if config.exists():
        return config.read_bytes() != (CHECKPOINT / config.name).read_bytes()
    return any(folder.glob("*.safetensors")) or any(folder.glob("tokenizer*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tower-steps", type=int, default=2000)
    parser.add_argument("--language-steps", type=int, default=13000)
    parser.add_argument("--scenes", type=int, default=20000)
    args = parser.parse_args()
    if _holds_another_model(args.folder):
        parser.error(f"{args.folder} holds another model, which would be overwritten")
    torch.set_num_threads(1)  # sums then run in one order, whatever the core count
    train(args.folder, args.seed, args.tower_steps, args.language_steps, args.scenes)


if __name__ == "__main__":
    main()
