"""`copy` and `plan`: move cells between spans within one process."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from . import _checks, _core, _frameworks
from ._cache import Span
from ._handle import Stats
from ._policy import CopyPolicy, native_policy


@dataclass(frozen=True, match_args=False)
class PlanSummary:
    """What a copy would do. Print it to see each box of cells and its source."""

    source_bytes: tuple[int, ...]
    """Each source's share of the payload."""
    plan_bytes: int
    """The size of the plan itself."""
    _text: str = field(repr=False)

    @property
    def bytes(self) -> int:
        return sum(self.source_bytes)

    def __str__(self) -> str:
        return self._text.rstrip("\n")


def _spans(sources: Span | Iterable[Span], destination: Span) -> list[Span]:
    _checks.instance(destination, Span, "the destination")
    return [
        _checks.instance(s, Span, "a source") for s in _checks.as_list(sources, Span, "sources")
    ]


def plan(sources: Span | Iterable[Span], destination: Span) -> PlanSummary:
    """Elects a source for each cell of `destination`. Raises the errors that `copy` would."""
    spans = _spans(sources, destination)
    shares, size, text = _core.plan([span._native for span in spans], destination._native)
    return PlanSummary(tuple(shares), size, text)


def copy(
    sources: Span | Iterable[Span],
    destination: Span,
    *,
    stream: Any = None,
    policy: CopyPolicy | None = None,
    non_blocking: bool = False,
) -> Stats:
    """Fills `destination` from `sources`, or raises before a byte moves.

    A copy within one GPU is one launch on `stream` (by default the framework's current stream) and
    returns at once. Any other copy is ordered after `stream` and is complete on return, except a
    `non_blocking` copy between pinned memory and the GPU.
    """
    spans = _spans(sources, destination)
    owner = destination._cache
    if owner._gpu is None:
        owner = next((span._cache for span in spans if span._cache._gpu is not None), owner)
    handle = _frameworks.stream_handle(stream, owner._current_stream)
    options = native_policy(policy), _checks.instance(non_blocking, bool, "non_blocking")
    return Stats(
        *_core.copy([span._native for span in spans], destination._native, handle, *options)
    )
