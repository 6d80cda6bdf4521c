"""A rank's record of a send, receive, put or restore that is in progress."""

from contextlib import suppress
from dataclasses import dataclass, field

from .._errors import Error
from .._handle import Handle
from .metrics import MetricsRecorder
from .orders import MoveOrder


@dataclass(eq=False)
class Move:
    """One handle for each of a move's spans. If one fails, all are cancelled."""

    kind: str
    """A value of the metrics' label `move`."""
    store_generation: int = 0
    """Of the store's client with which a put or a restore was started."""
    handles: dict[Handle, int] = field(default_factory=dict)
    """The handles that have not ended, with their spans' bytes."""
    error: Error | None = None
    admitted: bool = False
    """The engine has been told that this restore will complete, so it must never be cancelled."""
    bytes: int = 0
    move_seconds: float = 0
    total_seconds: float = 0

    def cancel(self) -> None:
        if not self.admitted:
            for handle in self.handles:
                handle.cancel()

    def fail(self, error: Error) -> None:
        if self.error is None:
            self.error = error
            self.cancel()

    def note_end(self, handle: Handle, metrics: MetricsRecorder) -> None:
        del self.handles[handle]
        stats = handle.stats
        self.bytes += stats.bytes
        self.move_seconds = max(self.move_seconds, stats.move_seconds)
        self.total_seconds = max(self.total_seconds, stats.total_seconds)
        if stats.packed_bytes:
            metrics.count("packed_bytes", self.kind, stats.packed_bytes)
        if (error := handle.error) is not None:
            self.fail(error)
        elif self.kind == "receive" and stats.lane:
            metrics.count("lane_bytes", stats.lane, stats.bytes)

    def reap(self, metrics: MetricsRecorder) -> None:
        """Notes the handles that have ended."""
        for handle in [handle for handle in self.handles if handle.done()]:
            self.note_end(handle, metrics)

    def drain(self, metrics: MetricsRecorder) -> None:
        """Waits for all handles."""
        for handle in list(self.handles):
            with suppress(Error):
                handle.wait()
            self.note_end(handle, metrics)

    def record(self, metrics: MetricsRecorder, may_fail: bool = False) -> None:
        """Call it once, when all handles have ended. With `may_fail`, an error is not counted."""
        metrics.count("moves", self.kind)
        metrics.count("bytes", self.kind, self.bytes)
        metrics.count("seconds", self.kind, self.move_seconds)
        if self.error is None:
            metrics.observe("latency_seconds", self.kind, self.total_seconds)
        elif not may_fail:
            metrics.count("failures", self.kind)


class OpenMove(Move):
    """A move that a scheduler has ordered."""

    def __init__(self, order: MoveOrder, store_generation: int) -> None:
        super().__init__(type(order).__name__.lower(), store_generation)
        self.order = order
        self.abandoned = False
        """The scheduler no longer wants the result, so a failure is not reported or logged."""
