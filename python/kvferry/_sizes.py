"""Rounds sizes, and parses those such as 4096, 64K, 8GiB and 1.5TB."""

import re
from fractions import Fraction

from ._errors import InvalidArgument


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def parse_size(text: str, option: str) -> int:
    """K, M, G and T are powers of 1,024 alone or before iB, and of 1,000 before B."""
    match = re.fullmatch(
        r"([0-9]{1,20}(?:\.[0-9]{1,9})?) *(?:([kmgt])(ib|i|b)?|b)?", text.strip().lower()
    )
    if match is None:
        raise InvalidArgument(f"{option} is '{text}'; expected a size such as 65536 or 8GiB")
    base = 1000 if match[3] == "b" else 1024
    return int(Fraction(match[1]) * base ** " kmgt".index(match[2] or " "))
