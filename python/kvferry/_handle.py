"""`Handle` and `Stats`: wait for asynchronous work, and read how it went."""

import math
import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from . import _checks, _core, _frameworks
from ._errors import Error

# A blocking wait returns to Python this often, so that signal handlers run.
SIGNAL_CHECK_SECONDS = 0.1


@dataclass(slots=True, match_args=False)
class Stats:
    """Measurements of one copy, transfer, put or restore."""

    path: str
    """For a copy "local"; for a transfer "direct", "staged" or "mixed"; for a put or a restore
    "store"; "none" if nothing moved."""
    reason: str
    """Why a receive was staged, or why `method` was chosen."""
    bytes: int
    chunks: int
    """Transport operations, or passes through a bounce buffer."""
    launches: int
    """Kernel launches, DMA batches, or passes on the CPU."""
    staging_bytes: int
    """The peak use of staging memory."""
    wait_seconds: float
    """The time until the peers and the caller's stream were ready."""
    move_seconds: float
    """The time from the end of that wait to completion."""
    total_seconds: float
    """The sum of both times. For a copy on a GPU, the time to enqueue it."""
    method: str
    """Between host and GPU: "kernel", "dma", "bounce" for pageable memory, or "mixed"."""
    sms: int
    """How many SMs the kernel between host and GPU used."""
    lane: str
    """What carried a transfer: "direct", "shared_memory", "tcp", "ucx", "nixl" or "mixed"."""
    packed_bytes: int
    """The part of `bytes` that moved in 12 bits a value."""


class Handle:
    """An operation in progress. Dropping the handle does not cancel the operation.

    The caller may reuse the blocks once `done()` is true, or `wait` has returned or raised.
    """

    __slots__ = ("_current_stream", "_native", "_owner", "_tasks")

    def __init__(
        self, native: _core.Handle, owner: object, current_stream: _frameworks.CurrentStream = int
    ) -> None:
        self._current_stream = current_stream
        self._native = native
        self._owner = owner  # Keeps the agent or store open; it closes when nothing refers to it.
        self._tasks: dict[object, Generator[Any, None, None]] = {}

    def done(self) -> bool:
        return self._native.done()

    @property
    def error(self) -> Error | None:
        """The operation's error. None while it is in progress, and after success."""
        try:
            if self.done():
                self._native.conclude()
        except Error as error:
            return error.with_traceback(None)
        return None

    @property
    def stats(self) -> Stats:
        """All zeros until the operation is done."""
        return Stats(*self._native.stats())

    @property
    def meta(self) -> bytes:
        """The sender's `meta`, once a receive has succeeded; otherwise empty."""
        return self._native.meta()

    def ready(
        self,
        *,
        layers: int | Iterable[int] | None = None,
        tokens: int | range | None = None,
        stream: Any = None,
        meta: bytes | None = None,
    ) -> None:
        """For a send that was started with `ready=False`: lets receivers read more of it.

        Args:
            layers: One global id or several; all by default. Those that the span lacks are ignored.
            tokens: A count from position 0, or a range that leaves no gap; all by default.
            stream: The cells are ready once the work already queued on this stream has finished.
            meta: If not empty, replaces the `meta` that was given to `send`.
        """
        ids = ends = None
        if layers is not None:
            single = not isinstance(layers, Iterable) or getattr(layers, "ndim", None) == 0
            ids = _checks.layers([layers] if single else layers)
        if tokens is not None:
            positions = _checks.tokens(tokens)
            ends = (positions.start, positions.stop)
        handle = _frameworks.stream_handle(stream, self._current_stream)
        self._native.ready(ids, ends, handle, _checks.meta(meta))

    def cancel(self) -> None:
        """Requests cancellation. The blocks stay in use until the handle is done."""
        self._native.cancel()

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the operation, and raises its error if it failed.

        If the wait times out or is interrupted, it cancels the operation and waits for that to end.
        """
        native = self._native
        try:
            left = math.inf if timeout is None else _checks.seconds(timeout, "timeout")
            deadline = time.monotonic() + left
            while left > 0 and not native.done_within(min(left, SIGNAL_CHECK_SECONDS)):
                left = deadline - time.monotonic()
        except BaseException:
            native.cancel()
            native.done_within(math.inf)
            raise
        native.conclude()

    def __await__(self) -> Generator[Any, None, None]:
        """`wait` for asyncio. Cancelling the task cancels the operation and waits for its end."""
        if not self.done():
            # Imported late: asyncio takes longer to import than the rest of kvferry.
            from ._awaiting import until_done

            yield from until_done(self._native).__await__()
        self._native.conclude()

    # `send`, `throw` and `close` make asyncio treat a handle as a coroutine and run it directly as
    # a task. Otherwise asyncio wraps the handle, and cancelling a task that has not started would
    # not cancel the operation.

    def send(self, value: None) -> Any:
        return self._step(None)

    def throw(self, error: Any, *_: Any) -> Any:
        return self._step(error)

    def close(self) -> None:
        """Part of the coroutine protocol; does nothing."""

    def _step(self, error: Any) -> Any:
        from ._awaiting import current_task, until_done

        task = current_task()
        if (steps := self._tasks.pop(task, None)) is None:
            steps = (
                self.__await__() if error is None else until_done(self._native, error).__await__()
            )
            error = None
        awaited = next(steps) if error is None else steps.throw(error)
        self._tasks[task] = steps
        return awaited

    def layer_done(self, layer: int) -> bool:
        """Whether all planes of this layer and of all earlier layers are in place.

        Only a restore reports layers before the whole operation is done.
        """
        return self._native.layer_done(_checks.integer(layer, "layer", bits=32))

    @property
    def progress(self) -> float | None:
        """The share of a restore's layers that are in place.

        None until its copy has begun or is on the GPU's queue, and after a failure. Any other
        operation reports only its success, as 1.
        """
        return self._native.progress()

    def wait_layer(self, layer: int, *, stream: Any = None) -> None:
        """Makes later work on `stream` wait until `layer_done`, or raises the operation's error.

        Where the GPU cannot do the waiting, this call blocks instead. The blocks stay in use.
        """
        number = _checks.integer(layer, "layer", bits=32)
        if stream is None and self._native.layer_done(number):
            return  # Engines ask for every layer, and finding the current stream is the slow part.
        handle = _frameworks.stream_handle(stream, self._current_stream)
        while not self._native.wait_layer(number, handle, SIGNAL_CHECK_SECONDS):
            pass

    def __repr__(self) -> str:
        state = "under way" if not self.done() else self.error or "done"
        return f"<kvferry.Handle: {state}>"
