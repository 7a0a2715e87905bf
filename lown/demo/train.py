"""Train the demo model from a seed: `python -m lown.demo.train FOLDER`.

As with the real models, the tower is trained first (to name the figure under each patch), then the
projector and the language model learn to fill masked captions from its frozen features.
"""

import argparse
import math
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lown.demo import CHECKPOINT, export, scenes
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.llada_v import LLADA_V
from lown.vision.siglip import SiglipEncoder, TowerConfig, normalise
from lown.vision.tiling import Tiling

TOWER = TowerConfig(
    num_layers=2,
    hidden_size=64,
    num_heads=2,
    intermediate_size=128,
    tile_size=scenes.SIZE,
    patch_size=8,
)
PATCHES = TOWER.side**2
BATCH = 16
TEXT_ONLY_SHARE = 0.2
CPU = torch.device("cpu")
_FACT_VALUES = (tuple(scenes.COLOURS), scenes.SHAPES, scenes.CORNERS)


def optimise(
    name: str, parameters: Iterable[Tensor], loss_at: Callable[[float], Tensor], steps: int
) -> None:
    """Run AdamW with warm-up and cosine decay. `loss_at` gets the progress, from 0 to 1."""
    weights = [weight.requires_grad_() for weight in parameters]
    optimiser = torch.optim.AdamW(weights, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    recent = 0.0
    for step in range(steps):
        rate = 2e-3 * min(1, (step + 1) / 100) * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.param_groups[0]["lr"] = rate
        loss = loss_at(step / steps)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        recent += loss.item()
        if (step + 1) % 250 == 0:
            print(f"{name} step {step + 1}/{steps}: loss {recent / 250:.4f}", flush=True)
            recent = 0.0


def patch_labels(scene: scenes.Scene) -> Tensor:
    """Return the colour, shape and corner at each patch, as [3, patches]. The ground is 0."""
    labels = torch.zeros(3, TOWER.side, TOWER.side, dtype=torch.long)
    for figure in scene.figures:
        rows = _patches_around(figure.y, figure.radius)
        columns = _patches_around(figure.x, figure.radius)
        for plane, values, fact in zip(labels, _FACT_VALUES, figure.facts, strict=True):
            plane[rows, columns] = 1 + values.index(fact)
    return labels.flatten(1)


def _patches_around(centre: int, radius: int) -> slice:
    return slice((centre - radius) // TOWER.patch_size, (centre + radius) // TOWER.patch_size + 1)


def tower_features(vision: SiglipEncoder, batch: Sequence[scenes.Scene]) -> Tensor:
    return vision.tower(normalise([scene.draw() for scene in batch], CPU))


def train_tower(
    vision: SiglipEncoder, pool: Sequence[scenes.Scene], rng: random.Random, steps: int
) -> None:
    classes = 1 + max(map(len, _FACT_VALUES))
    head = nn.Linear(TOWER.hidden_size, 3 * classes)

    def loss_at(_: float) -> Tensor:
        batch = rng.choices(pool, k=BATCH)
        logits = head(tower_features(vision, batch)).unflatten(-1, (3, classes))
        return cross_entropy(logits.permute(0, 3, 2, 1), torch.stack([*map(patch_labels, batch)]))

    modules = nn.ModuleList([vision.embeddings, vision.encoder, head])
    optimise("tower", modules.parameters(), loss_at, steps)


def train_language(
    transformer: Transformer,
    vision: SiglipEncoder,
    tokenizer: Tokenizer,
    pool: Sequence[scenes.Scene],
    rng: random.Random,
    steps: int,
) -> None:
    with torch.no_grad():
        batches = (pool[at : at + BATCH] for at in range(0, len(pool), BATCH))
        features = torch.cat([tower_features(vision, batch).bfloat16() for batch in batches])
    mask_id = tokenizer.get_vocab()["<|mdm_mask|>"]
    words = range(len(export.SPECIAL_TOKENS), tokenizer.get_vocab_size())
    opening = tokenizer.encode("<|startoftext|><|start_header_id|>user<|end_header_id|>").ids

    def example(visual_tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a random example's embeddings, positions, masked rows and their true tokens."""
        index = rng.randrange(len(pool))
        question = tokenizer.encode(rng.choice(export.PROMPTS)).ids
        if rng.random() < 0.2:  # any other question gets a description too
            question = rng.choices(words, k=rng.randint(1, 16))
        question += tokenizer.encode("<|eot_id|><|start_header_id|>assistant<|end_header_id|>").ids
        answer = tokenizer.encode(pool[index].caption(rng) + "<|eot_id|>").ids
        # Noise after the end keeps those positions unconfident, so no step is spent on padding.
        target = torch.tensor(answer + rng.choices(words, k=export.GEN_LENGTH - len(answer)))
        masked = torch.rand(export.GEN_LENGTH) < rng.uniform(0.05, 1.2)
        masked[len(answer) :] |= rng.random() < 0.7
        masked[rng.randrange(len(answer))] = True
        tail = torch.cat([torch.tensor(question), target.masked_fill(masked, mask_id)])
        num_seen = 0 if rng.random() < TEXT_ONLY_SHARE else visual_tokens
        seen = torch.randperm(PATCHES)[:num_seen]
        embeddings = [
            transformer.embed(torch.cat([torch.tensor(opening), tail])),
            vision.project(features[index, seen].float()),
        ]
        positions = [
            torch.arange(len(opening)),
            len(opening) + PATCHES + torch.arange(len(tail)),
            len(opening) + seen,
        ]
        rows = len(opening) + len(question) + masked.nonzero()[:, 0]
        return torch.cat(embeddings), torch.cat(positions), rows, target[masked]

    def loss_at(progress: float) -> Tensor:
        # Attention dominates the time, so most steps see a random quarter of the patches.
        whole_image_share = 0.05 if progress < 0.8 else 0.8
        visual_tokens = PATCHES if rng.random() < whole_image_share else PATCHES // 4
        examples = [example(visual_tokens) for _ in range(BATCH)]
        embeddings, positions, rows, targets = zip(*examples, strict=True)
        lengths = [len(sequence) for sequence in embeddings]
        starts = torch.tensor([0, *lengths]).cumsum(0)
        packed_rows = torch.cat([own + start for own, start in zip(rows, starts, strict=False)])
        states = transformer.run_sequences(
            torch.cat(embeddings), lengths, torch.cat(positions), packed_rows
        )
        return cross_entropy(transformer.logits(states), torch.cat(targets))

    modules = nn.ModuleList([transformer, vision.projector_in, vision.projector_out])
    optimise("language", modules.parameters(), loss_at, steps)


def train(folder: Path, seed: int, tower_steps: int, language_steps: int, scene_count: int) -> None:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    tokenizer = export.make_tokenizer()
    vocab = tokenizer.get_vocab_size()
    config = TransformerConfig(
        num_layers=4,
        hidden_size=64,
        num_heads=2,
        num_kv_heads=2,
        intermediate_size=128,
        vocab_size=vocab,
        embedding_rows=vocab,
        rope_theta=10000.0,
        norm_eps=1e-5,
        max_positions=512,
    )
    transformer = Transformer(config)
    tiling = Tiling(TOWER.tile_size, TOWER.side, (), None, pool_images=False)
    vision = SiglipEncoder(TOWER, tiling, config.hidden_size)
    transformer.make_rotary_table()
    for _, weight in transformer.stored_tensors(LLADA_V.tensors):
        if weight.dim() == 1:
            nn.init.ones_(weight)
        else:
            nn.init.normal_(weight, std=0.06)
    nn.init.normal_(transformer.embedding.weight, std=0.3)
    nn.init.zeros_(vision.newline)
    nn.init.normal_(vision.embeddings.position_embedding.weight, std=0.1)

    pool = [scenes.make_scene("train", seed, index) for index in range(scene_count)]
    train_tower(vision, pool, rng, tower_steps)
    train_language(transformer, vision, tokenizer, pool, rng, language_steps)
    export.save(folder, transformer, vision, tokenizer)


def _holds_another_model(folder: Path) -> bool:
    config = folder / "config.json"
    if config.exists():
        return config.read_bytes() != (CHECKPOINT / config.name).read_bytes()
    return any(folder.glob("*.safetensors")) or any(folder.glob("tokenizer*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tower-steps", type=int, default=3000)
    parser.add_argument("--language-steps", type=int, default=10000)
    parser.add_argument("--scenes", type=int, default=20000)
    args = parser.parse_args()
    if _holds_another_model(args.folder):
        parser.error(f"{args.folder} holds another model, which would be overwritten")
    torch.set_num_threads(1)  # sums then run in one order, whatever the core count
    train(args.folder, args.seed, args.tower_steps, args.language_steps, args.scenes)


if __name__ == "__main__":
    main()
