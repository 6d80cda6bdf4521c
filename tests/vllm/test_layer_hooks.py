"""When vLLM's hooks around attention may not stand for single layers."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from vllm.model_executor.layers.attention import Attention

from kvferry._engine.orders import StepOrders
from kvferry.vllm import _layer_hooks

PLAIN = ["model.layers.0.attn", "model.layers.1.attn"]
LONGCAT = ["model.layers.0.self_attn.0.attn", "model.layers.0.self_attn.1.attn"]


@pytest.fixture(autouse=True)
def _steps_run_outside_a_graph(monkeypatch):
    monkeypatch.setattr(_layer_hooks, "_replays_one_graph", lambda: False)
    names = SimpleNamespace(layer_id=lambda path: int(path.split(".")[2]))
    monkeypatch.setattr(_layer_hooks, "PlaneNames", lambda *_: names)


@pytest.mark.parametrize(
    ("paths", "calls", "microbatches", "marked"),
    [
        (PLAIN, PLAIN, False, [0, 1]),
        (PLAIN, PLAIN, True, []),
        (PLAIN, PLAIN * 2, False, []),
        (PLAIN, PLAIN[:1], False, []),
        (LONGCAT, LONGCAT, False, []),
    ],
)
def test_a_layer_is_marked_ready_only_if_one_hook_ends_it(paths, calls, microbatches, marked):
    config, worker = Mock(), Mock()
    config.parallel_config.use_ubatching = microbatches
    config.compilation_config.static_forward_context = {
        path: Attention.__new__(Attention) for path in paths
    }
    layout = SimpleNamespace(
        kv_cache_tensors=[SimpleNamespace(layers=paths)], kv_cache_groups=[], host_group_ids=[]
    )
    hooks = _layer_hooks.LayerHooks(config, layout, worker)
    orders = StepOrders("model", computes=True, prefills=True)
    for _ in range(2):  # The first step only watches the hooks.
        hooks.before_forward(orders)
        for path in calls:
            hooks.before_attention(path)
            hooks.after_attention(path, orders)
        hooks.after_forward()
    assert [call.args[1] for call in worker.mark_layer_ready.call_args_list] == marked
