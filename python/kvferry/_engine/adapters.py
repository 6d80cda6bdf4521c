"""Identifies a LoRA adapter by the digest of its files at the time a worker loaded them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .file_digests import FileSet, FileStamp
from .identity import digest_of

UNKNOWN_DIGEST = ""
"""The digest of an adapter whose contents are not known."""

_PATTERNS = ("adapter_config.json", "adapter_model.*", "new_embeddings.*")


class Adapter(NamedTuple):
    number: int
    """The engine's id for the adapter."""
    digest: str


def adapter_files(folder: str) -> FileSet:
    """The adapter's files in `folder`. Raises OSError if there are none."""
    paths = [path for pattern in _PATTERNS for path in Path(folder).glob(pattern)]
    if not paths:
        raise FileNotFoundError(f"{folder} holds no adapter")
    return FileSet(paths)


def adapter_name(files_digest: str | None, settings_digest: str) -> str:
    """What a request's keys have for its adapter."""
    return digest_of([files_digest, settings_digest])


class AdapterTable:
    """The scheduler's record of adapters' digests.

    A worker loads an adapter on first use, which is after the store lookup for that request. So a
    request is identified by the files now on disk, unless the workers have already loaded different
    files under the same id.
    """

    def __init__(self, locate: Callable[[str], str]) -> None:
        """`locate` maps an adapter's path or name to its folder, and may be slow."""
        self._locate = locate
        self._threads = ThreadPoolExecutor(2, "kvferry-adapters")
        self._folders: dict[tuple[int, str], str] = {}
        self._read: dict[str, tuple[dict[Path, FileStamp], str]] = {}
        self._loaded: dict[int, str] = {}

    def read(self, number: int, path: str) -> Future[str]:
        """Hashes the adapter's current files in the background; UNKNOWN_DIGEST on failure."""
        return self._threads.submit(self._digest, number, path)

    def _digest(self, number: int, path: str) -> str:
        try:
            if (folder := self._folders.get((number, path))) is None:
                folder = self._folders[number, path] = self._locate(path)
            files = adapter_files(folder)
            stamps, digest = self._read.get(folder, ({}, UNKNOWN_DIGEST))
            if stamps != files.stamps:
                reliable = all(stamp.is_reliable() for stamp in files.stamps.values())
                digest = digest_of(files.digests())
                self._read[folder] = (files.stamps if reliable else {}, digest)
        except Exception:  # The worker's load fails too, and reports the cause.
            return UNKNOWN_DIGEST
        return digest

    def name(self, number: int, files: str) -> Adapter | None:
        """The adapter, or None unless the workers will compute with files of digest `files`."""
        if files == UNKNOWN_DIGEST or self._loaded.setdefault(number, files) != files:
            return None
        return Adapter(number, files)

    def record_loads(self, loaded: Mapping[int, str]) -> None:
        self._loaded.update(loaded)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
