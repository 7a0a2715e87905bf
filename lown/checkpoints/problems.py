"""Gathering all that is wrong with a checkpoint, so that one error reports it."""

from collections.abc import Iterator
from contextlib import contextmanager

from lown.errors import INPUT_ERRORS


class Problems:
    """The refusals found so far."""

    def __init__(self) -> None:
        self._errors: dict[str, Exception] = {}  # by message, so that none is reported twice

    def add(self, message: str) -> None:
        self._errors.setdefault(message, ValueError(message))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Keep the refusal that ends the block, and go on after it."""
        try:
            yield
        except INPUT_ERRORS as error:
            self._errors.setdefault(str(error), error)

    def raise_if_any(self) -> None:
        errors = list(self._errors.values())
        if len(errors) == 1:
            raise errors[0]
        if errors:
            lines = [f"({number}) {error}" for number, error in enumerate(errors, 1)]
            kind = OSError if all(isinstance(error, OSError) for error in errors) else ValueError
            raise kind("\n".join([f"the checkpoint has {len(errors)} problems:", *lines]))
