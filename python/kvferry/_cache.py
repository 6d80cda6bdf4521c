"""`Plane`, `Cache` and `Span`: describe an engine's KV cache and one request's part of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from . import _checks, _core, _frameworks
from ._spec import CacheSpec, Heads, PlaneSpec

_UNSHARDED = (0, 1, 1)


def _group_name(group: object) -> str:
    if isinstance(group, str):
        return _checks.text(group, "group")
    return str(_checks.integer(group, "group"))


class Plane:
    """One kind of per-layer data, such as K, V or an index key. Nothing is copied.

    Args:
        name: Planes with equal names are matched between source and destination.
        layers: DLPack arrays by global layer id; a list counts from 0.
        axes: The arrays' axes, in order. Only `block` is required, and `dim` may repeat.
        heads: The heads that the arrays hold. Either this or `replicated` is required.
        replicated: Every rank holds the whole plane.
        format: Free text that must be equal on both sides.
        tokens_per_row: The tokens that one row of a compressed plane stands for.
        window: Only this many of the last tokens move.
        state: Recurrent state: one block, moved whole.
        group: Which of a span's block tables the plane uses.
        block_tokens: The tokens for each table entry, if an entry stands for several blocks.
    """

    def __init__(
        self,
        name: str,
        layers: Mapping[int, Any] | Sequence[Any],
        *,
        axes: str = "block token head dim",
        heads: Heads | None = None,
        replicated: bool = False,
        format: str = "",
        tokens_per_row: int = 1,
        window: int | None = None,
        state: bool = False,
        group: str | int = "default",
        block_tokens: int | None = None,
    ) -> None:
        native = self._native = _core.Plane()
        native.name = _checks.text(name, "a plane's name")
        if isinstance(layers, list | tuple):
            layers = dict(enumerate(layers))
        if not isinstance(layers, Mapping):
            raise _checks.invalid_value(
                f"plane '{name}': layers",
                type(layers),
                "a mapping from layer id to array, or a list",
            )
        native.layers = {
            _checks.integer(
                layer, f"plane '{name}': a layer id", bits=32
            ): _frameworks.import_array(array, f"plane '{name}': layer {layer}")
            for layer, array in layers.items()
        }
        self._arrays = {int(layer): array for layer, array in layers.items()}
        native.axes = _checks.text(axes, "axes")
        if heads is not None:
            _checks.instance(heads, Heads, "heads")
            native.set_heads(heads.start, heads.stop, heads.total)
        native.replicated = _checks.instance(replicated, bool, "replicated")
        native.format = _checks.text(format, "format")
        native.tokens_per_row = _checks.integer(tokens_per_row, "tokens_per_row")
        if window is not None:
            native.window = _checks.integer(window, "window")
        native.state = _checks.instance(state, bool, "state")
        native.group = _group_name(group)
        if block_tokens is not None:
            native.block_tokens = _checks.integer(block_tokens, "block_tokens")
        # Validate the plane now, so that an error is raised at the call that caused it.
        alone = _core.Cache([native], "", _UNSHARDED)
        self._current_stream = _frameworks.current_stream_of(next(iter(layers.values())), alone.gpu)

    def __repr__(self) -> str:
        return f"<kvferry.Plane {self._native.name!r}>"


class Cache:
    """One rank's KV cache, described in place. It keeps its arrays alive.

    Args:
        planes: All on one device.
        model: Free text that must be equal on both sides.
        token_shard: Context parallelism as (rank, size, run): ranks take runs of tokens in turn.
    """

    def __init__(
        self,
        planes: Iterable[Plane],
        *,
        model: str = "",
        token_shard: tuple[int, int, int] | None = None,
    ) -> None:
        checked = [
            _checks.instance(p, Plane, "a plane") for p in _checks.as_list(planes, Plane, "planes")
        ]
        shard = _UNSHARDED if token_shard is None else token_shard
        if not isinstance(shard, tuple | list) or len(shard) != 3:
            raise _checks.invalid_value("token_shard", shard, "(rank, size, run)")
        rank, size, run = (_checks.integer(value, "a value in token_shard") for value in shard)
        self._model = _checks.text(model, "model")
        self._token_shard = (rank, size, run)
        self._native = _core.Cache([plane._native for plane in checked], model, self._token_shard)
        self._planes = checked
        self._gpu = self._native.gpu
        self._current_stream = checked[0]._current_stream

    @cached_property
    def spec(self) -> CacheSpec:
        """The cache's description, without its memory."""
        planes = (
            PlaneSpec(**{**plane, "heads": Heads(*plane["heads"])})
            for plane in self._native.describe_planes()
        )
        return CacheSpec(self._model, self._token_shard, tuple(planes))

    def span(
        self,
        blocks: Any,
        tokens: int | range,
        *,
        planes: Iterable[str] | None = None,
        layers: Iterable[int] | None = None,
    ) -> Span:
        """What one request occupies of this cache.

        Args:
            blocks: Block ids by token position from 0, as a list or an integer array; or a
                mapping from group to such a table. Tables are copied.
            tokens: A count, or a range.
            planes: Only these planes.
            layers: Only these layers. Ids that this cache lacks are ignored.
        """
        tokens = _checks.tokens(tokens)
        names = None
        if planes is not None:
            names = [
                _checks.text(p, "a plane's name") for p in _checks.as_list(planes, str, "planes")
            ]
        ids = None if layers is None else _checks.layers(layers)
        tables = (
            {
                _group_name(group): _frameworks.import_table(table, f"group {group!r}'s table")
                for group, table in blocks.items()
            }
            if isinstance(blocks, Mapping)
            else _frameworks.import_table(blocks, "blocks")
        )
        return Span(self, self._native.span(tables, tokens.start, tokens.stop, names, ids), tokens)

    def __repr__(self) -> str:
        device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        return f"<kvferry.Cache of {', '.join(p.name for p in self.spec.planes)} on {device}>"


class Span:
    """What one request occupies of one cache. Made by `Cache.span`; keeps its cache alive."""

    __slots__ = ("_cache", "_native", "_tokens")

    def __init__(self, cache: Cache, native: _core.Span, tokens: range) -> None:
        self._cache = cache
        self._native = native
        self._tokens = tokens

    @property
    def tokens(self) -> range:
        return self._tokens

    @property
    def bytes(self) -> int:
        """The total size of the span's cells."""
        return self._native.bytes

    def __repr__(self) -> str:
        return (
            f"<kvferry.Span of tokens [{self._tokens.start}, {self._tokens.stop}), {self.bytes} B>"
        )
