"""Describes SGLang's pools as kvferry caches, in place."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from .._cache import Cache, Plane, Span
from .._engine.planes import PlaneView, join_words, make_plane
from .._errors import InvalidArgument
from ._rows import HeadLayout, row_kind, row_views
from ._states import state_views

Section = Literal["rows", "window", "state"]
"""Layers that share a table: of all tokens' pages, of a window's pages, or of one state slot."""

_Views = dict[str, dict[int, PlaneView]]
"""By plane name and layer id."""


@dataclass(frozen=True)
class ModelPool:
    pool: Any
    heads: HeadLayout


class Pools:
    """One rank's pools. A draft model's rows have the same slots as the target's."""

    def __init__(self, target: ModelPool, drafts: Sequence[ModelPool], window: int) -> None:
        """`window` is how many of the last tokens SGLang keeps for a sliding window's layers."""
        self.page_size: int = target.pool.page_size
        self.first_layer: int = target.pool.start_layer
        self.layer_count = 0
        self.window = window
        self.has_draft = bool(drafts)
        self._views: dict[Section, _Views] = defaultdict(lambda: defaultdict(dict))
        try:
            for section, name, layer, view in _named_views(target):
                self._views[section][name][layer] = view
                self.layer_count = max(self.layer_count, layer + 1 - self.first_layer)
            for number, draft in enumerate(drafts):
                self._add_draft(f"draft {number}" if number else "draft", draft, target.pool)
        except ValueError as error:
            raise InvalidArgument(
                f"kvferry cannot describe this engine's cache: {error}"
            ) from error
        self.sections: list[Section] = list(self._views)

    def _add_draft(self, prefix: str, draft: ModelPool, target: Any) -> None:
        if draft.pool.page_size != target.page_size or draft.pool.size < target.size:
            raise ValueError("the draft model does not have the target's slots")
        for section, name, layer, view in _named_views(draft):
            if section == "rows":
                self._views[section][f"{prefix} {name}"][layer - draft.pool.start_layer] = view
            elif section == "window" or draft.pool.mamba_pool is not getattr(
                target, "mamba_pool", None
            ):
                raise ValueError("the draft model has windows or state of its own")

    def caches(self, model: str) -> dict[Section, Cache]:
        return {
            section: Cache(_planes(section, views), model=model)
            for section, views in self._views.items()
        }

    def span(self, cache: Cache, pages: Any, first_token: int, tokens: range) -> Span:
        """`pages` are SGLang's ids, from the page of `first_token` on."""
        earlier = first_token // self.page_size
        return cache.span(np.pad(pages, (earlier, 0)) if earlier else pages, tokens)


def _planes(section: Section, views: _Views) -> list[Plane]:
    return [make_plane(name, each, "sglang", section == "state") for name, each in views.items()]


def _row_pools(pool: Any) -> list[tuple[Section, Any, dict[int, int]]]:
    """Each pool of rows, with the index in it of each of the model's layers that it holds."""
    if type(pool) is SWAKVPool:
        places = pool.layers_mapping.items()
        return [
            ("rows", pool.full_kv_pool, {layer: i for layer, (i, slides) in places if not slides}),
            ("window", pool.swa_kv_pool, {layer: i for layer, (i, slides) in places if slides}),
        ]
    if type(pool) is HybridLinearKVPool:
        return [("rows", pool.full_kv_pool, pool.full_attention_layer_id_mapping)]
    return [("rows", pool, {pool.start_layer + i: i for i in range(pool.layer_num)})]


def _named_views(model: ModelPool) -> Iterator[tuple[Section, str, int, PlaneView]]:
    pools = _row_pools(model.pool)
    # A pipeline stage has all of the pools, if only with no layers, so all stages agree on this.
    is_mixed = len({row_kind(pool) for _, pool, _ in pools}) > 1 or len(model.heads.counts) > 1
    for section, pool, indices in pools:
        for layer, index in indices.items():
            for view in row_views(pool, index, model.heads):
                yield section, join_words(view.role, view.variant if is_mixed else ""), layer, view
    if type(model.pool) is HybridLinearKVPool:
        states = model.pool.mamba_pool
        for index, layer in enumerate(states.mamba_layer_ids):
            for view in state_views(states, index, model.heads):
                # No test has shown that another engine orders a head's state alike.
                yield "state", view.role, layer, replace(view, neutral=False)
