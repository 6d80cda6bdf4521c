"""Names a LoRA adapter by its files, as they were when a worker loaded them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .file_digests import FileSet, FileStamp
from .identity import digest_of

UNKNOWN_DIGEST = ""
"""In place of the digest of an adapter whose contents are not known."""

_PATTERNS = ("adapter_config.json", "adapter_model.*", "new_embeddings.*")


class Adapter(NamedTuple):
    number: int
    """The engine's own for it."""
    digest: str


def adapter_files(folder: str) -> FileSet:
    """Raises OSError if there is no adapter."""
    paths = [path for pattern in _PATTERNS for path in Path(folder).glob(pattern)]
    if not paths:
        raise FileNotFoundError(f"{folder} holds no adapter")
    return FileSet(paths)


class AdapterTable:
    """The scheduler's view. A worker loads an adapter on its first use, after the lookup for it.

    So a request is named by the files as they are, but only if the workers have no others.
    """

    def __init__(self, locate: Callable[[str], str]) -> None:
        """`locate` finds the folder of an adapter's path or name, and may be slow."""
        self._locate = locate
        self._threads = ThreadPoolExecutor(2, "kvferry-adapters")
        self._folders: dict[tuple[int, str], str] = {}
        self._read: dict[str, tuple[dict[Path, FileStamp], str]] = {}
        self._loaded: dict[int, str] = {}

    def read(self, number: int, path: str) -> Future[str]:
        """The digest of the files as they are now, or UNNAMED."""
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
        except Exception:  # The worker fails on it too, and tells the user why.
            return UNKNOWN_DIGEST
        return digest

    def name(self, number: int, files: str) -> Adapter | None:
        """None unless the workers will compute with the files that have this digest."""
        if files == UNKNOWN_DIGEST or self._loaded.setdefault(number, files) != files:
            return None
        return Adapter(number, files)

    def record_loads(self, loaded: Mapping[int, str]) -> None:
        self._loaded.update(loaded)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
