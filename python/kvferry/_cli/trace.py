"""Reads request traces: a JSON object on each line, with `input_length` and `hash_ids`."""

import json
from functools import partial
from pathlib import Path

from .._errors import InvalidArgument

_MAX_LINE = 16 << 20
_MAX_PAGES = 1 << 16


def _ids(line: str, page_tokens: int, keep_partial: bool) -> list[int]:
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
    length, ids = request.get("input_length"), request.get("hash_ids")
    if type(length) is float and length.is_integer():
        length = int(length)
    if type(length) is not int or length < 0:
        raise ValueError("expected input_length, an integer from 0")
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


def read_trace(path: Path, page_tokens: int, keep_partial: bool) -> list[list[int]]:
    """Each request's pages, numbered from 0 in the order of their first use.

    Two equal ids are the same page only if all ids before them are equal too.
    """
    numbers: dict[tuple[int, int], int] = {}
    requests = []
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(partial(file.readline, _MAX_LINE + 1), ""), 1):
                if line.isspace():
                    continue
                try:
                    ids = _ids(line, page_tokens, keep_partial)
                except ValueError as error:
                    raise InvalidArgument(f"'{path}', line {number}: {error}") from None
                page = -1
                requests.append([page := numbers.setdefault((page, i), len(numbers)) for i in ids])
    except OSError as error:
        raise InvalidArgument(f"'{path}' cannot be read: {error.strerror}") from None
    if not numbers:
        raise InvalidArgument(f"'{path}' has no request with a whole page of {page_tokens} tokens")
    return requests
