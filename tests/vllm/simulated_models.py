"""The attention layers of models that need a GPU, built from vLLM's own classes on the CPU.

Only what finds or prepares GPU kernels is replaced. Each model also says where those kernels keep
a token's bytes, as their sources do; that knowledge is the tests' oracle, so none of it comes from
the connector.
"""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.models.deepseek_v4.nvidia import flashmla as deepseek_v4
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4ForCausalLM
from vllm.models.deepseek_v32 import DeepseekV32ForCausalLM
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.models.minimax_m3.common import indexer as minimax_indexer
from vllm.models.minimax_m3.common import sparse_attention as minimax_sparse
from vllm.models.minimax_m3.nvidia import model as minimax
from vllm.models.minimax_m3.nvidia.sparse_attention_msa import MiniMaxM3SparseMSANvfp4Backend
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla import flashmla_sparse
from vllm.v1.attention.backends.registry import AttentionBackendEnum

SMALL = {"vocab_size": 256, "hidden_size": 128, "max_position_embeddings": 2048}


@dataclass(frozen=True)
class KernelLayout:
    """How kernels use one cache, whose tensor is [block, slot, row, byte]."""

    widths: tuple[int, ...]
    """A row's bytes. With two widths, a slot holds all rows' first parts, then all second parts."""
    heads: int = 1
    """The KV heads of the whole model."""
    slots_per_head: int = 1
    tokens_per_row: int = 1
    window: int | None = None


@contextmanager
def without_kernels():
    """vLLM then configures an engine as for a GPU, but looks for no kernels."""
    platform = type(current_platform)
    triton = AttentionBackendEnum.TRITON_ATTN
    replacements = [
        patch.dict(os.environ, KVFERRY_SECRET="a secret that only these tests use"),
        patch.object(platform, "check_and_update_config"),
        patch.object(platform, "get_attn_backend_cls", return_value=triton.get_path()),
        patch.object(torch.cuda, "Event"),
        patch.object(deepseek_v4, "compute_fp8_einsum_recipe", return_value=(None, None)),
        patch.object(
            flashmla_sparse.FlashMLASparseBackend, "get_impl_cls", lambda: _NoLatentKernel
        ),
        patch.object(minimax, "select_main_backend_and_impl_cls", _minimax_backend),
        patch.object(
            minimax_indexer,
            "select_indexer_impl_cls",
            return_value=minimax_indexer.MiniMaxM3IndexerTritonImpl,
        ),
        # These two would outlast the engine, in the process that runs all other tests too.
        patch("vllm.v1.engine.core.freeze_gc_heap"),
        patch("vllm.v1.engine.core.enable_envs_cache"),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        yield


@contextmanager
def as_rank(config):
    """Layers ask their process for its tensor-parallel rank, but here one process has them all."""
    size = config.parallel_config.tensor_parallel_size
    group = SimpleNamespace(world_size=size, rank_in_group=config.parallel_config.rank % size)
    with (
        patch.object(parallel_state, "_TP", group),
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
    ):
        yield


class _NoLatentKernel(flashmla_sparse.FlashMLASparseImpl):
    supports_dense_mha_prefill = False

    def __init__(self, **arguments):
        vars(self).update(arguments)


def _minimax_backend(kv_cache_dtype, **_):
    packed = kv_cache_dtype == "nvfp4"
    backend = MiniMaxM3SparseMSANvfp4Backend if packed else minimax_sparse.MiniMaxM3SparseBackend
    return backend, minimax_sparse.MiniMaxM3SparseTritonImpl


@dataclass(frozen=True)
class SimulatedModel:
    cache_bytes = 32 << 20

    def save(self, folder):
        """Saves only the configuration, since no simulated engine loads weights."""
        name, model_class = self.architecture
        # Otherwise vLLM inspects the class in a subprocess.
        ModelRegistry.register_model(name, model_class)
        self.configuration(architectures=[name]).save_pretrained(folder)

    def build(self, config, layers):
        """Adds this rank's layers to `config`, and returns each cache's layout by its path."""
        layouts = {}
        with as_rank(config):
            for layer in layers:
                layouts |= self.add_layer(config, layer, f"model.layers.{layer}.self_attn")
        return layouts


@dataclass(frozen=True)
class MiniMaxM3(SimulatedModel):
    """One dense layer, then sparse ones with an index."""

    cache: str = "auto"
    index: str = "bf16"

    architecture = "MiniMaxM3SparseForCausalLM", minimax.MiniMaxM3SparseForCausalLM

    @property
    def arguments(self):
        attention = {"indexer_kv_dtype": self.index}
        skipped = ["0"] if self.cache == "nvfp4" else []  # Triton has no NVFP4.
        return {
            "block_size": 128,
            "kv_cache_dtype": self.cache,
            "kv_cache_dtype_skip_layers": skipped,
            "attention_config": attention,
        }

    def configuration(self, **fields):
        fields |= {"bos_token_id": 0, "eos_token_id": 1}
        return transformers.MiniMaxM3VLTextConfig(**SMALL, **fields, num_hidden_layers=3)

    def add_layer(self, config, layer, prefix):
        kind = minimax.MiniMaxM3SparseAttention if layer else minimax.MiniMaxM3Attention
        kind(config.model_config.hf_config, layer, prefix=prefix, cache_config=config.cache_config)
        rows = KernelLayout((256 if self.cache.startswith("fp8") else 512,), heads=4)
        if layer == 0:
            return {f"{prefix}.attn": rows}
        packed = KernelLayout((64, 8), heads=4, slots_per_head=2)
        index = {"bf16": (256,), "fp8": (128,), "nvfp4": (64, 8)}[self.index]
        return {
            f"{prefix}.attn": packed if self.cache == "nvfp4" else rows,
            f"{prefix}.attn.index_cache": KernelLayout(index),
        }


@dataclass(frozen=True)
class DeepSeekV32(SimulatedModel):
    cache: str = "auto"

    architecture = "DeepseekV32ForCausalLM", DeepseekV32ForCausalLM

    @property
    def arguments(self):
        return {"block_size": 64, "kv_cache_dtype": self.cache}

    def configuration(self, **fields):
        heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 128}
        return transformers.DeepseekV32Config(**SMALL, **heads, **fields, num_hidden_layers=2)

    def add_layer(self, config, layer, prefix):
        backend = flashmla_sparse.FlashMLASparseBackend
        settings = config.model_config.hf_config
        selection = torch.empty(1, settings.index_topk, dtype=torch.int32)
        DeepseekV32Attention(config, settings, prefix, selection, attn_backend=backend)
        return {
            f"{prefix}.attn": KernelLayout((1152 if self.cache == "auto" else 656,)),
            f"{prefix}.indexer.k_cache": KernelLayout((128, 4)),
        }


@dataclass(frozen=True)
class DeepSeekV4(SimulatedModel):
    """One layer compressed 4:1, with an index, and one 128:1."""

    architecture = "DeepseekV4ForCausalLM", DeepseekV4ForCausalLM
    cache_bytes = 64 << 20

    @property
    def arguments(self):
        return {"block_size": 256, "kv_cache_dtype": "fp8"}

    def configuration(self, **fields):
        kinds = ["compressed_sparse_attention", "heavily_compressed_attention"]
        ranks = {"num_attention_heads": 8, "q_lora_rank": 128, "o_lora_rank": 128}
        return transformers.DeepseekV4Config(
            **SMALL, **ranks, **fields, num_hidden_layers=2, layer_types=kinds
        )

    def add_layer(self, config, layer, prefix):
        deepseek_v4.DeepseekV4FlashMLAAttention(config, prefix)
        layouts = {
            prefix: KernelLayout((576, 8), tokens_per_row=128 if layer else 4),
            f"{prefix}.swa_cache": KernelLayout((576, 8), window=128),
        }
        if layer:
            return layouts | {f"{prefix}.compressor.state_cache": KernelLayout((4096,), window=128)}
        return layouts | {
            f"{prefix}.compressor.state_cache": KernelLayout((8192,), window=8),
            f"{prefix}.indexer.k_cache": KernelLayout((128, 4), tokens_per_row=4),
            f"{prefix}.indexer.compressor.state_cache": KernelLayout((2048,), window=8),
        }
