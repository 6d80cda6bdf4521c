"""Checks the types of arguments. The C++ library checks their values."""

import math
import operator
import os
import reprlib
from numbers import Real
from typing import Any, TypeVar

from ._errors import InvalidArgument

T = TypeVar("T")

_LAYER_IDS = 1 << 16


def invalid_value(name: str, value: object, expected: str) -> InvalidArgument:
    """Makes the error for an argument `name` whose `value` is not what was `expected`."""
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        shown = "too long to show"
    return InvalidArgument(f"{name} is {shown}; expected {expected}")


def integer(value: Any, name: str, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid_value(name, value, "an integer") from None
    if isinstance(value, bool) or number.bit_length() >= bits:
        raise invalid_value(name, value, f"an integer of {bits} bits")
    return number


def seconds(value: Any, name: str) -> float:
    if isinstance(value, float | int | Real) and not isinstance(value, bool):
        try:
            if not math.isnan(value):
                return float(value)
        except OverflowError:
            pass
    raise invalid_value(name, value, "a number of seconds")


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise invalid_value(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise invalid_value(name, value, "a string without lone surrogates") from None
    if "\0" in value:
        raise invalid_value(name, value, "a string without NUL")
    return value


def path(value: Any, name: str) -> bytes:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeEncodeError):
        encoded = b""
    if not encoded or b"\0" in encoded:
        raise invalid_value(name, value, "a path")
    return encoded


def secret(value: object) -> str:
    """Like `text`, but the error message does not show the value."""
    try:
        return text(value, "secret")
    except InvalidArgument:
        pass
    raise InvalidArgument(
        f"secret is an unusable {type(value).__name__}; expected a str without NUL or surrogates"
    )


def meta(value: Any) -> bytes:
    if value is None:
        return b""
    if not isinstance(value, bytes | bytearray | memoryview):
        raise invalid_value("meta", value, "bytes")
    return bytes(value)


def tokens(value: Any) -> range:
    """Converts a token count, or a range with step 1, to a range."""
    if not isinstance(value, range):
        if not hasattr(value, "__index__"):
            raise invalid_value("tokens", value, "an integer or a range")
        return range(integer(value, "tokens"))
    if value.step != 1:
        raise invalid_value("tokens", value, "a range with step 1")
    return range(integer(value.start, "tokens"), integer(value.stop, "tokens"))


def layers(value: Any) -> list[int]:
    if isinstance(value, range):
        # One id over the limit is enough for C++ to refuse a huge range.
        value = value[: _LAYER_IDS + 1]
    ids = items(value, "layers", "a range or list of layer ids")
    return [integer(layer, "a layer id", bits=32) for layer in ids]


def instance(value: object, kind: type[T], name: str) -> T:
    if not isinstance(value, kind):
        raise invalid_value(name, value, f"a {kind.__name__}")
    return value


def items(value: Any, name: str, expected: str) -> list[Any]:
    try:
        iterator = iter(value)
    except TypeError:
        raise invalid_value(name, value, expected) from None
    return list(iterator)


def as_list(value: Any, single: type, name: str) -> list[Any]:
    """The items of an iterable. A lone value of type `single` becomes a list of one."""
    if isinstance(value, single):
        return [value]
    return items(value, name, f"a list of {single.__name__}")
