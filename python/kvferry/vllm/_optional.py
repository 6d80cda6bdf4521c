"""Narrows fields that vLLM types as optional but has always set before kvferry reads them."""

from typing import TypeVar

T = TypeVar("T")


def not_none(value: T | None) -> T:
    assert value is not None, "vLLM has not set a field that kvferry's connector needs"
    return value
