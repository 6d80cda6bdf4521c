"""Makes an engine's restores as late as they are allowed to be.

A real restore of a small cache ends before any step could overtake it. Here each layer is copied
only when the connector waits for it, so a missing wait gives a wrong answer.
"""

from dataclasses import replace

from vllm.distributed.kv_transfer import get_kv_transfer_group


class LateRestore:
    """Stands for a restore's handle."""

    error, progress = None, 0.0

    def __init__(self, store, hit, cache, span_spec, tensors, waits):
        self._left = sorted({layer for plane in cache.spec.planes for layer in plane.layers})
        self._waits = waits
        self._blocks = span_spec.blocks
        handle = store.restore(hit, cache.span(span_spec.blocks, span_spec.tokens))
        handle.wait()
        self.stats = replace(handle.stats, move_seconds=1e-9)
        # The scheduler releases the hit on admission, so the layers come from a copy of the blocks.
        self._hidden = [(tensor, tensor[self._blocks].clone()) for tensor in tensors]
        for tensor in tensors:
            tensor[self._blocks] = 9

    def done(self):
        return not self._left

    def wait_layer(self, layer):
        for each in [each for each in self._left if each <= layer]:
            self._left.remove(each)
            self._waits.append(min(layer, 99))
            tensor, blocks = self._hidden[each]
            tensor[self._blocks] = blocks

    def cancel(self):
        self.wait_layer(99)


class _Completions:
    def __init__(self, real):
        self._real, self._late = real, []

    def add(self, handle, tag):
        if isinstance(handle, LateRestore):
            self._late.append((tag, handle))
        else:
            self._real.add(handle, tag)

    def collect(self, timeout):
        for _, handle in self._late if timeout is None else ():
            handle.cancel()
        ended = [each for each in self._late if each[1].done()]
        self._late = [each for each in self._late if each not in ended]
        return ended + self._real.collect(0 if ended else timeout)


def make_restores_late(model_worker):
    """For `collective_rpc`, in an engine with plain attention and whole blocks in each page."""
    worker = get_kv_transfer_group()._worker
    worker._completions, model_worker.waits = _Completions(worker._completions), []
    layers = model_worker.vllm_config.compilation_config.static_forward_context.values()

    def restore(order, _stream, section, _span):
        cache, (span_spec,) = worker._caches[section], order.span_specs
        tensors = [layer.kv_cache for layer in layers]
        (hit,), store = order.hits.values(), worker._store.client
        return LateRestore(store, hit, cache, span_spec, tensors, model_worker.waits)

    worker._restore = restore


def take_waits(model_worker):
    """For each layer that was copied, the layer that was waited for, or 99 for all."""
    waits, model_worker.waits[:] = list(model_worker.waits), []
    return waits
