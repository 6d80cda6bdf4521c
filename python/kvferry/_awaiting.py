"""Awaiting handles in asyncio. Each event loop watches one descriptor for all handles."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from itertools import count
from weakref import WeakValueDictionary

from . import _core


class _LoopWatcher:
    """Resolves one event loop's futures as their handles complete.

    Only the loop holds a strong reference, so a watcher is freed when its loop is closed.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._native = _core.Completions()
        self._numbers = count()
        self._futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._native.descriptor(), self._wake)

    def future(self, handle: _core.Handle) -> asyncio.Future[None]:
        number = next(self._numbers)
        self._native.add(handle, number)
        return self._futures.setdefault(number, self._loop.create_future())

    def _wake(self) -> None:
        for number in self._native.take():
            future = self._futures.pop(number)
            if not future.done():
                future.set_result(None)


_watchers: WeakValueDictionary[int, _LoopWatcher] = WeakValueDictionary()


def current_task() -> object:
    return asyncio.current_task()


async def until_done(handle: _core.Handle, cancellation: BaseException | None = None) -> None:
    """Waits for `handle`. If the task is cancelled, cancels the work and waits for it to end.

    `cancellation` is the exception of a task that was cancelled before it started.
    """
    loop = asyncio.get_running_loop()
    watcher = _watchers.get(id(loop)) or _watchers.setdefault(id(loop), _LoopWatcher(loop))
    try:
        if cancellation is not None:
            raise cancellation
        await watcher.future(handle)
    except asyncio.CancelledError:
        handle.cancel()
        while not handle.done():
            with suppress(asyncio.CancelledError):
                await watcher.future(handle)
        raise
