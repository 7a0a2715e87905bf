"""One of lmms-eval's requests as one of ours, and our answer as its tasks expect it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from lown.decoding.lengths import MAX_GEN_LENGTH
from lown.engine.planning import check_options
from lown.errors import check_choice
from lown.evaluation.harness.presets import Preset
from lown.files.conversations import interleave_media
from lown.files.folders import VIDEO_SUFFIXES
from lown.request import OPTIONS, Request, check_option_name, read_option

# What tasks written for autoregressive models carry. These have a meaning here too.
_TRANSLATED = ("max_new_tokens", "do_sample", "until", "stop_sequences")
# These apply only to sampling. The others never apply. Each is harmless at the values given.
_SAMPLING = {"top_p": (None, 0, 1), "top_k": (None, 0, -1)}
_NOT_APPLYING: Mapping[str, tuple[object, ...]] = {
    "num_beams": (None, 1),
    "repetition_penalty": (None, 1),
    "presence_penalty": (None, 0),
    "frequency_penalty": (None, 0),
    "skip_special_tokens": (None, True),
    "image_aspect_ratio": (None,),
    "visual_cot": (None, False),
}
# The harness gives this to tasks that name no stop; it would cut reasoning and captions short.
_DEFAULT_UNTIL = ["\n\n"]
_IMAGE_MARK = "<image>"
_VIDEO_SUFFIXES = (*VIDEO_SUFFIXES, ".ts")  # in a folder, that one may be source code


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in their own types. The harness gives -1 as -1.0, and None as text."""
    options: dict[str, Any] = {}
    for name, value in given.items():
        check_choice("option", check_option_name(name), OPTIONS)
        if str(value) == "None":
            options[name] = None
        elif isinstance(value, dict):  # a schema, from a task's YAML
            options[name] = read_option(name, json.dumps(value))
        elif isinstance(value, list):
            options[name] = value
        else:
            options[name] = read_option(name, str(value))
    return options


def _stop_strings(gen_kwargs: Mapping[str, Any]) -> list[str]:
    strings = []
    for name in ("until", "stop_sequences"):
        given = gen_kwargs.get(name) or []
        if isinstance(given, str):
            strings.append(given)
        elif name != "until" or given != _DEFAULT_UNTIL:
            strings.extend(given)
    return strings


@dataclass(frozen=True)
class TaskQuestion:
    """A task's text, and the options that it is decoded with."""

    context: str
    options: dict[str, Any]
    preset: Preset | None
    until: tuple[str, ...]
    ignored: tuple[str, ...]  # the task's settings that do not apply, as "name=value"

    @classmethod
    def read(
        cls,
        context: str,
        gen_kwargs: Mapping[str, Any],
        preset: Preset | None,
        options: Mapping[str, Any],
    ) -> "TaskQuestion":
        """Return the question with its options.

        Each source overrides those before it: the task's generic keys, the preset, model_args,
        and our own keys in gen_kwargs.
        """
        generic_names = {*_TRANSLATED, *_SAMPLING, *_NOT_APPLYING}
        own = read_options({k: v for k, v in gen_kwargs.items() if k not in generic_names})
        generic = {"temperature": own.pop("temperature", 0.0)}
        if gen_kwargs.get("do_sample") is False:
            generic["temperature"] = 0.0
        chosen = {**(preset.options if preset else {}), **options, **own}
        if "max_new_tokens" in gen_kwargs and not chosen.get("max_tokens"):
            generic["gen_length"] = int(gen_kwargs["max_new_tokens"])
            if generic["gen_length"] > MAX_GEN_LENGTH and "gen_length" not in chosen:
                raise ValueError(
                    f"the task asks for {generic['gen_length']} tokens, and a response holds at "
                    f"most {MAX_GEN_LENGTH}: add a preset, or gen_length and steps, to --model_args"
                )
        final = {**generic, **chosen}

        ignored = []
        for name, harmless in {**_SAMPLING, **_NOT_APPLYING}.items():
            value = gen_kwargs.get(name)
            if value in harmless or name in chosen:
                continue
            if name in _SAMPLING and final["temperature"]:
                final |= read_options({name: value})
            else:
                ignored.append(f"{name}={value}")
        check_options(Request("", **final))  # a bad option is the run's error, and no sample's
        until = [] if preset and preset.trims_as_llada_v else _stop_strings(gen_kwargs)
        return cls(context, final, preset, tuple(until), tuple(ignored))

    def repeated(self, copy: int) -> "TaskQuestion":
        """Return a copy with a seed of its own. Where no seed is given, each copy draws one."""
        if self.options.get("seed") is None:
            return self
        seed = (self.options["seed"] + copy) % 2**63
        return replace(self, options={**self.options, "seed": seed})

    def request(self, visuals: Sequence[Any], think_switch: str | None) -> Request:
        context = self.context
        if self.preset and self.preset.first_image_only:
            visuals = visuals[:1]
            context = context.replace(_IMAGE_MARK, "")
        has_video = any(map(_is_video, visuals))
        if has_video and len(visuals) > 1:
            raise ValueError("a request may have one video, or any number of images, but not both")
        prompt: Any = context
        texts = context.split(_IMAGE_MARK)
        if visuals and len(texts) == len(visuals) + 1:  # the harness's way of placing images
            prompt = [{"role": "user", "content": interleave_media(texts, "image")}]
        elif self.preset and self.preset.think and think_switch:
            prompt += think_switch.format(self.preset.think)
        if has_video:
            return Request(prompt, video=visuals[0], **self.options)
        return Request(prompt, list(visuals), **self.options)

    def answer(self, text: str) -> str:
        for stop in filter(None, self.until):
            text = text.partition(stop)[0]
        if self.preset is None or not self.preset.trims_as_llada_v:
            return text
        if "max_frames" in self.preset.others:  # for video, what follows the reasoning is scored
            text = text.rpartition("</think>")[2]
        if self.preset.parse_choice:
            from lmms_eval.tasks._task_utils.mcq_extract import extract_mcq_answer

            return extract_mcq_answer(text) or text
        return text.removesuffix(".").strip()


def _is_video(visual: Any) -> bool:
    return isinstance(visual, str) and PurePath(visual).suffix.lower() in _VIDEO_SUFFIXES
