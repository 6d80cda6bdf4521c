"""Runs an object in a child process, and calls its methods through a pipe."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .._errors import Error


def _serve(pipe: Connection, kind: type, arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent stops this process.
    target = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, method_arguments = pipe.recv()
            try:
                target = target or kind(*arguments)
                pipe.send((getattr(target, method)(*method_arguments), None))
            except Error as error:
                pipe.send((None, error))


class RemoteObject:
    """Runs `kind(*arguments)` in a new process. Follow each `start` with one `finish`."""

    def __init__(self, name: str, kind: type, *arguments: Any) -> None:
        self.name = name
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
        self._process.start()
        theirs.close()

    @property
    def pid(self) -> int:
        assert self._process.pid is not None
        return self._process.pid

    def start(self, method: str, *arguments: Any) -> None:
        with suppress(ConnectionError):  # `finish` reports the dead process.
            self._pipe.send((method, arguments))

    def finish(self) -> Any:
        try:
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise Error(
                f"the process of {self.name} ended with status {self._process.exitcode}"
            ) from None
        if error is not None:
            raise error
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.finish()


def call_all(remotes: Iterable[RemoteObject], method: str, *arguments: Any) -> list[Any]:
    """Calls `method` in all processes concurrently, and returns the results in order."""
    called = list(remotes)
    for remote in called:
        remote.start(method, *arguments)
    return [remote.finish() for remote in called]


def stop_all(remotes: list[RemoteObject], *, timeout: float) -> None:
    for remote in remotes:
        remote._pipe.close()
    for remote in remotes:
        remote._process.join(timeout)
        remote._process.kill()
        remote._process.join()
