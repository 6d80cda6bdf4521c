"""The scheduler's connection to a store, which it starts itself if that is embedded."""

import errno
import math
import os
import shutil
import socket
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from vllm.logger import init_logger
from vllm.utils.math_utils import round_up
from vllm.v1.kv_cache_interface import KVCacheConfig

from .. import _checks, _core
from .._errors import Error, InvalidArgument
from .._store import Store, store_options
from ._groups import Groups, is_state
from ._messages import Rank, Section
from ._options import Options

logger = init_logger("vllm.kvferry")

T = TypeVar("T")

_PAGE_TOKENS = 256
_RETRY_SECONDS = 2
_THREADS = 4


def _grains(layout: KVCacheConfig, sections: Sequence[Section]) -> tuple[int, int | None]:
    """What a page must be a multiple of; and the tokens between the states that vLLM keeps."""
    groups = layout.kv_cache_groups
    unit = math.lcm(*(section.unit for section in sections))
    if not all(group.prefix_cacheable for group in groups):
        # Those are rebuilt after a hit, but only where vLLM's own hits could end.
        unit = math.lcm(unit, layout.cache_hit_alignment_tokens)
    states = [group for group in layout.prefix_cacheable_groups if is_state(group)]
    if not all(group.manager_config.params.enable_prefix_caching for group in states):
        raise InvalidArgument(
            "a store needs --enable-prefix-caching for a model with recurrent state: without it, "
            "vLLM keeps no state to put"
        )
    return unit, math.lcm(*(group.block_size for group in states)) if states else None


def _close_embedded(server: _core.StoreServer, folder: str) -> None:
    server.close()
    shutil.rmtree(folder, ignore_errors=True)


def _folder_prefix() -> str:
    """It tells hosts apart: in a shared folder, another's live socket looks like a dead one."""
    return f"kvferry-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def _sweep() -> None:
    """Removes the sockets of embedded stores that were killed, as vLLM's are by default."""
    for address in Path(tempfile.gettempdir()).glob(f"{_folder_prefix()}*/store"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            found = address.lstat()
            if found.st_uid == os.getuid() and time.time() - found.st_mtime > 60:
                probe.setblocking(False)
                if probe.connect_ex(str(address)) == errno.ECONNREFUSED:
                    shutil.rmtree(address.parent)


class StoreLink:
    """Calls run on its threads, so that neither a disk nor a stopped server stops the engine."""

    def __init__(self, options: Options, groups: Groups, ranks: Sequence[Rank]) -> None:
        if elsewhere := {rank.host for rank in ranks} - {socket.gethostname()}:
            raise InvalidArgument(
                f"a store serves one host, but this engine has ranks on {min(elsewhere)} too"
            )
        unit, states = _grains(groups.layout, groups.sections)
        fitting = math.lcm(unit, states) if states else round_up(_PAGE_TOKENS, unit)
        self._timeout = options.timeout
        self._close_server: Callable[[], object] = lambda: None
        self.address = options.store or self._embed({"page_tokens": fitting, **options.embedded})
        self._client: Store | None = Store.connect(self.address, timeout=self._timeout)
        self.page_tokens = page = self._client.page_tokens
        self._threads = ThreadPoolExecutor(_THREADS, "kvferry-store")
        self._attempt: Future[Store] | None = None
        self._next_attempt = 0.0
        self.announced = False
        """Whether the workers have been told to make their own connections."""
        if page % unit or (states and states % page and page % states):
            self.close()
            raise InvalidArgument(
                f"the store's pages have {page} tokens, which does not fit this engine's blocks; "
                f"{fitting} would"
            )

    def _embed(self, arguments: dict[str, Any]) -> str:
        options = store_options(**arguments)
        _sweep()
        folder = tempfile.mkdtemp(prefix=_folder_prefix())
        address = str(Path(folder, "store"))
        try:
            server = _core.StoreServer(_checks.path(address, "the store's socket"), options)
        except Error:
            shutil.rmtree(folder)
            raise
        self._close_server = weakref.finalize(self, _close_embedded, server, folder)
        return address

    def is_up(self) -> bool:
        """While it is not, this also tries to connect again, now and then."""
        if self._client is not None:
            return True
        if self._attempt is None and time.monotonic() >= self._next_attempt:
            self._attempt = self._threads.submit(self._connect_again)
        if self._attempt is not None and self._attempt.done():
            attempt, self._attempt = self._attempt, None
            self._next_attempt = time.monotonic() + _RETRY_SECONDS
            if attempt.exception() is None:
                self._client, self.announced = attempt.result(), False
                logger.info("kvferry has its store again")
        return self._client is not None

    def _connect_again(self) -> Store:
        client = Store.connect(self.address, timeout=self._timeout)
        if client.page_tokens != self.page_tokens:
            message = f"its pages now have {client.page_tokens} tokens, not {self.page_tokens}"
            logger.warning_once("kvferry cannot use the store: %s", message)
            client.close()
            raise InvalidArgument(message)
        return client

    def call(self, work: Callable[[Store], T]) -> Future[T]:
        """Only while it is up."""
        assert self._client is not None
        return self._threads.submit(work, self._client)

    def lose(self, cause: object) -> None:
        if self._client is not None:
            logger.warning("kvferry goes on without its store until that is back: %s", cause)
            self.call(Store.close)
            self._client = None
            self.is_up()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._client is not None:
            self._client.close()
        self._close_server()
