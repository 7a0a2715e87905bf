"""Changing a copy of a checkpoint, as a training script might have left it."""

import json

from safetensors.torch import load_file

from support import checkpoints


def edit_json(path, **changes):
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | changes))


def stored_tensors(folder):
    shards = folder.glob("model*.safetensors")
    return {name: t.clone() for shard in shards for name, t in load_file(shard).items()}


def rewrite(folder, config=None, tensors=None, shards=1):
    """Change a checkpoint's config and tensors. A tensor set to None is dropped."""
    stored = stored_tensors(folder) | (tensors or {})
    for path in list(folder.glob("model*.safetensors*")):
        path.unlink()
    settings = json.loads((folder / "config.json").read_text()) | (config or {})
    kept = {name: tensor for name, tensor in stored.items() if tensor is not None}
    return checkpoints.write_checkpoint(folder, settings, kept, shards)
