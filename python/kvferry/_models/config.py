"""Checked access to the fields of a config.json, with a record of which were read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from .._checks import invalid_value
from .._errors import InvalidArgument

T = TypeVar("T")

MAX_COUNT = 1 << 16
MAX_TOKENS = 1 << 30


class Config:
    """One JSON object. A field that is null counts as absent.

    Where a method takes several names, they are alternative spellings of one field, with the usual
    spelling first.
    """

    def __init__(self, fields: Mapping[str, Any], prefix: str = "") -> None:
        self._fields = fields
        self._prefix = prefix
        self._read: set[str] = set()
        self._sections: dict[str, Config] = {}

    def __contains__(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def get(self, name: str) -> Any:
        self._read.add(name)
        return self._fields.get(name)

    def missing(self, name: str) -> InvalidArgument:
        return InvalidArgument(f"it has no {self._prefix}{name}")

    def optional_count(self, *names: str, minimum: int = 1, maximum: int = MAX_COUNT) -> int | None:
        stated = {name: self.get(name) for name in names if name in self}
        for name, value in stated.items():
            if type(value) not in (int, float) or not minimum <= value <= maximum or value % 1:
                raise invalid_value(
                    self._prefix + name, value, f"a whole number from {minimum} to {maximum}"
                )
        if len(set(stated.values())) > 1:
            values = " but ".join(f"{name} is {value}" for name, value in stated.items())
            raise InvalidArgument(f"{values}; expected them to be equal")
        return next(map(int, stated.values()), None)

    def count(self, *names: str, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
        value = self.optional_count(*names, minimum=minimum, maximum=maximum)
        if value is None:
            raise self.missing(names[0])
        return value

    def flag(self, name: str) -> bool:
        value = self.get(name)
        if value not in (None, False, True):
            raise invalid_value(self._prefix + name, value, "true or false")
        return bool(value)

    def choice(self, name: str, choices: Iterable[str]) -> str | None:
        value: str | None = self.get(name)
        if value not in (None, *choices):
            raise invalid_value(self._prefix + name, value, " or ".join(choices))
        return value

    def expect(self, name: str, expected: object) -> None:
        """Raises unless the field is absent or equals `expected`."""
        if self.get(name) not in (None, expected):
            raise invalid_value(self._prefix + name, self.get(name), str(expected))

    def items(self, name: str, length: int | None = None) -> list[Any]:
        """A list, or a string with a letter for each item."""
        value = self.get(name)
        if value is None:
            raise self.missing(name)
        if not isinstance(value, list | str) or length not in (None, len(value)):
            raise invalid_value(
                self._prefix + name, value, f"a list of {length}" if length else "a list"
            )
        return list(value)

    def decode(self, name: str, values: Iterable[Any], meanings: Mapping[Any, T]) -> list[T]:
        """Translates `values`, which came from the field `name`, through `meanings`."""
        decoded = []
        for value in values:
            if isinstance(value, list | dict) or value not in meanings:
                expected = " or ".join(map(repr, meanings))
                raise invalid_value(f"a value in {self._prefix}{name}", value, expected)
            decoded.append(meanings[value])
        return decoded

    def layer_numbers(self, name: str, valid: range) -> set[int]:
        numbers = self.items(name)
        for number in numbers:
            if type(number) is not int or number not in valid:
                expected = f"a layer from {valid[0]} to {valid[-1]}"
                raise invalid_value(f"a value in {self._prefix}{name}", number, expected)
        return set(numbers)

    def section(self, name: str) -> Config:
        """A nested object, which is empty if absent."""
        return self.nest(name, self.get(name))

    def nest(self, name: str, fields: Any) -> Config:
        """Like `section`, for an object that the caller found, such as an item of a list."""
        if not isinstance(fields, dict | None):
            raise invalid_value(self._prefix + name, fields, "a JSON object")
        return self._sections.setdefault(name, Config(fields or {}, f"{self._prefix}{name}."))

    def unread(self) -> Iterator[str]:
        """Dotted names of the fields that were never read, unless null, false, 0 or empty."""
        for name, value in self._fields.items():
            if value and name not in self._read:
                yield self._prefix + name
        for section in self._sections.values():
            yield from section.unread()
