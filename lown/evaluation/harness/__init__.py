"""lmms-eval's entry point. Every run of the harness loads it, so the model class is named only."""

from typing import Any


def manifests() -> list[Any]:
    from lmms_eval.models.registry_v2 import ModelManifest

    return [ModelManifest("lown", simple_class_path="lown.evaluation.harness.plugin.LownModel")]
