"""Names planes and numbers their layers identically on every rank of every parallel layout."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec, MLAAttentionSpec

from .._engine.planes import PlaneView, join_words
from ._layers import declared_head_counts, is_index

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")


class PlaneNames:
    """Maps vLLM's module paths to plane names and global layer ids."""

    def __init__(self, config: VllmConfig, layout: KVCacheConfig) -> None:
        model, modules = config.model_config, config.compilation_config.static_forward_context
        self._heads = declared_head_counts(model)
        self._model = model
        # Include other pipeline stages' layers. Layers past the model's last belong to a draft.
        layers = model.get_total_num_hidden_layers()
        self._mixed = _mixed_families(
            spec
            for group in layout.global_kv_cache_groups
            for path, spec in group.kv_cache_specs.items()
            if _number(path) < layers
        )
        if len(self._heads) > 1:
            self._mixed.add("attention")

        # One stage has the whole draft, whose layers vLLM may number from the end of that stage.
        self._drafts = {
            path: spec
            for group in layout.kv_cache_groups
            for path, spec in group.kv_cache_specs.items()
            if getattr(modules.get(path), "is_draft_layer", False)
        }
        self._first_draft = min(map(_number, self._drafts), default=0)
        self._mixed_drafts = _mixed_families(self._drafts.values())
        self._draft_heads: frozenset[int] = frozenset()
        draft = config.speculative_config and config.speculative_config.draft_model_config
        if self._drafts and draft is not None:
            self._draft_heads = declared_head_counts(draft)
        if len(self._draft_heads) > 1:
            self._mixed_drafts.add("attention")

    def layer_id(self, path: str) -> int:
        return _number(path) - (self._first_draft if path in self._drafts else 0)

    def head_counts(self, path: str) -> frozenset[int]:
        """The candidates for the total number of KV heads of the layer at this module path."""
        if path in self._drafts:
            return self._draft_heads
        shapes = self._model.model_arch_config
        if _number(path) < len(shapes.per_layer_overrides or ()):
            return frozenset({shapes[_number(path)].total_num_kv_heads})
        return self._heads

    def meaning(self, path: str, view: PlaneView) -> str:
        """What the plane holds. A layer has at most one cache of each meaning."""
        draft = "draft" if path in self._drafts else ""
        if _is_neutral(path, view):
            return join_words(draft, view.role)
        return join_words("vllm", draft, _NUMBER.sub("*", path, count=1), view.role)

    def name(self, path: str, spec: Any, view: PlaneView) -> str:
        """The plane's name. If the model's layers differ in shape or encoding, it includes both."""
        mixed = self._mixed_drafts if path in self._drafts else self._mixed
        meaning = self.meaning(path, view)
        if _is_neutral(path, view) and _family(spec) not in mixed:
            return meaning
        return join_words(meaning, view.variant)


def layer_label(path: str, module: Any) -> str:
    """A layer's number, as other engines give it; its path if a number would be ambiguous."""
    is_plain = len(_NUMBER.findall(path)) == 1 and not getattr(module, "is_draft_layer", False)
    return str(_number(path)) if is_plain else path


def _number(path: str) -> int:
    found = _NUMBER.search(path)
    return int(found[0]) if found else 0


def _is_neutral(path: str, view: PlaneView) -> bool:
    """Whether other engines would name the plane alike. That needs one number in the path."""
    return view.neutral and len(_NUMBER.findall(path)) == 1


def _family(spec: Any) -> str:
    """Specs of one family give planes of the same roles."""
    if isinstance(spec, MambaSpec):
        return "state"
    if isinstance(spec, MLAAttentionSpec):
        return "index" if is_index(spec) else "latent"
    return "attention"


def _mixed_families(specs: Iterable[Any]) -> set[str]:
    """The families whose layers differ in shape or encoding."""
    variants: dict[str, set[Hashable]] = defaultdict(set)
    for spec in specs:
        if isinstance(spec, MambaSpec) and spec.component_specs:
            variants["state"].add((spec.shapes, spec.dtypes))
        elif isinstance(spec, AttentionSpec):
            # Ignore the rank's head count: two different totals may both shard to one head.
            widths = spec.head_size, spec.head_size_v
            variants[_family(spec)].add((widths, spec.dtype, spec.kv_quant_mode))
    return {family for family, kinds in variants.items() if len(kinds) > 1}
