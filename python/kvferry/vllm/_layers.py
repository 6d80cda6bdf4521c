"""How each kind of vLLM's layers lays out its blocks, as views that a plane can take."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.ssm_conv_transfer_utils import (
    derive_mamba_conv_split,
)
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.math_utils import round_up
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from .._spec import Heads

# The back ends that read their [block, head, token, dim] tensor as just that. Any other may have
# its own order within a block, though its tensor has the same shape.
_ROW_BACKENDS = frozenset(
    {
        "CPU_MLA",
        "CUTLASS_MLA",
        "CUTLASS_MSA",
        "FLASH_ATTN",
        "FLASH_ATTN_DIFFKV",
        "FLASH_ATTN_MLA",
        "FLASH_ATTN_MLA_SPARSE",
        "FLASHINFER",
        "FLASHINFER_MLA",
        "FLASHINFER_MLA_SPARSE",
        "FLASHINFER_TS",
        "FLASHMLA",
        "FLASHMLA_SPARSE",
        "FLEX_ATTENTION",
        "MINIMAX_M3_SPARSE",
        "MINIMAX_M3_SPARSE_INDEXER",
        "TOKENSPEED_MLA",
        "TRITON_ATTN",
        "TRITON_ATTN_DIFFKV",
        "TRITON_MLA",
        "TRITON_MSA",
    }
)
# Those that keep no scales in the block.
_ROW_ENCODINGS = frozenset({"", "fp8_e4m3", "fp8_e5m2"})


@dataclass(frozen=True)
class View:
    """One layer of one plane."""

    role: str
    array: torch.Tensor
    axes: str
    heads: Heads | None
    """None if it is replicated."""
    format: str = ""
    unit: int = 1
    """The tokens that move as one."""


@dataclass(frozen=True)
class Layer:
    config: VllmConfig
    index: int
    module: Any
    spec: Any
    tensor: torch.Tensor
    """[the kernel's block, head, token, dim]"""
    blocks: int
    """How many of the scheduler's that is."""

    def views(self, state: bool) -> list[View]:
        if isinstance(self.module, PrefillPrefixLMAttention):
            raise ValueError("its rows depend on the tokens after them")
        if isinstance(self.spec, MambaSpec):
            return self._recurrent()
        if state:
            return [self._packed(unit=1)]
        spec, backend = self.spec, self.module.get_attn_backend().get_name()
        packs = spec.num_head_slots is not None or spec.state_content_bytes is not None
        if not packs and spec.tokens_per_state == 1:
            if backend in _ROW_BACKENDS and self._encoding in _ROW_ENCODINGS:
                heads = None if isinstance(spec, MLAAttentionSpec) else self._heads
                return [View("kv", self.tensor, "block head token dim", heads, self._encoding)]
            if backend == "CPU_ATTN" and self.module.isa == "vec" and not self._encoding:
                return self._transposed_keys()
        return [self._packed(spec.block_size * self._token_shards)]

    @property
    def _rank(self) -> tuple[int, int]:
        """The tensor-parallel size, and this rank."""
        parallel = self.config.parallel_config
        return parallel.tensor_parallel_size, parallel.rank % parallel.tensor_parallel_size

    @property
    def _token_shards(self) -> int:
        shards = self.config.parallel_config.decode_context_parallel_size
        return shards if self.spec.dcp_sharded else 1

    @property
    def _encoding(self) -> str:
        """What the dtype does not tell: vLLM keeps most quantised caches as bytes."""
        if self.spec.dtype.is_floating_point:
            return ""
        name = getattr(self.module, "kv_cache_dtype", None) or self.config.cache_config.cache_dtype
        return "fp8_e4m3" if name == "fp8" else str(name)

    @property
    def _heads(self) -> Heads:
        size, rank = self._rank
        total = self.spec.num_kv_heads * size
        if self.spec.num_kv_heads == 1:  # Neighbours may hold the same one.
            if getattr(self.module, "is_draft_layer", False):
                declared = self.config.speculative_config.draft_model_config.model_arch_config
            else:
                declared = self.config.model_config.model_arch_config[self.index]
            total = min(total, declared.total_num_kv_heads)
        return Heads.shard(total=total, size=size, rank=rank)

    def _shares(self, count: int) -> Heads:
        """Where each rank has `count` of its own."""
        size, rank = self._rank
        return Heads.shard(total=count * size, size=size, rank=rank)

    def _transposed_keys(self) -> list[View]:
        """The CPU's plain kernel keeps a head's block as K [dim, token], then V [token, dim]."""
        blocks, heads, tokens, _ = self.tensor.shape
        keys, values = self.tensor.view(blocks, heads, 2, -1).unbind(2)
        return [
            View("k", keys.unflatten(2, (-1, tokens)), "block head dim token", self._heads),
            View("v", values.unflatten(2, (tokens, -1)), "block head token dim", self._heads),
        ]

    def _packed(self, unit: int) -> View:
        """Whole blocks, between engines that agree on all that could change their bytes."""
        backend = self.module.get_attn_backend().get_name()
        array = self.tensor.unflatten(0, (self.blocks, -1))
        traits = [backend, getattr(self.module, "isa", ""), self._encoding]
        traits += [f"block={self.spec.block_size}", f"kernel_block={array.shape[3]}"]
        if self._token_shards > 1:
            run = self.config.parallel_config.cp_kv_cache_interleave_size
            traits.append(f"dcp={self._token_shards}x{run}")
        elif backend == "CPU_ATTN":  # It packs each head by itself.
            return View("block", array, "block dim head dim dim", self._heads, _text(traits), unit)
        if array.shape[2] > 1:
            traits.append("HND" if array.stride(2) > array.stride(3) else "NHD")
        replicated = self.spec.max_tp_shards == 1 and self._token_shards == 1
        heads = None if replicated else self._shares(1)
        axes = "block head dim dim dim dim"
        return View("block", array.unsqueeze(1), axes, heads, _text(traits), unit)

    def _recurrent(self) -> list[View]:
        spec, pages = self.spec, self.tensor.view(len(self.tensor), -1)
        dim_first = is_conv_state_dim_first()
        kind = _text([spec.mamba_type.name, self.tensor.device.type])
        known = spec.mamba_type.name in ("MAMBA2", "GDN_ATTN") and len(spec.shapes) == 2
        if spec.tp_replicated or not known:
            layout = _text([kind, "DS" if dim_first else "SD", str(spec.shapes), str(spec.dtypes)])
            heads = None if spec.tp_replicated else self._shares(1)
            return [View("state", pages.unsqueeze(1), "block head dim", heads, layout)]

        states, offset = [], 0
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
            size = prod(shape) * dtype.itemsize
            states.append(pages[:, offset : offset + size].view(dtype).unflatten(1, shape))
            offset += round_up(size, spec.state_alignment)
        conv, ssm = states
        _, heads_here, head_width, state_width = ssm.shape
        views = [View("ssm", ssm, "block head dim dim", self._shares(heads_here), kind)]
        # Each of the convolution's three inputs is sharded on its own.
        split = derive_mamba_conv_split(spec, self._rank[0], require_dim_first=False)
        inputs = (conv if dim_first else conv.mT).split(list(split.local_proj_dims), dim=1)
        values_at = 0 if spec.mamba_type.name == "MAMBA2" else 2
        for number, channels in enumerate(inputs):
            array = channels.unflatten(1, (-1, head_width if number == values_at else state_width))
            heads = self._shares(array.shape[1])
            views.append(View(f"conv{number}", array, "block head dim dim", heads, kind))
        return views


def _text(traits: list[str]) -> str:
    return " ".join(filter(None, traits))
