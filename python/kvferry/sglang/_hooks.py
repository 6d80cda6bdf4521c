"""Wraps SGLang's functions and methods, and refuses a release in which they are not as expected."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from types import ModuleType
from typing import Any

from .._engine.wrapping import has_function

_SUPPORTED = re.compile(r"1\.0\.[1-9]")


class UnsupportedRelease(RuntimeError):
    def __init__(self, detail: str = "") -> None:
        super().__init__(
            f"kvferry supports SGLang 1.0.1 and the later 1.0 releases that its hooks fit, and "
            f"this is {version('sglang')}{f', where {detail}' if detail else ''}; run "
            "`pip install sglang==1.0.1`, or find a kvferry release for this one"
        )


def check_release() -> None:
    if not _SUPPORTED.match(version("sglang")):
        raise UnsupportedRelease()


def require(owner: Any, signature: str) -> str:
    """Checks that `owner` has a function such as "name(first, parameters)". Returns its name."""
    if not has_function(owner, signature):
        raise UnsupportedRelease(f"there is no {owner.__name__}.{signature}")
    return signature.partition("(")[0]


def wrap(owner: Any, signature: str, around: Callable[..., Any]) -> None:
    """Makes a class's method, or a module's function, call `around(original, ...)`."""
    name = require(owner, signature)
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if isinstance(owner, ModuleType):
        replace_everywhere(name, original, wrapper)
    elif isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod):
        setattr(owner, name, staticmethod(wrapper))
    else:
        setattr(owner, name, wrapper)


def replace_everywhere(name: str, original: Any, replacement: Any) -> None:
    """Also in those of SGLang's modules that have imported the name already."""
    for path, module in list(sys.modules.items()):
        if path.startswith("sglang.") and vars(module).get(name) is original:
            setattr(module, name, replacement)
