"""Colour profiles. Stored values in a wide gamut, or in a printer's inks, are not sRGB's."""

import io

import numpy as np
from PIL import Image, ImageCms

from lown.errors import notify

# The mode of the pixels that a profile describes, by its colour space.
_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_ROUNDING = 2  # the many sRGB profiles differ from each other by this much, of 255


def transform_to_srgb(image: Image.Image, name: object) -> ImageCms.ImageCmsTransform | None:
    """Return what turns an image's stored colours into sRGB, or None if they need nothing."""
    if not image.info.get("icc_profile"):
        return None
    mode = "CMYK" if image.mode == "CMYK" else "RGB"
    if image.mode in ("1", "L", "LA"):
        mode = "L"
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        if _MODES.get(profile.profile.xcolor_space) != mode:
            return None  # it was left behind when the pixels were converted
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ImageCms.PyCMSError):
        notify(f"{name}: its colour profile is damaged, so it is read as sRGB, as viewers do")
        return None
    return transform if _changes_colours(transform) else None


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    levels = np.array([32, 96, 160, 224], np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    stored = Image.fromarray(colours).convert(transform.input_mode)
    change = np.asarray(transform.apply(stored), int) - np.asarray(stored.convert("RGB"))
    return bool(np.abs(change).max() > _ROUNDING)
