"""Each kind of cache on the CPU, between engines that lay it out differently."""

import pytest
from engines import DRAFTS, ON_GPU, Engine, connector, served_store
from round_trips import hands_off, share_caches

pytestmark = pytest.mark.skipif(ON_GPU, reason="these are the CPU's back ends and ranks")

slow = pytest.mark.slow
TP2, PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
# The CPU's state kernels can keep a state only at the end of a step.
STATES = {"block_size": 128, "max_num_batched_tokens": 128, "enable_prefix_caching": True}
DELTA = {"dtype": "bfloat16", "block_size": 128, "enable_prefix_caching": False}


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        pytest.param("dense", TP2, PP2 | {"block_size": 64}, id="tensor-pipeline", marks=slow),
        pytest.param("one-head", TP2, {}, id="duplicated-head", marks=slow),
        pytest.param("packed", TP2, {}, id="packed", marks=slow),
        pytest.param("dense", {}, DRAFTS, id="drafts"),
        pytest.param("window", {}, {"block_size": 64}, id="window"),
        pytest.param("latent", {}, {}, id="latent"),
        pytest.param("mamba2", TP2 | STATES, STATES, id="mamba2-tensor", marks=slow),
        pytest.param("mamba2", STATES, STATES, id="mamba2"),
    ],
)
def test_transfer_and_store_work_both_ways(models, tokens, address, kind, first, second):
    model, transfer = models(kind), connector(store=str(address))
    with (
        served_store(address),
        Engine(model.path, transfer, **first) as one,
        Engine(model.path, transfer, **second) as other,
    ):
        share_caches(model, one, other, tokens)


@slow
def test_gated_deltanet_is_resharded(models, tokens):
    model = models("deltanet")
    with (
        Engine(model.path, connector(), **DELTA, **TP2) as prefill,
        Engine(model.path, connector(), **DELTA) as decode,
    ):
        hands_off(model.within(0.08), prefill, decode, tokens(150))


def test_packed_blocks_of_another_size_are_refused(models, tokens):
    model = models("packed")
    with (
        Engine(model.path, connector()) as prefill,
        Engine(model.path, connector(), block_size=64) as decode,
    ):
        prompt = tokens(100)
        model.check(prompt, decode.generate(prompt, 3, params=prefill.prefill(prompt)))
        assert decode.counted()["kvferry_failures receive"] == 1
        assert prefill.counted()["kvferry_bytes send"] == 0
