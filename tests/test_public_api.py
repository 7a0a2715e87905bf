"""Programs are written against these names, so a release may add to them but change none.

After adding one, run `python -m tests.test_public_api` and check that the diff only adds lines.
"""

import argparse
import dataclasses
import inspect
from pathlib import Path

import lown
import lown.evaluation
import lown_kernels
from lown.cli import make_parser

PINNED = Path(__file__).with_name("public_api.txt")


def parameters(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        stars = "**" * (parameter.kind is parameter.VAR_KEYWORD)
        if parameter.name != "self":
            yield f"{name}({f'{place}: ' * positional}{stars}{parameter.name}{default})"


def surface():
    for module in (lown, lown.evaluation, lown_kernels):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from parameters(path, value) if inspect.isfunction(value) else [path]
            if not inspect.isclass(value):
                continue
            if value in (lown.Request, lown.evaluation.Sample, lown_kernels.KVViews):
                yield from parameters(path, value.__init__)
            elif dataclasses.is_dataclass(value):
                yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
            for member, attribute in vars(value).items():
                if inspect.isfunction(attribute) and not member.startswith("_"):
                    yield from parameters(f"{path}.{member}", attribute)
                elif isinstance(attribute, property):
                    yield f"{path}.{member}"
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            yield from (
                f"lown {command} {flag}" for flag in action.option_strings or [action.dest.upper()]
            )


def test_the_public_names_arguments_and_flags_are_pinned():
    assert sorted(set(surface())) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
