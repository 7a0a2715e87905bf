"""The settings of preprocessor_config.json that every family with a tower shares."""

from lown.checkpoints.config import Config
from lown.errors import check_number

Channels = tuple[float, ...]  # red, green and blue

_SUPPORTED = {
    "resample": 3,  # bicubic
    "rescale_factor": 1 / 255,
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "do_center_crop": False,
}


def read_statistics(
    preprocessor: Config, usual_mean: Channels, usual_std: Channels
) -> tuple[Channels, Channels]:
    """Return each channel's mean and standard deviation, and refuse other steps on the pixels."""
    preprocessor.require(_SUPPORTED)
    mean = _channels(preprocessor, "image_mean", usual_mean, zero=True)
    std = _channels(preprocessor, "image_std", usual_std, zero=False)
    return mean, std


def _channels(preprocessor: Config, key: str, usual: Channels, zero: bool) -> Channels:
    values = preprocessor.get(key, usual)
    if isinstance(values, (int, float)):
        values = [values] * 3
    where = preprocessor.where(key)
    if not isinstance(values, (list, tuple)) or len(values) != 3:
        raise ValueError(f"{where} must be three numbers, for red, green and blue")
    return tuple(check_number(where, value, 1, zero=zero) for value in values)
