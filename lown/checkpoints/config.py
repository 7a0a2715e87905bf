"""A checkpoint's settings: its JSON files, under an adapter's, under the `config` option."""

import json
import reprlib
import shlex
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lown.checkpoints import files
from lown.checkpoints.problems import Problems
from lown.errors import check_flag, check_integer, check_number, suggestion

_OPTION = "the `config` option"


def config_advice(key: str, value: object) -> str:
    """Return the argument and the flag that give a key this value."""
    text = value if isinstance(value, str) else json.dumps(value)
    return f"config={ {key: value}!r} (--config {shlex.quote(f'{key}={text}')})"


class Overrides:
    """The values of the `config` option. It remembers which keys the loader has asked for."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.values = dict(values or {})
        self._asked: set[str] = set()

    def has(self, key: str) -> bool:
        self._asked.add(key)
        return key in self.values

    def check_used(self, stored_keys: Sequence[str]) -> None:
        """Raise for a key that no file has and nothing reads, since it is probably a typo."""
        for key in sorted(self.values.keys() - self._asked):
            if key not in stored_keys:
                hint = suggestion(key, sorted(self._asked))
                raise ValueError(f"{_OPTION}: unknown key {reprlib.repr(key)}: {hint}")
            warnings.warn(f"{_OPTION}: {key} has no effect, since nothing reads it", stacklevel=2)


class Config:
    """Layers of settings. The first that has a key decides, and the `config` option comes first.

    Args:
        layers: each file's values, by the file's path. There is at least one.
        overrides: the `config` option. An object in it is merged into the stored one.
        problems: takes the refusals of `require`.
    """

    def __init__(
        self, layers: Mapping[Path, Mapping[str, Any]], overrides: Overrides, problems: Problems
    ) -> None:
        self._layers = dict(layers)
        self.overrides = overrides
        self._problems = problems

    def under(self, path: Path) -> "Config":
        """Return these settings with another file's laid over them."""
        layers = {path: files.read_json_object(path), **self._layers}
        return Config(layers, self.overrides, self._problems)

    @property
    def stored_keys(self) -> list[str]:
        return [key for values in self._layers.values() for key in values]

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's value, or `default` if it is absent or null. "a.b" is a key inside "a"."""
        outer, _, inner = key.partition(".")
        value = next((values[outer] for values in self._layers.values() if outer in values), None)
        if self.overrides.has(outer):
            given = self.overrides.values[outer]
            value = value | given if isinstance(value, dict) and isinstance(given, dict) else given
        if inner and value is not None:
            if not isinstance(value, dict):
                raise ValueError(f"{self.where(outer)} must be an object")
            value = value.get(inner)
        return default if value is None else value

    def choose_key(self, *keys: str) -> str:
        """Return whichever of a setting's several names the first layer that states it uses."""
        for values in (self.overrides.values, *self._layers.values()):
            for key in keys:
                outer, _, inner = key.partition(".")
                value = values.get(outer)
                if inner:
                    value = value.get(inner) if isinstance(value, dict) else None
                if value is not None:
                    return key
        return keys[0]

    def where(self, key: str) -> str:
        """Return a key's name for a message, after the file that states it."""
        outer = key.partition(".")[0]
        if outer in self.overrides.values:
            return f"{_OPTION}: {key}"
        paths = [path for path, values in self._layers.items() if outer in values]
        return f"{(paths or list(self._layers))[0]}: {key}"

    def integer(
        self, key: str, default: int | None = None, lowest: int = 1, highest: int = 2**63 - 1
    ) -> int:
        return check_integer(self.where(key), self._stated(key, default), lowest, highest)

    def number(self, key: str, default: float | None = None, highest: float = 1e12) -> float:
        return check_number(self.where(key), self._stated(key, default), highest)

    def flag(self, key: str, default: bool) -> bool:
        return check_flag(self.where(key), self.get(key, default))

    def _stated(self, key: str, default: object) -> Any:
        value = self.get(key, default)
        if value is None:
            raise ValueError(f"{self.where(key)} is missing; give it in {_OPTION} (--config)")
        return value

    def require(self, supported: Mapping[str, object], note: str = "") -> None:
        """Refuse each key that asks for arithmetic that this package does not have."""
        for key, value in supported.items():
            if self.get(key) not in (None, value):
                self.refuse(key, f"only {value!r} is supported{note}", instead=value)

    def refuse(self, key: str, reason: str, instead: object) -> None:
        """Add a refusal of a key's value, which names the way to load with another value."""
        outer, _, inner = key.partition(".")
        advice = config_advice(outer, {inner: instead} if inner else instead)
        where = f"{self.where(outer)}: {inner}" if inner else self.where(key)
        self._problems.add(
            f"{where} is {reprlib.repr(self.get(key))}; {reason}. To load it all the "
            f"same, give {advice}"
        )


def read_config(folder: Path, overrides: Overrides, problems: Problems) -> Config:
    """Return a folder's config.json, under the `config` option."""
    path = folder / files.CONFIG
    return Config({path: files.read_json_object(path)}, overrides, problems)


def read_preprocessor(folders: Sequence[Path], overrides: Overrides, problems: Problems) -> Config:
    """Return the image processor's settings. An earlier folder's replace a later one's."""
    layers = {}
    for folder in folders:
        path = folder / files.PROCESSOR_CONFIG
        if isinstance(nested := files.read_optional_json(path).get("image_processor"), dict):
            layers[path] = nested
        path = folder / files.PREPROCESSOR_CONFIG
        layers[path] = files.read_optional_json(path)
    return Config(layers, overrides, problems)
