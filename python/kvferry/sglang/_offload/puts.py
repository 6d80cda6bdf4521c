"""Puts the nodes that SGLang adds to its prefix tree. SGLang locks each until its put has ended."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._engine.moves import Move
from ..._engine.windows import reachable_rows
from ..._errors import Error
from ..._sizes import round_up
from .._pools import Section
from .._streams import HostTable, SideStream
from .restores import SECTIONS
from .store import LinkedStore
from .tracking import TrackedRequest


class _Part(NamedTuple):
    section: Section
    table: HostTable
    first_token: int
    """The position of the table's first slot."""
    tokens: range


@dataclass
class NodePut:
    slots: dict[Section, Any]
    """The slots of the node's own tokens."""
    ready: Any
    """SGLang's events, after which the slots are filled."""
    parts: list[_Part] = field(default_factory=list)
    """Emptied when the put starts, which it does once their tables are on the host."""
    model: str = ""
    keys: list[bytes] = field(default_factory=list)
    move: Move | None = None

    def is_done(self) -> bool:
        handles = () if self.move is None else self.move.handles
        return not self.parts and all(handle.done() for handle in handles)


class Puts:
    """They end in the order in which they were queued, as SGLang expects."""

    def __init__(self, store: LinkedStore, device: Any) -> None:
        self._store, self._side = store, SideStream(device)
        self._queue: deque[NodePut] = deque()

    def queue(self, transfers: list[Any], ready: Any) -> NodePut:
        """The put stores nothing, unless it is passed to `plan`."""
        slots = {SECTIONS[transfer.name]: transfer.device_indices for transfer in transfers}
        self._queue.append(put := NodePut(slots, ready))
        return put

    def plan(
        self, request: Any, tracked: TrackedRequest, nodes: dict[int, NodePut], path: Any
    ) -> range:
        """Returns the pages whose rows will be put.

        `nodes` are by the position at which each ends, and `path` has the slots up to the last.
        """
        store, page = self._store, self._store.page_tokens
        limit = len(request.origin_input_ids) if store.options.prompts_only else None
        # A window's last rows may lie in a page that only a later node completes.
        keys = tracked.keys_up_to(request, limit or len(path) + page - 1)
        stop = min(len(path) // page, len(keys)) * page
        if stop < store.min_tokens:
            return range(0)
        for end, put in nodes.items():
            put.model, put.keys = tracked.model, keys
            put.parts += self._windows_and_state(request, tracked, put, end)
        rows = range(tracked.stored_tokens, stop)
        if rows and "rows" in store.pools.sections:
            # The store skips what it has, and may have dropped what an earlier request put.
            table = HostTable(path[rows.start : stop], store.pools.page_size)
            nodes[len(path)].parts.append(_Part("rows", table, rows.start, rows))
            tracked.stored_tokens = stop
        self._start_ready()
        return range(rows.start // page, stop // page)

    def count_ended(self) -> int:
        self._start_ready()
        return next((n for n, put in enumerate(self._queue) if not put.is_done()), len(self._queue))

    def finish_oldest(self) -> None:
        put = self._queue.popleft()
        self._start(put)
        if put.move is not None:
            self._store.finish(put.move)
            self._store.stores.record_stats(self._store.metrics)

    def wait(self) -> None:
        """Waits for all puts, and leaves them in the queue."""
        for put in self._queue:
            self._start(put)
            if put.move is not None:
                put.move.drain(self._store.metrics)

    def drain(self) -> None:
        while self._queue:
            self.finish_oldest()

    def _windows_and_state(
        self, request: Any, tracked: TrackedRequest, put: NodePut, end: int
    ) -> Iterator[_Part]:
        pools, page = self._store.pools, self._store.page_tokens
        known = len(put.keys) * page
        if "state" in put.slots and end % page == 0 and end <= known:
            yield _Part("state", HostTable(put.slots["state"], 1), 0, range(end))
        if "window" in put.slots and "window" in pools.sections:
            prompt, start = len(request.origin_input_ids), end - len(put.slots["window"])
            # The same prompt again, a longer one, one that diverges alike, and the next turn.
            ends = (prompt - 1, prompt, tracked.shared_tokens, end if request.finished() else 0)
            window = round_up(pools.window, page)  # Another engine may read larger blocks.
            held = range(start, min(end, known))
            if wanted := reachable_rows(held, window, [e - e % page for e in ends], period=0):
                table = HostTable(put.slots["window"], pools.page_size)
                yield from (_Part("window", table, start, rows) for rows in wanted)

    def _start_ready(self) -> None:
        for put in self._queue:
            if put.parts and all(part.table.is_ready() for part in put.parts):
                self._start(put)

    def _start(self, put: NodePut) -> None:
        parts, put.parts, store = put.parts, [], self._store
        if not parts:
            return
        put.move = Move("put", store.copies.generation)
        caches, stream = store.caches(put.model), self._side.after(*put.ready)
        try:
            for section, table, first_token, tokens in parts:
                span = store.pools.span(caches[section], table.pages(), first_token, tokens)
                put.move.handles[store.copies.put(span, put.keys, stream)] = span.bytes
        except Error as error:
            put.move.fail(error)
