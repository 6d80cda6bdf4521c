"""The `identity` suite: the cost of weight hashes, request keys and weight fingerprints."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from .._engine.file_digests import FileSet, FileStamp, hashing_threads
from .._engine.keys import KeyContext, MediaItem, RequestKeys
from .results import BenchSetup, Result, ShowProgress, Table
from .timing import medians, wall_seconds

_FILE_BYTES = 512 << 20
_FILES = 8
_ROUNDS = 3
_TOKENS = 128 << 10
_PAGE_TOKENS = 256
_PARAMETER_BYTES = {"cuda": 16 << 30, "cpu": 256 << 20}


def _write_weights(folder: Path) -> list[Path]:
    paths = [folder / f"{number}.safetensors" for number in range(_FILES)]
    noise = np.random.default_rng(0).bytes(_FILE_BYTES)
    for path in paths:
        with path.open("wb") as file:
            file.write(noise)
            os.fsync(file.fileno())
    while not FileStamp.of(
        paths[-1]
    ).is_reliable():  # A digest is cached only once the file's timestamp is old enough to trust.
        time.sleep(0.1)
    return paths


def _drop_from_memory(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(path: Path) -> None:
    chunk = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        while file.readinto(chunk):
            pass


def _read_all(paths: list[Path]) -> None:
    with ThreadPoolExecutor(hashing_threads(len(paths))) as threads:
        list(threads.map(_read, paths))


def _hash_all(paths: list[Path], records: Path) -> None:
    with patch.dict(os.environ, XDG_CACHE_HOME=str(records)):
        FileSet(paths).digests()


def _hashing(folder: Path) -> Iterator[Result]:
    paths, size = _write_weights(folder), _FILES * _FILE_BYTES
    details: dict[str, int | float | str] = {"threads": hashing_threads(_FILES)}
    for source in ("disk", "memory"):
        rounds = []
        for number in range(_ROUNDS):
            records = folder / f"{source}-{number}"
            times = []
            for work in (partial(_hash_all, paths, records), partial(_read_all, paths)):
                if source == "disk":
                    _drop_from_memory(paths)
                times.append(wall_seconds(work, "cpu"))
            rounds.append(times)
        hashing, reading = map(median, zip(*rounds, strict=True))
        yield Result(f"first start, from {source}", size, hashing, "read", reading, details)
    later = wall_seconds(partial(_hash_all, paths, records), "cpu")
    yield Result("later start", size, later, "read", reading, details)


def _keys() -> Iterator[Result]:
    ids = np.random.default_rng(0).integers(150_000, size=_TOKENS, dtype=np.int32)
    images = tuple(MediaItem(start, 1000, "0" * 64, "1" * 64) for start in range(0, _TOKENS, 2048))

    def make(context: KeyContext, lookahead: int) -> None:
        keys = RequestKeys(context, _PAGE_TOKENS, lookahead)
        keys.up_to(_TOKENS - lookahead, lambda: ids.astype(np.int64))

    cases = {
        "text": partial(make, KeyContext("model"), 0),
        f"{len(images)} images": partial(make, KeyContext("model", media=images), 0),
        "a draft model": partial(make, KeyContext("model"), 1),
    }
    for name, seconds in zip(cases, medians(wall_seconds, [*cases.values()], "cpu"), strict=True):
        yield Result(f"keys for 128K tokens, {name}", ids.nbytes, seconds)


def _fingerprint(device: str) -> Result:
    import torch

    from .._engine.weight_log import WeightLog

    size, count = _PARAMETER_BYTES[device], 256
    tensors = [(str(n), torch.rand(size // count // 4, device=device)) for n in range(count)]
    log = WeightLog(lambda: tensors, torch.device(device), [])
    (seconds,) = medians(wall_seconds, [partial(log.inspect, only_loads=False)], "cpu")
    return Result("check for new weights", size, seconds)


def identity_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    progress("hashing weights")
    with TemporaryDirectory(prefix="kvferry-bench-", dir=Path.cwd()) as folder:
        hashing = list(_hashing(Path(folder)))
    yield "hashing weights", hashing
    progress("keys and fingerprints")
    yield "naming", [*_keys(), *([_fingerprint(setup.device)] if find_spec("torch") else [])]
