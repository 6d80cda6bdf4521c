"""Checks of arguments' types. Their values are checked in C++."""

import math
import operator
import reprlib
from collections.abc import Iterable
from numbers import Real
from typing import Any, TypeVar

from ._errors import InvalidArgument

T = TypeVar("T")


def wrong(name: str, value: object, expected: str) -> InvalidArgument:
    return InvalidArgument(f"{name} is {reprlib.repr(value)}; expected {expected}")


def integer(value: Any, name: str, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong(name, value, "an integer") from None
    if isinstance(value, bool) or number.bit_length() >= bits:
        raise wrong(name, value, f"an integer of {bits} bits")
    return number


def seconds(value: Any, name: str) -> float:
    if not isinstance(value, float | int | Real) or math.isnan(value):
        raise wrong(name, value, "a number of seconds")
    return float(value)


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise wrong(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise wrong(name, value, "a string without lone surrogates") from None
    if "\0" in value:
        raise wrong(name, value, "a string without NUL")
    return value


def instance(value: object, kind: type[T], name: str) -> T:
    if not isinstance(value, kind):
        raise wrong(name, value, f"a {kind.__name__}")
    return value


def listed(value: Any, lone: type, name: str) -> list[Any]:
    """The items of an iterable. One item of type `lone` counts as a list of it."""
    if isinstance(value, lone):
        return [value]
    if not isinstance(value, Iterable):
        raise wrong(name, value, f"a list of {lone.__name__}")
    return list(value)
