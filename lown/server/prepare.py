"""From a request's body to its plans, on threads, so that no client waits for another's pictures.

The work is cut into tasks of one picture each. A client that leaves has no further task started.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lown.engine.planning import Plan
from lown.errors import INPUT_ERRORS, OutOfMemoryError, collect_notices, explain_out_of_memory
from lown.models.loaded import LoadedModel
from lown.server import media
from lown.server.config import ServerConfig
from lown.server.downloads import download_media
from lown.server.errors import bad_media, reworded
from lown.server.question import Question, compile_question_format, plan_question, read_question
from lown.server.schema import Body, parse_body
from lown.server.uploads import SMALL_BYTES, Charge
from lown.text.messages import Media
from lown.vision import pdf
from lown.vision.sampling import MAX_FRAMES
from lown.vision.sources import TOO_MANY_IMAGES, HeldPages, hold_pages

# Each size of work has its own threads. Light work then never queues behind heavy work, and few
# large pictures are in memory at once.
_SPARE_CORES = max((os.cpu_count() or 1) - 1, 1)  # one is left to the engine
THREADS = {
    "light": 4,
    "photo": min(_SPARE_CORES, 4),
    "huge": 1,
    "video": min(_SPARE_CORES, 2),
    # PDFium draws one page at a time, and other pictures should not wait for it.
    "pdf": 1,
}
_MAX_LIGHT_PIXELS = 2**20
_MAX_PHOTO_PIXELS = 2**24
Value = TypeVar("Value")


class Lanes:
    """The threads that parse bodies, plan requests, compile formats and read pictures."""

    def __init__(self, max_requests: int) -> None:
        # Each request may have a thread for its format, so that a known one waits for no other.
        threads = THREADS | {"format": max_requests}
        self.executors = {
            lane: ThreadPoolExecutor(count, f"lown-{lane}") for lane, count in threads.items()
        }

    def close(self) -> None:
        for executor in self.executors.values():
            executor.shutdown(cancel_futures=True)


@dataclass
class Preparation:
    """One request's way from its body to its plan. It gathers the notices on that way."""

    lanes: Lanes
    loaded: LoadedModel
    config: ServerConfig
    charge: Charge
    notices: list[str]

    async def read(self, schema: type[Body], data: bytearray) -> tuple[Question, list[Media]]:
        """Return a body's question, and its images or video. `data` is emptied."""

        def read() -> tuple[Question, list[Media]]:
            body = parse_body(schema, data)
            data.clear()
            return read_question(body, self.loaded, self.config)

        return await self.run(_lane_for_bytes(len(data)), read)

    async def plan(self, question: Question, parts: Sequence[Media]) -> Plan:
        """Return a question's plan, with its pixels read. Whatever is wrong with it raises here."""
        downloads = await download_media(parts, self.charge, self.config)
        has_video = any(part.kind == "video" for part in parts)
        with media.video_file() if has_video else nullcontext() as video:
            images = []
            if video:
                max_pixels = self.config.max_image_pixels
                await self.run("video", media.save_video, parts[0], downloads[0], video, max_pixels)
                origins = [(parts[0], "video")]  # each visual's part and lane
            else:
                origins = []
                for part, download in zip(parts, downloads, strict=True):
                    image, lane = await self.hold_pages(part, download)
                    images.append(image)
                    origins += [(part, lane)] * len(image.pages)
                    if len(origins) > MAX_FRAMES:
                        raise bad_media(part, TOO_MANY_IMAGES)
            if question.format:
                await self._compile_format(question)
            plan = await self._plan(question, images, video)

            tiles = []
            for visual, (part, lane) in zip(plan.visuals, origins, strict=True):
                with media.naming_errors(part, video):
                    tiles.append(await self.run(lane, plan.read_visual, visual))
        notices = (*self.notices, *plan.notices)
        self.notices = [media.without_path(notice, video) for notice in notices]
        return plan.with_tiles(tiles)

    async def hold_pages(self, part: Media, download: bytes | None) -> tuple[HeldPages, str]:
        """Return an image's pages, whose sizes are known, and the lane that suits them."""
        lane = _lane_for_bytes(len(download or part.source))
        data = await self.run(lane, media.read_bytes, part, download)
        if data.startswith(pdf.SIGNATURE):
            lane = "pdf"
        max_pixels = self.config.max_image_pixels
        num_pixels = await self.run(lane, media.check_image, part, data, max_pixels)
        if lane != "pdf" and num_pixels > _MAX_LIGHT_PIXELS:
            lane = "photo" if num_pixels <= _MAX_PHOTO_PIXELS else "huge"
        # Some formats must be decoded to learn which way is up.
        with media.naming_errors(part):
            return await self.run(lane, hold_pages, data), lane

    async def _compile_format(self, question: Question) -> None:
        stop = threading.Event()
        arguments = (question, self.loaded, self.config, stop)
        try:
            await self.run("format", compile_question_format, *arguments)
        finally:
            stop.set()  # if the client has left, its thread is still at work

    async def _plan(self, question: Question, images: list[HeldPages], video: Path | None) -> Plan:
        arguments = (question, images, video, self.loaded, self.config)
        try:
            return await self.run("video" if video else "light", plan_question, *arguments)
        except OutOfMemoryError:
            raise
        except INPUT_ERRORS as error:
            raise reworded(error, partial(media.without_path, path=video)) from None

    async def run(self, lane: str, work: Callable[..., Value], *arguments: Any) -> Value:
        """Do the work on a thread of the lane, and return its value."""

        def run() -> Value:
            with collect_notices() as notices:
                value = work(*arguments)
            self.notices += notices
            return value

        with explain_out_of_memory("send fewer or smaller images, or try again shortly"):
            return await asyncio.get_running_loop().run_in_executor(self.lanes.executors[lane], run)


def _lane_for_bytes(size: int) -> str:
    return "light" if size <= SMALL_BYTES else "photo"
