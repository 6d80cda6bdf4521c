"""Forwards an agent's log to the Python logger "kvferry"."""

import logging
import os
import threading

from . import _core
from ._errors import Error

_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR)
# `flush` has a time limit because a handler may be stuck, or waiting for the thread that closes the
# agent.
_FLUSH_SECONDS = 1

_logger = logging.getLogger("kvferry")
_logger.addHandler(logging.NullHandler())


class LogRelay:
    """A thread that moves lines from an agent's native queue to the logger."""

    def __init__(self, queue: _core.LogQueue, address: str) -> None:
        self._queue, self._address, self._process = queue, address, os.getpid()
        self._thread = threading.Thread(target=self._run, name="kvferry-log", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise Error(f"could not start the thread kvferry-log: {error}") from None

    def close(self) -> None:
        if os.getpid() == self._process:
            self._queue.close()

    def flush(self) -> None:
        """Waits for the remaining lines to be logged. Call it after `close`."""
        if self._thread is not threading.current_thread():
            self._thread.join(_FLUSH_SECONDS)

    def _run(self) -> None:
        while lines := self._queue.take():
            for level, text in lines:
                line = text.decode(errors="replace")
                _logger.log(_LEVELS[level], "agent %s: %s", self._address, line)
