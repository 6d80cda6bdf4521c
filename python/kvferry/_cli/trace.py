"""Reads request traces: a JSON object on each line, with `input_length` and `hash_ids`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._errors import InvalidArgument

_MAX_LINE = 16 << 20
_MAX_PAGES = 1 << 16

_Request = TypeVar("_Request")


@dataclass(frozen=True)
class TimedRequest:
    seconds: float
    """When the request arrives."""
    prompt_tokens: int
    new_tokens: int
    pages: list[int]


def _object(line: str) -> dict[str, Any]:
    if len(line) > _MAX_LINE:
        raise ValueError(f"it is longer than the limit of {_MAX_LINE} characters")
    try:
        request = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg}, column {error.colno}); expected one object on each "
            "line, in uncompressed UTF-8"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(request, dict):
        raise ValueError("expected one JSON object")
    return request


def _count(request: dict[str, Any], field: str) -> int:
    value = request.get(field)
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or value < 0:
        raise ValueError(f"expected {field}, an integer from 0")
    return value


def _ids(request: dict[str, Any], page_tokens: int, keep_partial: bool) -> list[int]:
    length, ids = _count(request, "input_length"), request.get("hash_ids")
    if not isinstance(ids, list) or any(type(each) is not int for each in ids):
        raise ValueError("expected hash_ids, a list of integers")
    if len(ids) > _MAX_PAGES:
        raise ValueError(f"it has {len(ids)} hash_ids; the limit is {_MAX_PAGES}")
    whole = length // page_tokens
    if len(ids) not in (whole, -(-length // page_tokens)):
        raise ValueError(
            f"it has {len(ids)} hash_ids for {length} tokens, which is not one for each "
            f"{page_tokens}; set --page-tokens"
        )
    return ids if keep_partial else ids[:whole]


def _read(
    path: Path,
    page_tokens: int,
    keep_partial: bool,
    build: Callable[[dict[str, Any], list[int]], _Request],
) -> Iterator[_Request]:
    """Calls `build` with each request and its pages, numbered from 0 in the order of first use.

    Two equal ids are the same page only if all ids before them are equal too.
    """
    numbers: dict[tuple[int, int], int] = {}
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(partial(file.readline, _MAX_LINE + 1), ""), 1):
                if line.isspace():
                    continue
                try:
                    request = _object(line)
                    ids = _ids(request, page_tokens, keep_partial)
                    page = -1
                    pages = [page := numbers.setdefault((page, i), len(numbers)) for i in ids]
                    yield build(request, pages)
                except ValueError as error:
                    raise InvalidArgument(f"'{path}', line {number}: {error}") from None
    except OSError as error:
        raise InvalidArgument(f"'{path}' cannot be read: {error.strerror}") from None
    if not numbers:
        raise InvalidArgument(f"'{path}' has no request with a whole page of {page_tokens} tokens")


def read_trace(path: Path, page_tokens: int, keep_partial: bool) -> list[list[int]]:
    """Each request's pages."""
    return list(_read(path, page_tokens, keep_partial, lambda _, pages: pages))


def _timed(request: dict[str, Any], pages: list[int]) -> TimedRequest:
    milliseconds = request.get("timestamp")
    if not isinstance(milliseconds, int | float) or not 0 <= milliseconds < 1 << 63:
        raise ValueError("expected timestamp, a number of milliseconds from 0")
    lengths = _count(request, "input_length"), _count(request, "output_length")
    return TimedRequest(milliseconds / 1e3, *lengths, pages)


def read_timed_trace(path: Path, page_tokens: int) -> list[TimedRequest]:
    """Reads a trace whose requests also have `timestamp` and `output_length`."""
    return list(_read(path, page_tokens, True, _timed))
