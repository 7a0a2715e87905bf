"""Which frames of a video a model sees."""

from dataclasses import dataclass

import numpy as np

MAX_FRAMES = 1024
# VidLaDA tells frames that are about a second apart as whole seconds. This is "about".
_WHOLE_SECOND_TOLERANCE = 0.05


@dataclass(frozen=True)
class FrameSampling:
    """A rule for choosing frames. Each method returns their indices and their times."""

    max_frames: int
    # Take this many frames a second while they fit. None always spreads `max_frames` evenly.
    fps: float | None = None

    def choose(self, total: int, rate: float) -> tuple[list[int], list[float]]:
        """Return the frames that VidLaDA's own code takes among `total` at a constant rate."""
        if self.fps is not None:
            step = max(round(rate / self.fps), 1)
            indices = range(0, total, step)
            if len(indices) <= self.max_frames:
                is_one_per_second = abs(step / rate - 1) <= _WHOLE_SECOND_TOLERANCE
                told_rate = step if is_one_per_second else rate
                return list(indices), [index / told_rate for index in indices]
        spread = np.linspace(0, total - 1, self.max_frames).astype(int).tolist()
        return spread, [index / rate for index in spread]

    def choose_by_time(self, times: np.ndarray) -> tuple[list[int], list[float]]:
        """Return the frames nearest to evenly spaced moments. `times` ascend from 0."""
        if self.fps is not None and times[-1] * self.fps < self.max_frames:
            moments = np.arange(int(times[-1] * self.fps) + 1) / self.fps
            indices = np.unique(_nearest(times, moments))
        else:
            indices = _nearest(times, np.linspace(0, times[-1], self.max_frames))
        return indices.tolist(), times[indices].tolist()


def _nearest(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    halfway = (times[:-1] + times[1:]) / 2
    return np.searchsorted(halfway, moments)


def time_instruction(duration: float, times: list[float]) -> str:
    """Return the text that tells the frames' times, in the words of VidLaDA's training."""
    listed = ",".join(f"{time:.2f}s" for time in times)
    return (
        f"The video lasts for {duration:.2f} seconds, and {len(times)} frames are uniformly "
        f"sampled from it. These frames are located at {listed}. Please answer the following "
        "questions related to this video.\n"
    )
