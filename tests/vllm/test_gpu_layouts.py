"""The GPU's attention back ends, if vLLM is installed for a GPU. All engines share one GPU."""

import pytest
from engine_support import served_store
from engines import DRAFTS, ON_GPU, Engine, connector
from round_trips import check_cache_sharing, check_handoff

# Triton takes minutes to compile the kernels for state.
pytestmark = [pytest.mark.skipif(not ON_GPU, reason="vLLM has no GPU"), pytest.mark.timeout(900)]

FLASH, TRITON = {"attention_backend": "FLASH_ATTN"}, {"attention_backend": "TRITON_ATTN"}
LARGE, STATES = {"block_size": 64}, {"block_size": 128, "enable_prefix_caching": True}
GRAPHS = {
    "enforce_eager": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}
BF16 = {"dtype": "bfloat16"}


def layout(name):
    return {"environment": {"VLLM_KV_CACHE_LAYOUT": name}}


@pytest.mark.parametrize(
    ("kind", "first", "second", "path"),
    [
        pytest.param("dense", FLASH, FLASH | LARGE | GRAPHS, "direct", id="graphs"),
        pytest.param("dense", FLASH | layout("BLHNC"), TRITON | LARGE, "direct", id="back-ends"),
        pytest.param("dense", FLASH | layout("HND"), FLASH | DRAFTS, "staged", id="staged-drafts"),
        pytest.param("window", FLASH | BF16, FLASH | BF16 | LARGE, "direct", id="window"),
        pytest.param("latent", {}, LARGE, "direct", id="latent"),
    ],
)
def test_transfer_and_store_work_both_ways(models, tokens, address, kind, first, second, path):
    model, transfer = models(kind), connector(store=str(address), path=path)
    if "dtype" in first:
        model = model.within(0.08)
    with (
        served_store(address),
        Engine(model.path, transfer, **first) as one,
        Engine(model.path, transfer, **second) as other,
    ):
        check_cache_sharing(model, one, other, tokens)


def test_gated_deltanet(models, tokens):
    model, options = models("deltanet"), BF16 | {"gdn_prefill_backend": "triton"}
    with (
        Engine(model.path, connector(), **options) as prefill,
        Engine(model.path, connector(), **options) as decode,
    ):
        check_handoff(model.within(0.08), prefill, decode, tokens(150))


def test_fp8_gives_exactly_what_one_engine_does(models, tokens, address):
    """In fp8, attention rounds differently for a token that is alone in its step.

    Decode computes the prompt's last token that way. At these lengths a single engine does too,
    since its steps have 128 tokens.
    """
    model, options = models("dense"), TRITON | {"kv_cache_dtype": "fp8"}
    transfer = connector(store=str(address))
    with (
        served_store(address),
        Engine(model.path, transfer, **options) as one,
        Engine(model.path, transfer, **options | LARGE) as other,
        Engine(model.path, **options) as alone,
    ):
        alone.tolerance = 0
        check_cache_sharing(alone, one, other, tokens, lengths=(257, 385))


@pytest.mark.parametrize(
    ("kind", "options", "second"),
    [
        pytest.param("dense", TRITON | {"kv_cache_dtype": "int8_per_token_head"}, {}, id="packed"),
        pytest.param("mamba2", STATES, {"block_size": 256}, id="mamba2"),
    ],
)
def test_against_one_engine_alone(models, tokens, address, kind, options, second):
    """transformers has no quantised caches, and its Mamba 2 differs between releases."""
    model, transfer = models(kind), connector(store=str(address))
    with (
        served_store(address),
        Engine(model.path, transfer, **options) as one,
        Engine(model.path, transfer, **options | second) as other,
        Engine(model.path, **options) as alone,
    ):
        check_cache_sharing(alone, one, other, tokens)
