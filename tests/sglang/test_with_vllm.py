"""One store for both engines. vLLM runs in its own environment, which `make test-vllm` has made."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from engine_support import kill_tree, served_store
from real_pools import describe, sparse_pool
from sglang_servers import Answer, Server

import kvferry as kv

ROOT = Path(__file__).parents[2]
VLLM_SETTINGS = {
    "PYTHONPATH": os.pathsep.join(str(ROOT / "tests" / name) for name in ("vllm", "python")),
    "PYTHONSAFEPATH": "1",  # This folder has a `conftest` too.
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


@pytest.fixture(scope="module")
def vllm():
    """Calls a method of `vllm_peer.Peer`."""
    reading, writing = os.pipe()
    script = Path(__file__).with_name("vllm_peer.py")
    with (
        subprocess.Popen(
            [ROOT / "build/vllm/bin/python", script, str(writing)],
            stdin=subprocess.PIPE,
            pass_fds=[writing],
            env=os.environ | VLLM_SETTINGS,
            text=True,
        ) as process,
        os.fdopen(reading) as replies,
    ):
        os.close(writing)

        def call(*arguments):
            print(json.dumps(arguments, default=str), file=process.stdin, flush=True)
            return json.loads(replies.readline())

        yield call
        kill_tree(process.pid)


@pytest.mark.parametrize(
    ("kind", "vllm_ranks", "sglang_ranks"),
    [("dense", 2, 1), ("gemma2-window", 1, 2), ("yarn-latent", 1, 2)],
)
def test_each_engine_restores_the_others_prefix(
    vllm, models, tokens, address, kind, vllm_ranks, sglang_ranks
):
    model = models(kind)

    def vllm_hit(prompt, cache_salt):
        answer = Answer(*vllm("generate", prompt, {"salt": cache_salt}))
        model.check(prompt, answer)
        return answer.cached

    def sglang_hit(prompt, cache_salt):
        return sglang.restored_tokens(model, prompt, cache_salt=cache_salt)

    with served_store(address):
        vllm("start", model.path, address, {"tensor_parallel_size": vllm_ranks})
        with Server(model.path, kvferry={"store": str(address)}, tp_size=sglang_ranks) as sglang:
            for seed, engines in enumerate([(vllm_hit, sglang_hit), (sglang_hit, vllm_hit)]):
                for salt in (None, "tenant"):
                    assert [hit(tokens(300, seed), salt) for hit in engines] == [0, 288]


def test_rows_from_a_gpu_layout_of_vllm(vllm, dense, tokens, address):
    with served_store(address), Server(dense.path, kvferry={"store": str(address)}) as sglang:
        vllm("put_from_gpu_layout", dense.path, sglang.identity(), address, tokens(96))
        assert sglang.restored_tokens(dense, tokens(96) + tokens(5, 1)) == 96


def test_rotated_index_keys_miss_where_the_latents_would_hit(vllm, address):
    pool, keys = sparse_pool(), kv.page_keys(range(64), 32)
    cache = describe(pool).caches("m")["rows"]
    latents = replace(cache.spec, planes=tuple(p for p in cache.spec.planes if p.name == "latent"))
    with served_store(address), kv.Store.connect(address) as store:
        vllm("put_sparse_cache", address)
        assert store.peek(cache.spec, keys) == 0
        with store.lookup(latents, keys) as hit:
            store.restore(hit, cache.span([2], 64, planes="latent")).wait()
    for layer in range(2):
        assert torch.all(pool.kv_buffer[layer][128:192] == layer + 1)
