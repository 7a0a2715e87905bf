"""One of lmms-eval's requests as one of ours, and our answer as its tasks expect it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from lown.errors import check_choice
from lown.evaluation.harness.presets import Preset
from lown.request import OPTIONS, Request, read_option

_VIDEO_SUFFIXES = (
    ".mp4",
    ".webm",
    ".mkv",
    ".avi",
    ".mov",
    ".m4v",
    ".flv",
    ".mpg",
    ".mpeg",
    ".ts",
    ".wmv",
)
# Tasks written for autoregressive models carry these. Only the first three can apply here.
_GENERIC = (
    "max_new_tokens",
    "until",
    "do_sample",
    "top_p",
    "top_k",
    "num_beams",
    "image_aspect_ratio",
)
# The harness gives this to tasks that name no stop; it would cut reasoning and captions short.
_DEFAULT_UNTIL = ["\n\n"]


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The harness guesses types (-1 arrives as -1.0, None as text), so read scalars anew."""
    return {
        check_choice("option", name, OPTIONS): (
            None
            if str(value) == "None"
            else value
            if isinstance(value, list)
            else read_option(name, str(value))
        )
        for name, value in given.items()
    }


@dataclass(frozen=True)
class Question:
    context: str
    options: dict[str, Any]
    preset: Preset | None
    until: tuple[str, ...]

    @classmethod
    def read(
        cls,
        context: str,
        gen_kwargs: Mapping[str, Any],
        preset: Preset | None,
        options: Mapping[str, Any],
    ) -> "Question":
        """Later wins: the task's generic keys, the preset, model_args, our keys in gen_kwargs."""
        own = read_options(
            {name: value for name, value in gen_kwargs.items() if name not in _GENERIC}
        )
        generic = {"temperature": own.pop("temperature", 0.0)}
        if gen_kwargs.get("do_sample") is False:
            generic["temperature"] = 0.0
        if "max_new_tokens" in gen_kwargs:
            generic["gen_length"] = int(gen_kwargs["max_new_tokens"])
        until = gen_kwargs.get("until") or []
        until = (
            []
            if preset or until == _DEFAULT_UNTIL
            else [until]
            if isinstance(until, str)
            else until
        )
        return cls(
            context,
            {**generic, **(preset.options if preset else {}), **options, **own},
            preset,
            tuple(until),
        )

    def request(self, visuals: Sequence[Any], think_switch: str | None) -> Request:
        is_video = [
            isinstance(v, str) and PurePath(v).suffix.lower() in _VIDEO_SUFFIXES for v in visuals
        ]
        if any(is_video) and len(visuals) > 1:
            raise ValueError("a request may have one video, or any number of images, but not both")
        prompt: Any = self.context
        texts = self.context.split("<image>")
        if visuals and len(texts) == len(visuals) + 1:  # the harness's way of placing images
            parts: list[Any] = []
            for text in texts:
                # Images that open the message get their spaces and newline from the chat layout.
                if text := text if any(isinstance(part, str) for part in parts) else text.lstrip():
                    parts.append(text)
                parts.append({"type": "image"})
            parts.pop()
            prompt = [{"role": "user", "content": parts}]
        elif self.preset and self.preset.think and think_switch:
            prompt += think_switch.format(self.preset.think)
        if any(is_video):
            return Request(prompt, video=visuals[0], **self.options)
        return Request(prompt, list(visuals), **self.options)

    def answer(self, text: str) -> str:
        for stop in filter(None, self.until):
            text = text.partition(stop)[0]
        if self.preset is None:
            return text
        if (
            "max_frames" in self.preset.others
        ):  # the video protocol scores what follows the reasoning
            text = text.rpartition("</think>")[2]
        if self.preset.parse_choice:
            from lmms_eval.tasks._task_utils.mcq_extract import extract_mcq_answer

            return extract_mcq_answer(text) or text
        return text.removesuffix(".").strip()  # as LLaDA-V's own evaluation does
