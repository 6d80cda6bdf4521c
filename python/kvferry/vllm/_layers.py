"""One layer's cache on one rank: vLLM's description of it, and the heads that the rank holds."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import SparseCacheRole

from .._engine.planes import distinct_ranks, head_counts_in, head_shard
from .._spec import Heads


@dataclass(frozen=True)
class LayerCache:
    config: VllmConfig
    module: Any
    spec: Any
    tensor: torch.Tensor
    """[kernel block, head, token, dim]"""
    blocks: int
    """The number of scheduler blocks in `tensor`."""
    head_counts: frozenset[int]
    """The candidates for the layer's total number of KV heads, from the model's configuration."""

    @property
    def backend(self) -> str:
        return str(self.module.get_attn_backend().get_name())

    @property
    def encoding(self) -> str:
        """vLLM's name for the layer's quantised format. Empty if unquantised or unknown.

        The engine's `cache_dtype` is not used: an indexer, a window or a skipped layer may each
        have a different one.
        """
        spec = self.spec
        if spec.dtype.is_floating_point and not spec.kv_quant_mode:
            return ""
        name = (
            getattr(spec, "cache_dtype_str", None)
            or getattr(self.module, "indexer_kv_dtype" if is_index(spec) else "kv_cache_dtype", "")
            or (spec.kv_quant_mode.name.lower() if spec.kv_quant_mode else "")
        )
        return "fp8_e4m3" if name == "fp8" else str(name)

    def shard(self, held: int, distinct: int | None = None) -> Heads:
        """This rank's heads, if each rank holds `held` and at most `distinct` ranks differ."""
        parallel = self.config.parallel_config
        size = parallel.tensor_parallel_size
        return head_shard(held, parallel.rank % size, size, distinct)

    @property
    def distinct_ranks(self) -> int | None:
        """The most ranks that can hold different KV heads; None if all can."""
        spec = self.spec
        if spec.max_tp_shards is not None:
            return int(spec.max_tp_shards)
        size = self.config.parallel_config.tensor_parallel_size
        return distinct_ranks(spec.num_kv_heads, size, self.head_counts)

    @property
    def kv_heads(self) -> Heads:
        return self.shard(self.spec.num_kv_heads, self.distinct_ranks)


def is_index(spec: Any) -> bool:
    """Whether the cache holds the keys by which sparse attention picks its tokens."""
    return bool(spec.cache_role == SparseCacheRole.INDEXER)


def declared_head_counts(model: Any) -> frozenset[int]:
    counts = {model.model_arch_config.total_num_kv_heads}
    counts.update(head_counts_in(vars(model.hf_text_config)))
    for layer in model.model_arch_config.per_layer_overrides or ():
        counts.update(head_counts_in(layer))
    return frozenset(count for count in counts if count > 0)
