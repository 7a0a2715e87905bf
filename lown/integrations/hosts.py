"""Recognising another library's decoder, a *host*, without importing that library."""

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

_DOCSTRINGS_COMMENTS_AND_SPACE = re.compile(r'""".*?"""|#[^\n]*|\s', re.DOTALL)


def is_a(host: object, class_name: str) -> bool:
    """Return whether the host's class has this name, or inherits from one that has."""
    return any(base.__name__ == class_name for base in type(host).__mro__)


def check_methods(host: object, module: str, versions: str, digests: Mapping[str, str]) -> None:
    """Refuse a host whose methods are not those that our step was written to match.

    A method's rule can change while its signature stays, so its code is compared. `digests` has
    the `code_digest` of each of the host's methods, and of "Class.method" for the other classes
    of `module`. `versions` names the releases that have them.
    """
    library = module.partition(".")[0]
    for name, digest in digests.items():
        if name in vars(host) and not _is_ours(vars(host)[name]):
            raise ValueError(
                f"something has replaced {name} on this {type(host).__name__}, and lown.apply "
                "would bypass it"
            )
        class_name, _, method = name.rpartition(".")
        owner = getattr(sys.modules.get(module), class_name, None) if class_name else type(host)
        if code_digest(getattr(owner, method, None)) != digest:
            installed = getattr(sys.modules.get(library), "__version__", "none")
            raise ValueError(
                f"lown.apply does not know this {type(host).__name__}'s {name}. It knows the one "
                f"in {library} {versions}, and the installed version is {installed}"
            )


def code_digest(function: Any) -> str | None:
    """Return a digest of a function's statements, or `None` if it has no source."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return None
    statements = _DOCSTRINGS_COMMENTS_AND_SPACE.sub("", source)
    return hashlib.sha256(statements.encode()).hexdigest()[:12]


def replace_method(host: object, name: str, function: Callable, backend: str | None) -> None:
    """Make `host.name(...)` call `function(host, backend, ...)`, until it is deleted."""
    method = functools.partial(function, host, backend)
    # Pipelines read a method's signature to see which options it takes.
    own_method = functools.partial(getattr(type(host), name), host)
    setattr(host, name, functools.update_wrapper(method, own_method))


def _is_ours(method: object) -> bool:
    return isinstance(method, functools.partial) and method.func.__module__.startswith("lown.")
