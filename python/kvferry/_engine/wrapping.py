"""Wraps methods of an engine's objects, where the engine has no hook."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any


def has_function(owner: Any, signature: str) -> bool:
    """Whether `owner` has a function that starts like "name(first, parameters)"."""
    name, _, listed = signature.rstrip(")").partition("(")
    expected, function = listed.replace(",", " ").split(), getattr(owner, name, None)
    if not callable(function):
        return False
    return list(inspect.signature(function).parameters)[: len(expected)] == expected


def wrap_method(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes a method of this one object call `around(method, ...)`."""
    method = getattr(owner, name)
    setattr(owner, name, update_wrapper(partial(around, method), method))
