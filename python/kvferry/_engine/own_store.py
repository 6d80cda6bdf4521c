"""The store that an engine runs in its scheduler's process.

Only one store at a time can use a disk folder. Engines that are given the same folder therefore
share the first engine's store, through a socket in that folder. When that engine ends, another
takes the folder over.
"""

import errno
import fcntl
import os
import shutil
import socket
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import _checks, _core
from .._errors import Error, InvalidArgument, PeerLost
from .._store import Store, store_options, warn_if_pool_exceeds_memory
from .._store_stats import StoreStats
from . import logger

_SHARED_SOCKET = "kvferry-engines.sock"
_ELECTION_LOCK = "kvferry-engines.lock"


def _folder_prefix() -> str:
    """Includes the host: on a shared file system, another host's live socket looks dead."""
    return f"kvferry-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _is_abandoned(address: Path) -> bool:
    folder = os.open(address.parent, os.O_PATH)  # The path itself may be too long for a socket.
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(f"/proc/self/fd/{folder}/{address.name}") == errno.ECONNREFUSED
    finally:
        os.close(folder)


def _remove_abandoned_sockets() -> None:
    """Removes the sockets of stores whose engines were killed, as vLLM's are by default."""
    for address in Path(tempfile.gettempdir()).glob(f"{_folder_prefix()}*/store"):
        with suppress(OSError):
            found = address.lstat()
            is_old = time.time() - found.st_mtime > 60
            if found.st_uid == os.getuid() and is_old and _is_abandoned(address):
                shutil.rmtree(address.parent)


@contextmanager
def _locked(path: Path, flags: int, wait: bool) -> Iterator[None]:
    file = os.open(path, flags, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would keep the lock after close.
    finally:
        os.close(file)


def _is_in_use(folder: Path) -> bool:
    try:
        with _locked(folder, os.O_RDONLY, wait=False):
            return False
    except BlockingIOError:
        return True


def _close(server: _core.StoreServer, temporary_folder: str | None) -> None:
    server.close()
    if temporary_folder is not None:
        shutil.rmtree(temporary_folder, ignore_errors=True)


class OwnStore:
    """Starts the engine's store, or connects to the engine that already has its disk folder."""

    def __init__(self, arguments: dict[str, Any], timeout: float) -> None:
        self._arguments, self._timeout = arguments, timeout
        self._server: _core.StoreServer | None = None
        self._address = ""
        self.close: Callable[[], object] = lambda: None

    def connect_first(self) -> tuple[str, Store]:
        """Like `connect`, but drops the disk tier if an unreachable store holds the folder."""
        try:
            return self.connect()
        except Error as error:
            folder = self._arguments.get("disk_path")
            if folder is None or not Path(folder).is_dir() or not _is_in_use(Path(folder)):
                raise
            logger.warning("kvferry's store has no disk tier in this engine: %s", error)
        self._arguments = self._arguments | {"disk_path": None, "disk_bytes": None}
        return self.connect()

    def connect(self) -> tuple[str, Store]:
        """Returns the store's address and a client. Starts the store if no engine runs it."""
        if self._server is None and self._arguments.get("disk_path") is not None:
            folder = Path(self._arguments["disk_path"]).absolute()
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                with _locked(folder / _ELECTION_LOCK, os.O_RDWR | os.O_CREAT, wait=True):
                    address = str(folder / _SHARED_SOCKET)
                    with suppress(PeerLost):
                        return address, Store.connect(address, timeout=self._timeout)
                    with suppress(Error):  # Not every file system can hold a socket.
                        self._serve(address, None)
            except OSError as error:
                raise InvalidArgument(
                    f"disk_path is '{folder}', which cannot be used as a folder: {error.strerror}"
                ) from None
        if self._server is None:
            self._serve_privately()
        return self._address, Store.connect(self._address, timeout=self._timeout)

    def stats(self) -> StoreStats | None:
        """The store's stats, or None while another engine runs the store."""
        return None if self._server is None else StoreStats(**self._server.stats())

    def _serve_privately(self) -> None:
        _remove_abandoned_sockets()
        folder = tempfile.mkdtemp(prefix=_folder_prefix())
        try:
            self._serve(str(Path(folder, "store")), folder)
        except Error:
            shutil.rmtree(folder)
            raise

    def _serve(self, address: str, temporary_folder: str | None) -> None:
        path = _checks.path(address, "the store's socket")
        options = store_options(**self._arguments)
        server = _core.StoreServer(path, options)
        warn_if_pool_exceeds_memory(options.host_bytes)
        self.close = weakref.finalize(self, _close, server, temporary_folder)
        self._server, self._address = server, address
