"""SHA-256 digests of weight files, computed in the background and cached for the next start."""

from __future__ import annotations

import fcntl
import hashlib
import os
import random
import re
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .folders import cache_folder

_MAX_THREADS = 16
_CHUNK_BYTES = 1 << 20
_DIGEST = re.compile("[0-9a-f]{64}")
# Some file systems have coarse timestamps, so a second write within this time may not change them.
_TIME_STEP_NS = 2 * 10**9
# Reproducible container images give all files one early time, so two models' stamps could be equal.
_EARLIEST_REAL_TIME_NS = 10**18


class FileStamp(NamedTuple):
    """File metadata that changes whenever the file is written or replaced."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @staticmethod
    def of(path: Path) -> FileStamp:
        found = path.stat()
        return FileStamp(
            found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        )

    def is_reliable(self) -> bool:
        """Whether the timestamp is real, and old enough that any later write will change it."""
        return _EARLIEST_REAL_TIME_NS < self.changed_ns < time.time_ns() - _TIME_STEP_NS


def hash_file(path: Path) -> str:
    digest, chunk = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        # Have the kernel read further ahead while this thread hashes.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        while size := file.readinto(chunk):
            digest.update(chunk[:size])
    return digest.hexdigest()


def _hub_digest(path: Path, stamp: FileStamp) -> str | None:
    """The digest from the name of a blob in the Hugging Face cache, or None.

    That cache links to blobs that are named by their SHA-256. It creates the link last, so a blob
    that is newer than its link has been overwritten.
    """
    blob = path.resolve()
    if path.is_symlink() and blob.parent.name == "blobs" and _DIGEST.fullmatch(blob.name):
        return blob.name if stamp.modified_ns <= path.lstat().st_mtime_ns else None
    return None


def _cached_digest(path: Path, stamp: FileStamp) -> str:
    """The digest from the on-disk cache, computed on a miss.

    The cache record stays locked while hashing, so that only one rank reads each file.
    """
    try:
        folder = cache_folder() / "digests"
        folder.mkdir(exist_ok=True)
        record = (folder / f"{stamp.device}-{stamp.inode}").open("a+b", buffering=0)
    except OSError:
        return hash_file(path)
    with record:
        with suppress(OSError):  # Without locks, each rank reads the file.
            fcntl.flock(record, fcntl.LOCK_EX)
        try:
            heading = " ".join(map(str, stamp)) + " "
            record.seek(0)
            known = record.read().decode("ascii", "replace")
            if known.startswith(heading) and _DIGEST.fullmatch(known, len(heading)):
                return known.removeprefix(heading)
            digest = hash_file(path)
            if FileStamp.of(path) == stamp:
                with suppress(OSError):
                    record.truncate(0)
                    record.write(f"{heading}{digest}".encode())
            return digest
        finally:
            with suppress(OSError):  # A forked child would keep the lock after close.
                fcntl.flock(record, fcntl.LOCK_UN)


def _digest(path: Path, stamp: FileStamp) -> str:
    if named := _hub_digest(path, stamp):
        return named
    return _cached_digest(path, stamp) if stamp.is_reliable() else hash_file(path)


def hashing_threads(files: int) -> int:
    return min(files, _MAX_THREADS, len(os.sched_getaffinity(0)))


class FileSet:
    """A snapshot of files' stamps. Create it before the engine reads them; get digests after."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.stamps = {Path(path): FileStamp.of(Path(path)) for path in paths}
        self._digests: dict[Path, Future[str]] = {}

    def start_hashing(self) -> None:
        if self._digests:
            return
        self._digests = {path: Future() for path in self.stamps}
        # Each rank hashes in a different order, so that ranks seldom wait for the same file.
        waiting = deque(random.SystemRandom().sample(list(self.stamps), len(self.stamps)))
        for _ in range(hashing_threads(len(waiting))):
            # Daemon threads, so that an engine that fails to start can exit at once.
            threading.Thread(
                target=self._hash, args=(waiting,), name="kvferry-hash", daemon=True
            ).start()

    def _hash(self, waiting: deque[Path]) -> None:
        with suppress(IndexError):
            while path := waiting.pop():
                try:
                    self._digests[path].set_result(_digest(path, self.stamps[path]))
                except Exception as error:
                    self._digests[path].set_exception(error)

    def digests(self) -> list[str]:
        """The sorted digests.

        Raises OSError if a file has changed since the snapshot, because the engine may have read
        either version.
        """
        self.start_hashing()
        digests = sorted(digest.result() for digest in self._digests.values())
        for path, stamp in self.stamps.items():
            if FileStamp.of(path) != stamp:
                raise OSError(f"{path} changed while it was read")
        return digests
