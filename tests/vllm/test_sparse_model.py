"""A small random DeepSeek V3.2 on a GPU: KVFERRY_TOPK, and the connector beside HiSparse."""

import pytest
from engine_support import served_store
from engines import NO_WARM_UP, ON_GPU, Engine, connector
from round_trips import check_handoff
from vllm.utils.deep_gemm import is_deep_gemm_supported

from kvferry.vllm import _topk

pytestmark = [
    pytest.mark.skipif(not ON_GPU, reason="vLLM has no GPU"),
    pytest.mark.skipif(ON_GPU and not is_deep_gemm_supported(), reason="vLLM has no DeepGEMM"),
    pytest.mark.timeout(900),
]

K, LAYERS = 2048, 2
SETTINGS = {
    "dtype": "bfloat16",
    "block_size": 64,
    "max_model_len": 32768,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 512 << 20,
    "enforce_eager": False,
}


class SparseEngine(Engine):
    tolerance = 0.1

    def __init__(self, model, transfer=None, **arguments):
        super().__init__(model.path, transfer, **SETTINGS | arguments)


@pytest.fixture(scope="module")
def reference(models):
    """Selects with PyTorch in decode, and with vLLM's exact kernel in prefill."""
    kernels = {"sparse_indexer_topk_backend": "torch"}
    with SparseEngine(models("sparse"), kernel_config=NO_WARM_UP | kernels) as engine:
        yield engine


@pytest.mark.parametrize("mode", ["1", "deterministic"])
def test_selections_and_answers_are_the_references(models, reference, tokens, mode):
    arguments = {
        "environment": {"KVFERRY_TOPK": mode},
        "worker_extension_cls": "selection_audit.SelectionAudit",
    }
    with SparseEngine(models("sparse"), **arguments) as engine:
        engine.call("collective_rpc", "take_audit")  # The warm-up's scores are not meaningful.
        prompts = [tokens(length, length) for length in (100, 2050, 5000, 20000)]
        for prompt in prompts:
            reference.check(prompt, engine.generate(prompt, 4))
        engine.reset_prefix_cache()
        for name in [engine.submit(prompt, 16) for prompt in prompts]:
            engine.answer(name)
        (audit,) = engine.call("collective_rpc", "take_audit")
    assert (audit["by"], audit["wrong"]) == (_topk.__name__, 0)
    assert audit["decode"] >= LAYERS * 3 * (3 + 15)
    assert audit["prefill"] >= LAYERS * 2 * (20000 - K)


def with_hisparse(transfer):
    pool = {"host_pool_gib": 1}
    hisparse = connector() | {
        "kv_connector": "HiSparseConnector",
        "kv_connector_extra_config": pool,
    }
    both = {"connectors": [transfer, hisparse]}
    return connector() | {"kv_connector": "MultiConnector", "kv_connector_extra_config": both}


def test_engines_with_and_without_hisparse_share_caches(models, reference, tokens, address):
    model, transfer = models("sparse"), connector(store=str(address))
    with (
        served_store(address, "--page-tokens", 64, "--host-bytes", "256MiB"),
        SparseEngine(model, transfer) as plain,
        SparseEngine(model, with_hisparse(transfer)) as hisparse,
    ):
        for seed, (source, destination) in enumerate([(plain, hisparse), (hisparse, plain)]):
            check_handoff(reference, source, destination, tokens(5000, seed))
            prompt = tokens(4100, seed + 2)
            assert source.restored_tokens(reference, prompt) == 0
            assert destination.restored_tokens(reference, prompt) == 4096
            assert source.restored_tokens(reference, prompt) == 4096
