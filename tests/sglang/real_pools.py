"""SGLang's own pool classes, for caches that no engine runs on the CPU."""

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.runtime_context import get_parallel

from kvferry.sglang._pools import ModelPool, Pools
from kvferry.sglang._rows import HeadLayout

SLOTS = 512
COMMON = {"device": "cpu", "enable_memory_saver": False}


def describe(pool, rank=0, size=1, heads=2, groups=None, drafts=()):
    layout = HeadLayout(rank, size, frozenset({heads}), groups)
    return Pools(ModelPool(pool, layout), [ModelPool(d, layout) for d in drafts], window=0)


def scramble(tensors):
    for tensor in tensors:
        tensor.view(torch.uint8).random_(0, 256)


def plain_pool(heads, page=16, dtype=torch.bfloat16, kind=memory_pool.MHATokenToKVPool, **options):
    return kind(SLOTS, page, dtype, heads, 32, layer_num=2, **COMMON, **options)


def sparse_pool(dtype=torch.bfloat16, **options):
    shapes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
    width = 576 if dtype == torch.bfloat16 else 656
    with get_parallel().override(attn_dcp_size=1):
        return memory_pool.DSATokenToKVPool(
            SLOTS, 64, dtype=dtype, layer_num=2, kv_cache_dim=width, **shapes, **COMMON, **options
        )


def state_pool(ranks, groups, deltanet):
    """Layers 0 and 2 have 8 heads of 16 by 4, and layer 1 has attention."""
    shape = Mamba2StateShape.create(
        tp_world_size=ranks,
        intermediate_size=8 * 16,
        n_groups=groups,
        num_heads=8,
        head_dim=16,
        state_size=4,
        conv_kernel=4,
        conv_shard_groups=[groups * 4, groups * 4, 8 * 16] if deltanet else None,
    )
    types = Mamba2StateDType(conv=torch.float32, temporal=torch.float32)
    states = memory_pool.MambaPool(
        size=4,
        spec_state_size=0,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2], dtype=types),
        mamba_layer_ids=[0, 2],
        **COMMON,
    )
    return memory_pool.HybridLinearKVPool(
        SLOTS, torch.bfloat16, 16, 1, 32, [1], mamba_pool=states, **COMMON
    )
