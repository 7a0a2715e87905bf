"""LLaVA's vision side, as its checkpoints describe it: a SigLIP tower, and tiles on a canvas."""

import math
import re

from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.config import Config
from lown.models.preprocessor import read_statistics
from lown.vision.siglip import NEWLINE, SIGLIP_STATISTICS, TOWER, SiglipEncoder, TowerConfig
from lown.vision.tiling import Tiling

_VIDEO_ONLY = ", and it matters only for video"
# The heads and the layers of SigLIP's sizes, by their width. Released checkpoints have no
# vision_config, and their tower is so400m.
_KNOWN_TOWERS = {768: (12, 12), 1024: (16, 24), 1152: (16, 27)}
# transformers leaves these values out of a vision_config that it saves.
_DEFAULT_HEADS_AND_LAYERS = (12, 12)
_MOST_TILES_PER_SIDE = 64
_LARGEST_CANVAS_SIDE = 16384


def make_vision(
    checkpoint: Checkpoint, language_hidden_size: int, pool_images: bool
) -> SiglipEncoder:
    config = checkpoint.config
    config.require({"mm_projector_type": "mlp2x_gelu", "mm_use_im_start_end": False})
    config.require({"mm_spatial_pool_mode": "bilinear"}, "" if pool_images else _VIDEO_ONLY)
    is_flat = _merges_flat(checkpoint)
    if not is_flat:
        config.require({"mm_newline_position": "grid", "add_faster_video": False}, _VIDEO_ONLY)
    single_image_mode, max_map_tiles = _aspect_ratio(config)

    tower = _tower_config(checkpoint)
    _require_tile_size(checkpoint.preprocessor, tower.tile_size)
    mean, std = read_statistics(checkpoint.preprocessor, *SIGLIP_STATISTICS)
    tiling = Tiling(
        tile_size=tower.tile_size,
        side=tower.side,
        pinpoints=_pinpoints(config, tower.tile_size),
        max_map_tiles=max_map_tiles,
        pool_images=pool_images,
        single_image_mode=single_image_mode,
        is_flat=is_flat,
        pad_colour=tuple(int(channel * 255) for channel in mean),
    )
    return SiglipEncoder(tower, tiling, language_hidden_size, "meta", (mean, std))


def _merges_flat(checkpoint: Checkpoint) -> bool:
    """Return whether the tiles' tokens are simply put end to end, with no separator."""
    # Training makes the separator only for "spatial_unpad".
    likeliest = "spatial_unpad" if NEWLINE in checkpoint.shapes else "flat"
    key = "mm_patch_merge_type"
    stated = checkpoint.config.get(key, likeliest)
    if stated not in ("spatial_unpad", "flat"):
        checkpoint.config.refuse(key, "only 'spatial_unpad' and 'flat' are supported", likeliest)
        return likeliest == "flat"
    return stated == "flat"


def _aspect_ratio(config: Config) -> tuple[str, int | None]:
    """Return the mode for a single image, and the N of "anyres_max_N"."""
    likeliest = "anyres" if config.get("image_grid_pinpoints") else "square"
    key = "image_aspect_ratio"
    match = re.fullmatch(r"pad|square|anyres(?:_max_(\d+))?", str(config.get(key) or likeliest))
    if not match:
        config.refuse(key, "only anyres, anyres_max_N, pad and square are supported", likeliest)
        return likeliest, None
    return match[0].partition("_")[0], int(match[1]) if match[1] else None


def _tower_config(checkpoint: Checkpoint) -> TowerConfig:
    config = checkpoint.config
    layer_name = re.compile(re.escape(TOWER) + r"encoder\.layers\.(\d+)\.")
    stored_layers = len({match[1] for n in checkpoint.shapes if (match := layer_name.match(n))})
    if not stored_layers:
        name = config.get("mm_vision_tower", "SigLIP")
        raise ValueError(
            f"{checkpoint.folder}: this checkpoint lacks its vision tower ({name}), as it may if "
            "the tower was frozen in training. Add that model's vision_model tensors to it, under "
            f"names that start with {TOWER}"
        )
    hidden_size, _, patch_size, _ = checkpoint.shape(TOWER + "embeddings.patch_embedding.weight", 4)
    patches, _ = checkpoint.shape(TOWER + "embeddings.position_embedding.weight", 2)
    # so400m's tiles have 6 more rows and columns of pixels than its patches cover.
    usual_size = 384 if (patches, patch_size) == (729, 14) else math.isqrt(patches) * patch_size

    usual_heads, usual_layers = _KNOWN_TOWERS.get(hidden_size, (None, None))
    if usual_heads is None and "siglip" in str(config.get("vision_config.model_type")):
        usual_heads, usual_layers = _DEFAULT_HEADS_AND_LAYERS
    if config.get("vision_config.num_attention_heads", usual_heads) is None:
        raise ValueError(
            f"{config.where('vision_config')} must give num_attention_heads for a tower of "
            f"hidden size {hidden_size}, as config={{'vision_config': "
            "{'num_attention_heads': N}} (--config) can"
        )
    layers = _layers_to_run(checkpoint, stored_layers, usual_layers)
    return TowerConfig(
        num_layers=layers,
        skipped_layers=stored_layers - layers,
        hidden_size=hidden_size,
        num_heads=config.integer("vision_config.num_attention_heads", usual_heads),
        intermediate_size=checkpoint.shape(TOWER + "encoder.layers.0.mlp.fc1.weight", 2)[0],
        tile_size=config.integer("vision_config.image_size", usual_size, lowest=patch_size),
        patch_size=patch_size,
        activation=str(config.get("vision_config.hidden_act", TowerConfig.activation)),
        norm_eps=config.number("vision_config.layer_norm_eps", TowerConfig.norm_eps, highest=1),
    )


def _layers_to_run(checkpoint: Checkpoint, stored_layers: int, usual_layers: int | None) -> int:
    """Return how many of the stored layers run.

    The families' own training deletes the tower's last layer and its head, and runs all the rest
    whatever mm_vision_select_layer says. So that key counts only for a tower that is stored whole.
    """
    config = checkpoint.config
    key = "mm_vision_select_layer"
    whole_layers = config.get("vision_config.num_hidden_layers", usual_layers)
    if whole_layers is None:
        is_whole = any(name.startswith(TOWER + "head.") for name in checkpoint.shapes)
    else:
        is_whole = stored_layers == whole_layers
    if not is_whole and not config.overrides.has(key):
        return stored_layers
    # It indexes the embeddings, followed by the output of each layer of the whole tower.
    depth = stored_layers if is_whole else stored_layers + 1
    selected = config.integer(key, -1, lowest=-depth, highest=depth)
    layers = selected if selected >= 0 else depth + 1 + selected
    if not 0 < layers <= stored_layers:
        config.refuse(key, f"the tower is stored with {stored_layers} layers", instead=-2)
        return stored_layers
    return layers


def _require_tile_size(preprocessor: Config, tile_size: int) -> None:
    for key in ("size", "crop_size"):
        stated = preprocessor.get(key, tile_size)
        if isinstance(stated, dict):
            stated = list(stated.values())
        sides = stated if isinstance(stated, list) else [stated]
        if any(side not in (None, tile_size) for side in sides):
            preprocessor.refuse(key, f"the tower takes {tile_size} pixels a side", instead=None)


def _pinpoints(config: Config, tile_size: int) -> tuple[tuple[int, int], ...]:
    """Return the canvases, as (width, height)."""
    key = "image_grid_pinpoints"
    # It is a list of pairs, a string that spells one, or a range of grids: "(1x1),...,(6x6)".
    stated = str(config.get(key, []))
    sides = [int(number) for number in re.findall(r"\d+", stated)]
    if "x" in stated and len(sides) >= 2 and max(sides) <= _MOST_TILES_PER_SIDE:
        columns = range(sides[0], sides[-2] + 1)
        rows = range(sides[1], sides[-1] + 1)
        return tuple((column * tile_size, row * tile_size) for column in columns for row in rows)
    fit = all(side % tile_size == 0 and 0 < side <= _LARGEST_CANVAS_SIDE for side in sides)
    if len(sides) % 2 or not fit:
        example = [[tile_size, tile_size]]
        config.refuse(key, f"it must hold pairs of multiples of {tile_size}", instead=example)
        return ()
    return tuple(zip(sides[::2], sides[1::2], strict=True))
