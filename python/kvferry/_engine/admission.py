"""Lets a request run before its restore has ended.

The worker reports such a restore as complete, and then makes each step wait for it on the GPU,
layer by layer where it can. All requests in a step wait together, so a restore is admitted only
when it is about to end.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from .._errors import PeerLost, Timeout
from .moves import OpenMove
from .orders import Restore

# The request's first step begins one step after the admission, and needs its last layer at its end.
_STEPS_AHEAD = 1.5
# With no request to stall, only one that arrives meanwhile can be delayed, and by at most this.
_SECONDS_AHEAD_IF_ALONE = 0.03
_SAMPLES = 8
_LAST_LAYER = 2**31 - 1


class EarlyAdmission:
    """Estimates when restores will end, and waits for those that were admitted."""

    def __init__(self) -> None:
        self.admitted: list[OpenMove] = []
        self._speeds: deque[float] = deque(maxlen=_SAMPLES)
        self._step_seconds: deque[float] = deque(maxlen=_SAMPLES)
        self._step_began = -math.inf

    def note_step(self, computes: bool) -> None:
        now = time.monotonic()
        if computes and self._step_began > -math.inf:
            self._step_seconds.append(now - self._step_began)
        self._step_began = now if computes else -math.inf

    def note_end(self, move: OpenMove) -> None:
        if move.admitted:
            self.admitted.remove(move)
        if move.error is None and move.move_seconds > 0:
            self._speeds.append(move.bytes / move.move_seconds)

    def admit(self, restores: Iterable[OpenMove]) -> Iterator[Restore]:
        """Admits those of the open `restores`, given oldest first, that are about to end."""
        # A restore's own time includes its wait in the queue, so the fastest shows the bus's speed.
        speed = max(self._speeds, default=0)
        ahead = _STEPS_AHEAD * min(self._step_seconds, default=0)
        bytes_left = 0.0
        for move in restores:
            assert isinstance(move.order, Restore)
            for handle, size in move.handles.items():
                if (progress := handle.progress) is None:
                    return  # It could still fail.
                bytes_left += size * (1 - progress)
            seconds = max(ahead, _SECONDS_AHEAD_IF_ALONE) if move.order.alone else ahead
            if bytes_left > seconds * speed:
                return
            if not (move.admitted or move.abandoned or move.error):
                move.admitted = True
                self.admitted.append(move)
                yield move.order

    def wait_for_layer(self, layer: int = _LAST_LAYER) -> None:
        """Makes the current stream wait for all layers up to this one."""
        for move in self.admitted:
            for handle in move.handles:
                # Losing the store fails a restore only after its copy, whose bytes are still right.
                with suppress(PeerLost, Timeout):
                    handle.wait_layer(layer)

    def wait_until_ended(self) -> None:
        for move in self.admitted:
            for handle in move.handles:
                with suppress(PeerLost, Timeout):
                    handle.wait()
