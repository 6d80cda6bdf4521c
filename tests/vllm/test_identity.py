"""What tells caches apart. Keys are on users' disks, and stay as docs/store-format.md has them."""

import pickle

from huggingface_hub import ResolvedRevision
from vllm import SamplingParams
from vllm.config import ModelConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

import kvferry as kv
from kvferry.vllm._identity import PageKeys, model_identity


def keys(tokens, lookahead=0, **context):
    request = Request("a", tokens, SamplingParams(), None, **context)
    made = PageKeys(request, 2, lookahead, b"")
    made.up_to(2)  # They are made as a request grows.
    return made.up_to(4)


def documented(*pages):
    chain = [b""]
    for tokens, extra in pages:
        chain += kv.page_keys(tokens, 2, salt=chain[-1], extra=extra)
    return chain[1:]


def test_plain_keys():
    assert keys([1, 2, 3, 4, 5]) == documented(([1, 2], "(None, [])"), ([3, 4], "(None, [])"))


def test_keys_with_an_adapter_a_salt_and_a_draft():
    context = {"lora_request": LoRARequest("tuned", 1, "/é"), "cache_salt": "tenant"}
    assert keys([1, 2, 3, 4, 5], 1, **context) == documented(
        ([1, 2], r"((('lora', 'tuned', '/\xe9'), ('cache_salt', 'tenant')), [3])"),
        ([3, 4], r"((('lora', 'tuned', '/\xe9'),), [5])"),
    )


def test_functions_as_overrides_are_told_apart_by_their_result(dense):
    def identity(epsilon):
        def override(config):
            config.rms_norm_eps = epsilon
            return config

        model = ModelConfig(str(dense.path), skip_tokenizer_init=True, hf_overrides=override)
        return model_identity(VllmConfig(model_config=model), None)

    assert identity(0.1) == identity(0.1) != identity(0.2)


def test_a_branch_stands_for_its_commit(dense):
    config = VllmConfig(model_config=ModelConfig(str(dense.path), skip_tokenizer_init=True))
    config.model_config.revision = ResolvedRevision(resolved="c0ffee", initial="main")
    in_a_worker = pickle.loads(pickle.dumps(config))
    assert model_identity(in_a_worker, None).startswith(f"{dense.path}@c0ffee ")
