import math
import time
from dataclasses import dataclass

from . import _checks, _core
from ._errors import Error

# A wait comes back to Python this often, so that signals are handled.
_SLICE_SECONDS = 0.1


@dataclass(slots=True)
class Stats:
    """How a copy or a transfer went."""

    path: str
    """For a copy "local"; for a transfer "direct", "staged" or "mixed"; "none" if nothing moved."""
    reason: str
    """Why a receive was staged."""
    bytes: int
    chunks: int
    """Transport operations, or passes through a bounce buffer."""
    launches: int
    """Kernel launches, or their equivalent on the CPU."""
    staging_bytes: int
    """The most staging memory that it held at once."""
    wait_seconds: float
    """Until the peers and the caller's stream were ready."""
    move_seconds: float
    """From then to the end."""
    total_seconds: float
    """Their sum. For a copy on a GPU, the time to enqueue it."""


class Handle:
    """Work under way. Dropping it cancels nothing.

    Its blocks are the caller's again once `done()` is true, or `wait` has returned or raised.
    """

    __slots__ = ("_native", "_owner")

    def __init__(self, native: _core.Handle, owner: object) -> None:
        self._native = native
        self._owner = owner  # An agent closes when nothing refers to it.

    def done(self) -> bool:
        return self._native.done()

    @property
    def error(self) -> Error | None:
        """None until it is done, and after success."""
        try:
            if self.done():
                self._native.conclude()
        except Error as error:
            return error.with_traceback(None)
        return None

    @property
    def stats(self) -> Stats:
        """Zeros until it is done."""
        return Stats(*self._native.stats())

    def cancel(self) -> None:
        """Only asks: the blocks are in use until it is done."""
        self._native.cancel()

    def wait(self, timeout: float | None = None) -> None:
        """Raises its error, if any. An expired or interrupted wait cancels and drains first."""
        native = self._native
        try:
            left = math.inf if timeout is None else _checks.seconds(timeout, "timeout")
            deadline = time.monotonic() + left
            while left > 0 and not native.done_within(min(left, _SLICE_SECONDS)):
                left = deadline - time.monotonic()
        except BaseException:
            native.cancel()
            native.done_within(math.inf)
            raise
        native.conclude()

    def __repr__(self) -> str:
        state = "under way" if not self.done() else self.error or "done"
        return f"<kvferry.Handle: {state}>"
