"""`Completions`: a completion queue for handles."""

from __future__ import annotations

import math
import time
from itertools import count
from typing import Any

from . import _checks, _core
from ._handle import SIGNAL_CHECK_SECONDS, Handle


class Completions:
    """Reports which of many handles are done, without polling each of them. Thread-safe."""

    def __init__(self) -> None:
        self._native = _core.Completions()
        self._numbers = count()
        self._watched: dict[int, tuple[Any, Handle]] = {}

    def add(self, handle: Handle, tag: Any = None) -> None:
        """Watches `handle`, which may be done already. `collect` returns `(tag, handle)` once."""
        native, number = _checks.instance(handle, Handle, "handle")._native, next(self._numbers)
        self._watched[number] = (tag, handle)
        try:
            self._native.add(native, number)
        except BaseException:
            del self._watched[number]
            raise

    def collect(self, timeout: float | None = 0) -> list[tuple[Any, Handle]]:
        """Returns the finished handles, oldest first. Waits up to `timeout` for the first."""
        left = math.inf if timeout is None else _checks.seconds(timeout, "timeout")
        deadline = time.monotonic() + left
        # `wait` removes nothing from the queue, so an interrupted wait loses no completion.
        while not (numbers := self._native.take()) and left > 0:
            self._native.wait(min(left, SIGNAL_CHECK_SECONDS))
            left = deadline - time.monotonic()
        return [self._watched.pop(number) for number in numbers]

    def fileno(self) -> int:
        """For `select` or an event loop: readable while `collect` has something to return."""
        return self._native.descriptor()

    def __len__(self) -> int:
        """The number of handles that were added and not yet collected."""
        return len(self._watched)
