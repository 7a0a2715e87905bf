"""Which frames of a video a model sees."""

from dataclasses import dataclass

import numpy as np

MAX_FRAMES = 1024


@dataclass(frozen=True)
class FrameSampling:
    max_frames: int
    # Take this many frames a second while they fit. None always spreads `max_frames` evenly.
    fps: float | None = None

    def choose(self, total: int, rate: float) -> tuple[list[int], list[float]]:
        """The frames' indices, and their times as VidLaDA reckons them."""
        if self.fps is not None:
            step = max(round(rate / self.fps), 1)
            indices = range(0, total, step)
            if len(indices) <= self.max_frames:
                return list(indices), [index / step for index in indices]
        spread = np.linspace(0, total - 1, self.max_frames).astype(int).tolist()
        return spread, [index / rate for index in spread]


def time_instruction(duration: float, times: list[float]) -> str:
    """The text with which VidLaDA was trained to be told of the frames' times."""
    listed = ",".join(f"{time:.2f}s" for time in times)
    return (
        f"The video lasts for {duration:.2f} seconds, and {len(times)} frames are uniformly "
        f"sampled from it. These frames are located at {listed}. Please answer the following "
        "questions related to this video.\n"
    )
