"""The caches that the `sparse` suite compares: kvferry's, and the engines' HiSparse kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from .._errors import Error
from .._hot_cache import HotCache
from .optional_peers import broken_peers
from .sparse_shapes import BLOCK_TOKENS, ROW_BYTES, SLOTS, TOKENS, K, latents

LAYERS = range(16)
BLOCKS = TOKENS // BLOCK_TOKENS


class Decode:
    """A batch of requests. The layers take turns in `arrays`, and each has its own block table."""

    def __init__(self, arrays: list[Any], requests: int, shuffled: bool) -> None:
        self.host = [arrays[layer % len(arrays)] for layer in LAYERS]
        self.requests = requests
        order = torch.randperm if shuffled else torch.arange
        # Block 0 stays unused, since vLLM takes it for no block.
        ids = 1 + torch.stack([order(len(arrays[0]) - 1, device="cuda") for _ in LAYERS])
        self.table = ids[:, : requests * BLOCKS].view(-1, requests, BLOCKS).int()
        self.lengths = self.table.new_full((requests,), TOKENS)
        self.indices = self.table.new_zeros((len(LAYERS), requests, K))

    def numbers(self, count: int, dtype: Any = torch.int32) -> Any:
        return torch.arange(count, dtype=dtype, device="cuda")

    def host_rows(self, indices: Any) -> Any:
        """Maps indices of shape [layers, requests, count] to host rows."""
        blocks = self.table.long().gather(-1, indices.long() // BLOCK_TOKENS)
        return blocks * BLOCK_TOKENS + indices % BLOCK_TOKENS


class RowCache(ABC):
    """It starts empty. A fetch brings `decode.indices` into `slots`, and says where in `out`."""

    def __init__(self, decode: Decode, slots_per_request: int = SLOTS) -> None:
        self.decode = decode
        blocks = decode.requests * slots_per_request // BLOCK_TOKENS
        shape = (len(LAYERS), blocks, BLOCK_TOKENS, ROW_BYTES)
        self.slots = decode.table.new_zeros(shape, dtype=torch.uint8)
        self.out = torch.zeros_like(decode.indices)

    @abstractmethod
    def fetch(self, layer: int) -> None: ...

    def check(self, truth: Any) -> None:
        wanted = self.decode.host_rows(self.decode.indices)
        for slots, out, rows in zip(self.slots, self.out, wanted, strict=True):
            if not torch.equal(slots.view(-1, ROW_BYTES)[out], truth.view(-1, ROW_BYTES)[rows]):
                raise Error("a fetch has given wrong bytes")

    def _lru_order(self) -> Any:
        return self.decode.numbers(SLOTS, torch.int16).repeat(len(LAYERS), self.decode.requests, 1)


class OwnCache(RowCache):
    def __init__(self, decode: Decode) -> None:
        super().__init__(decode)
        self.hot = HotCache(latents(decode.host), latents(list(self.slots)), slots=SLOTS, k=K)

    def fetch(self, layer: int) -> None:
        batch = {"lengths": self.decode.lengths, "block_table": self.decode.table[layer]}
        self.hot.fetch(layer, self.decode.indices[layer], out=self.out[layer], **batch)


class _SGLangCache(RowCache):
    """It has a further block for a request's newest token, which the suite never selects."""

    def __init__(self, decode: Decode, threads: int) -> None:
        room, requests = SLOTS + BLOCK_TOKENS, decode.requests
        super().__init__(decode, room)
        self._kernels = import_module("sglang.kernels.ops.kvcache.hisparse")
        self._host_rows = decode.host_rows(decode.numbers(TOKENS).expand(len(LAYERS), requests, -1))
        self._tokens = decode.table.new_full((len(LAYERS), requests, room), -1)
        self._order = self._lru_order()
        self._for_all_layers = {
            "device_buffer_locs": decode.numbers(requests * room).view(requests, room),
            "req_pool_indices": decode.numbers(requests),
            "seq_lens": decode.lengths,
            "num_real_reqs": decode.table.new_tensor([requests]),
            "item_size_bytes": ROW_BYTES,
            "num_top_k": K,
            "hot_buffer_size": SLOTS,
            "block_size": threads,
        }

    def fetch(self, layer: int) -> None:
        self._kernels.load_cache_to_device_buffer_mla(
            top_k_tokens=self.decode.indices[layer],
            device_buffer_tokens=self._tokens[layer],
            host_cache=self.decode.host[layer].view(-1, ROW_BYTES),
            host_cache_locs=self._host_rows[layer],
            device_buffer=self.slots[layer].view(-1, ROW_BYTES),
            top_k_device_locs=self.out[layer],
            lru_slots=self._order[layer],
            **self._for_all_layers,
        )


class _VllmCache(RowCache):
    """Its two kernels, without the hop to another stream that the engine adds."""

    def __init__(self, decode: Decode) -> None:
        super().__init__(decode)
        import_module("vllm._custom_ops")  # This registers the operators.
        requests, seats = decode.requests, decode.numbers(decode.requests)
        self._rows = decode.table.new_full((len(LAYERS), requests, SLOTS), -1)
        self._order = self._lru_order()
        hot_rows, sources, destinations = decode.table.new_zeros((3, requests, K))
        self._misses = sources, destinations, torch.zeros_like(seats)
        self._for_all_layers = {
            "hot_block_table": decode.numbers(self.slots.shape[1]).view(requests, -1),
            "hot_indices": hot_rows,
            "request_state_indices": seats,
            "hot_buffer_stride": SLOTS,
            "max_union_rows": K,
            "attention_block_stride": BLOCK_TOKENS,
            "request_ids": seats,
            "host_block_size": BLOCK_TOKENS,
            "swap_host_physical_rows": sources,
            "swap_device_physical_rows": destinations,
            "swap_counts": self._misses[2],
            "num_valid_rows": seats.new_tensor([requests]),
        }

    def fetch(self, layer: int) -> None:
        host = self.decode.host[layer].view(-1, ROW_BYTES)
        torch.ops._C_cache_ops.hisparse_resolve_residency(
            host_cache=host,
            hot_cache=self.slots[layer],
            global_indices=self.decode.indices[layer],
            device_global_indices=self._rows[layer],
            lru_slots=self._order[layer],
            attention_indices=self.out[layer],
            host_block_table=self.decode.table[layer],
            **self._for_all_layers,
        )
        torch.ops._C_cache_ops.hisparse_gather_compact(host, self.slots[layer], *self._misses)


def installed_peers() -> dict[str, list[Callable[[Decode], RowCache]]]:
    """For each peer, a maker of each of its settings. SGLang's default is 960 threads."""
    peers: dict[str, list[Callable[[Decode], RowCache]]] = {
        "SGLang": [partial(_SGLangCache, threads=threads) for threads in (512, 960, 1024)],
        "vLLM": [_VllmCache],
    }
    return {
        name: makers
        for name, makers in peers.items()
        if name not in broken_peers and find_spec(name.lower()) is not None
    }
