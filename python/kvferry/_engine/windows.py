"""Decides which rows of a sliding window are worth storing."""

from collections.abc import Iterable


def reachable_rows(tokens: range, window: int, ends: Iterable[int], period: int) -> list[range]:
    """The parts of `tokens` that a hit reads if it ends at one of `ends` or a multiple of `period`.

    A hit reads the `window` tokens before its end. A `period` of 0 adds no ends.
    """
    if 0 < period <= window:
        return [tokens]
    first = tokens.start - tokens.start % period if period else 0
    periodic = range(first, tokens.stop + window, period) if period else ()
    ranges: list[range] = []
    for end in sorted({*ends, *periodic}):
        start, stop = max(tokens.start, end - window), min(tokens.stop, end)
        if start >= stop:
            continue
        if ranges and start <= ranges[-1].stop:
            start = ranges.pop().start
        ranges.append(range(start, stop))
    return ranges
