"""Decides in each step whether vLLM's hooks around attention may stand for single layers.

If they may, the step waits for a restore, and marks a send ready, layer by layer. If not, it waits
before its first kernel, and marks after its last.
"""

from collections import Counter

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._engine.orders import StepOrders
from .._engine.worker import ConnectorWorker
from .._errors import Error
from ._hisparse import has_host_pool
from ._plane_names import PlaneNames

# Match these classes exactly. Each reads its cache only between its two hooks, and has written the
# step's rows by the second.
_HOOKED = (Attention, ChunkedLocalAttention, MLAAttention)


def _hooked_layers(config: VllmConfig, layout: KVCacheConfig) -> dict[str, int]:
    """The id of each layer that has a cache, by name. Empty unless hooks can stand for them."""
    if has_host_pool(layout):
        return {}
    modules = config.compilation_config.static_forward_context
    paths = {path for tensor in layout.kv_cache_tensors for path in tensor.layers}
    # With smaller units of hashing, vLLM copies partly shared blocks before a step.
    copies_blocks = any(g.block_size != layout.hash_block_size for g in layout.kv_cache_groups)
    lacks_hooks = any(
        type(modules[path]) not in _HOOKED or getattr(modules[path], "is_draft_layer", False)
        for path in paths
    )
    # Each microbatch calls a layer's hooks, for a part of the step's rows.
    if copies_blocks or lacks_hooks or config.parallel_config.use_ubatching:
        return {}
    names = PlaneNames(config, layout)
    ids = {path: names.layer_id(path) for path in paths}
    # In a layer with several attention modules, as LongCat's, no one hook ends the layer.
    return ids if len(set(ids.values())) == len(ids) else {}


def _replays_one_graph() -> bool:
    """vLLM replays a whole step's graph outside any forward context, and calls no hook."""
    return (
        not is_forward_context_available()
        or get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.FULL
    )


class LayerHooks:
    """One rank's handling of the calls that vLLM makes before, within and after a step."""

    def __init__(self, config: VllmConfig, layout: KVCacheConfig, worker: ConnectorWorker) -> None:
        self._worker = worker
        self._layers = _hooked_layers(config, layout)
        self._proven = False
        """Whether a step has shown that the model calls each layer's hooks exactly once."""
        self._by_layer = False
        self._calls: Counter[str] | None = None
        """The calls of each layer in this step, if the step should make them."""

    @property
    def has_plain_layers(self) -> bool:
        return bool(self._layers)

    def before_step(self, orders: StepOrders) -> None:
        """On a GPU, vLLM calls this before it touches any block, as it does to copy a state."""
        if orders.copies_blocks or (orders.computes and not self._layers):
            self._worker.admission.wait_for_layer()

    def before_forward(self, orders: StepOrders) -> None:
        self._by_layer, self._calls = False, None
        wanted = self._worker.admission.admitted or orders.progress or not self._proven
        if not (orders.computes and self._layers and wanted):
            return
        # Some models have kernels of their own, with no hooks, for steps that only decode.
        if orders.prefills and not _replays_one_graph():
            self._by_layer, self._calls = self._proven, Counter()
        if not self._by_layer:
            self._worker.admission.wait_for_layer()

    def before_attention(self, name: str) -> None:
        if self._calls is None or name not in self._layers:
            return
        self._calls[name] += 1
        if self._by_layer:
            self._worker.admission.wait_for_layer(self._layers[name])

    def after_attention(self, name: str, orders: StepOrders) -> None:
        if self._by_layer and name in self._layers:
            self._worker.mark_layer_ready(orders, self._layers[name])

    def after_forward(self) -> None:
        calls, self._calls = self._calls, None
        if calls is None:
            return
        unseen = self._layers.keys() - calls.keys()
        if unseen and self._by_layer and self._worker.admission.admitted:
            raise Error(f"the layer {min(unseen)} has run without waiting for its cache")
        self._proven, self._by_layer = not unseen and calls.total() == len(calls), False
