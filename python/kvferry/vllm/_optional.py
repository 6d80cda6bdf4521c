"""For fields that vLLM types as optional, and has always set by the time that they are read."""

from typing import TypeVar

T = TypeVar("T")


def not_none(value: T | None) -> T:
    assert value is not None, "vLLM has not set a field that kvferry's connector needs"
    return value
