"""Lets the scheduler use the store of another host, through the first rank on that host.

Calls travel with a step's orders, and their results with a later step's report.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import count
from typing import Any, TypeVar

from .._store import Store
from .options import ConnectorOptions
from .orders import RelayedCall, RelayReport
from .store_connection import StoreConnection, StoreStatus

T = TypeVar("T")


class RelayedConnection:
    """The scheduler's end. It has the methods of `StoreConnection`, but none of them waits."""

    def __init__(self) -> None:
        self._status = StoreStatus()
        self._calls: list[RelayedCall] = []
        self._open: dict[int, Future[Any]] = {}
        self._numbers = count()

    def status(self) -> StoreStatus:
        return self._status

    def call(self, work: Callable[[Store], T]) -> Future[T]:
        """`work` must be picklable."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._open[number := next(self._numbers)] = future
        self._calls.append(RelayedCall("call", (work,), number))
        return future

    def call_if_connected(self, work: Callable[[Store], object]) -> None:
        self._calls.append(RelayedCall("call_if_connected", (work,)))

    def suspect_stall(self) -> None:
        self._calls.append(RelayedCall("suspect_stall", ()))

    def probe(self, lost_generation: int = 0) -> None:
        self._calls.append(RelayedCall("probe", (lost_generation,)))

    def purge(self, models: Iterable[str]) -> None:
        self._calls.append(RelayedCall("purge", (list(models),)))

    def needs_steps(self) -> bool:
        return bool(self._calls or self._open)

    def take_calls(self) -> list[RelayedCall]:
        calls, self._calls = self._calls, []
        return calls

    def handle_report(self, report: RelayReport) -> None:
        self._status = report.status
        for number, (result, error) in report.results.items():
            if error is None:
                self._open.pop(number).set_result(result)
            else:
                self._open.pop(number).set_exception(error)


class StoreRelay:
    """The rank's end, which has the real connection."""

    def __init__(self, options: ConnectorOptions, with_events: bool) -> None:
        self._connection = StoreConnection(options, 0, with_events)
        self._open: dict[int, Future[Any]] = {}
        self._reported = StoreStatus()

    def start(self, calls: Iterable[RelayedCall]) -> None:
        for method, arguments, number in calls:
            future = getattr(self._connection, method)(*arguments)
            if number is not None:
                self._open[number] = future

    def take_report(self) -> RelayReport | None:
        results = {}
        for number, future in list(self._open.items()):
            if future.done():
                error = self._open.pop(number).exception()
                results[number] = (None if error else future.result(), error)
        # After the results, so that the status is at least as new as they are.
        status = self._connection.status()
        if not results and status == self._reported:
            return None
        self._reported = status
        return RelayReport(status, results)

    def close(self) -> None:
        self._connection.close()
