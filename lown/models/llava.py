"""LLaVA's vision side, as its checkpoints describe it: a SigLIP tower, and tiles on a canvas."""

import re

from lown.checkpoints.checkpoint import Checkpoint
from lown.errors import check_integer, check_number
from lown.vision.siglip import TOWER, SiglipEncoder, TowerConfig
from lown.vision.tiling import Tiling

_SUPPORTED = {
    "mm_projector_type": "mlp2x_gelu",
    "mm_patch_merge_type": "spatial_unpad",
    "mm_newline_position": "grid",
    "mm_spatial_pool_mode": "bilinear",
    "mm_use_im_start_end": False,
    "add_faster_video": False,
}
# Released checkpoints have no vision_config. Their tower is SigLIP so400m, of this width.
_RELEASED_TOWER = {1152: {"num_attention_heads": 16, "image_size": 384}}


def make_vision(checkpoint: Checkpoint, language_width: int, pool_images: bool) -> SiglipEncoder:
    checkpoint.require(_SUPPORTED)
    tower = _tower_config(checkpoint)
    return SiglipEncoder(tower, _tiling(checkpoint, tower, pool_images), language_width, "meta")


def _tower_config(checkpoint: Checkpoint) -> TowerConfig:
    width, _, patch_size, _ = checkpoint.shape(TOWER + "embeddings.patch_embedding.weight", 4)
    stated = checkpoint.config.get("vision_config") or _RELEASED_TOWER.get(width)
    where = f"{checkpoint.config_path}: vision_config"
    if not isinstance(stated, dict):
        raise ValueError(
            f"{where} must give num_attention_heads and image_size for a tower of width {width}"
        )
    layer = re.compile(re.escape(TOWER) + r"encoder\.layers\.(\d+)\.")
    return TowerConfig(
        layers=len({match[1] for name in checkpoint.shapes if (match := layer.match(name))}),
        width=width,
        heads=check_integer(f"{where}.num_attention_heads", stated.get("num_attention_heads"), 1),
        ffn_width=checkpoint.shape(TOWER + "encoder.layers.0.mlp.fc1.weight", 2)[0],
        tile_size=check_integer(f"{where}.image_size", stated.get("image_size"), patch_size),
        patch_size=patch_size,
        activation=str(stated.get("hidden_act", TowerConfig.activation)),
        norm_eps=check_number(
            f"{where}.layer_norm_eps", stated.get("layer_norm_eps", TowerConfig.norm_eps), 1
        ),
    )


def _tiling(checkpoint: Checkpoint, tower: TowerConfig, pool_images: bool) -> Tiling:
    stated = checkpoint.config.get("image_grid_pinpoints") or []
    # A list of pairs, a string that spells one, or a range of grids: "(1x1),...,(6x6)".
    sizes = [int(number) for number in re.findall(r"\d+", str(stated))]
    if "x" in str(stated) and len(sizes) >= 2 and max(sizes) <= 64:
        columns, rows = range(sizes[0], sizes[-2] + 1), range(sizes[1], sizes[-1] + 1)
        sizes = [n * tower.tile_size for column in columns for row in rows for n in (column, row)]
    if len(sizes) % 2 or any(size % tower.tile_size or not 0 < size <= 16384 for size in sizes):
        raise ValueError(
            f"{checkpoint.config_path}: image_grid_pinpoints must be pairs of multiples of "
            f"{tower.tile_size}"
        )
    limit = re.fullmatch(r"anyres_max_(\d+)", str(checkpoint.config.get("image_aspect_ratio")))
    pinpoints = tuple(zip(sizes[::2], sizes[1::2], strict=True))
    return Tiling(
        tile_size=tower.tile_size,
        side=tower.side,
        pinpoints=pinpoints,
        max_map_tiles=int(limit[1]) if limit else None,
        pool_images=pool_images,
        single_image_mode=_single_image_mode(checkpoint),
    )


def _single_image_mode(checkpoint: Checkpoint) -> str:
    stated = str(checkpoint.config.get("image_aspect_ratio") or "anyres")
    if not (match := re.fullmatch(r"(pad|square)|(anyres)(_max_\d+)?", stated)):
        raise ValueError(
            f"{checkpoint.config_path}: image_aspect_ratio {stated!r} is not anyres, pad or square"
        )
    return match[1] or match[2]
