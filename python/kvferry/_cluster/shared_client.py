"""A client that many threads use at once, and that any of them can have replaced."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_CONNECT_WAIT_SECONDS = 0.25


@dataclass
class ClientUse:
    client: Any
    """None if there is no connection."""
    must_close: bool = False
    """Set it to leave the `with` block only once the client is closed."""


class SharedClient:
    def __init__(self, connect: Callable[[], Any]) -> None:
        """`connect` returns a new client, or None."""
        self._connect = connect
        self._connecting = threading.Lock()
        self._changed = threading.Condition()
        self._current: Any = None
        self._users: dict[int, int] = {}  # By the id of each client that is not closed.

    @contextmanager
    def use(self) -> Iterator[ClientUse]:
        use = ClientUse(self._acquire())
        try:
            yield use
        finally:
            if use.client is not None:
                self._release(use.client, use.must_close)

    def close(self) -> None:
        if self._current is not None:
            with self.use() as use:
                use.must_close = True

    def _acquire(self) -> Any:
        if self._current is None and self._connecting.acquire(timeout=_CONNECT_WAIT_SECONDS):
            try:
                if self._current is None and (client := self._connect()) is not None:
                    with self._changed:
                        self._current, self._users[id(client)] = client, 0
            finally:
                self._connecting.release()
        with self._changed:
            if self._current is not None:
                self._users[id(self._current)] += 1
            return self._current

    def _release(self, client: Any, must_close: bool) -> None:
        with self._changed:
            self._users[id(client)] -= 1
            self._changed.notify_all()
            if not must_close:
                return
            if self._current is client:
                self._current = None  # Later calls get a new client, and need not wait.
            self._changed.wait_for(lambda: not self._users.get(id(client)))
            if self._users.pop(id(client), None) is not None:
                client.close()
