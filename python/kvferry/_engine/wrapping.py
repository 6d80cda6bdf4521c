"""Wraps methods of an engine's objects, where the engine has no hook."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any


def wrap_method(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes a method of this one object call `around(method, ...)`."""
    method = getattr(owner, name)
    setattr(owner, name, update_wrapper(partial(around, method), method))
