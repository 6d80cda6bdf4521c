"""Runs in vLLM's environment, for `test_with_vllm.py`. Each call and reply is a line of JSON."""

import json
import os
import sys
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import conftest  # noqa: F401  # It sets up the environment of vLLM's test engines.
import numpy as np
import torch
import transformers
from engines import LOADED, Engine, connector
from simulated_engine import simulated_engines
from simulated_models import DeepSeekV32, KernelLayout, SimulatedModel
from tiny_models import COMMON
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.llama import LlamaForCausalLM

import kvferry as kv
from kvferry._engine.keys import KeyContext, RequestKeys
from kvferry.vllm._caches import describe

HEAD_WIDTH = 32


@dataclass(frozen=True)
class DenseOnGpu(SimulatedModel):
    """The tiny dense model's layers, with the cache of a GPU's attention back end."""

    architecture = "LlamaForCausalLM", LlamaForCausalLM

    @property
    def arguments(self):
        return {"block_size": 32, "dtype": "float32", "max_model_len": 512}

    def configuration(self, **fields):
        return transformers.LlamaConfig(**COMMON, **fields)

    def add_layer(self, config, layer, prefix):
        heads = 2 // config.parallel_config.tensor_parallel_size
        path = f"{prefix}.attn"
        Attention(heads, HEAD_WIDTH, 1.0, heads, cache_config=config.cache_config, prefix=path)
        return {path: KernelLayout((2 * HEAD_WIDTH * 4,), heads=2)}


class Peer:
    engine = None

    def start(self, model, store, options):
        if self.engine is not None:
            self.engine.kill()
        self.engine = Engine(model, connector(store=store), **options)

    def generate(self, prompt, request):
        self.engine.reset_prefix_cache()
        self.engine.counter_deltas()
        answer = self.engine.generate(prompt, 3, **request)
        loaded = self.engine.counter_deltas()[LOADED]
        return [answer.tokens, answer.logprobs, answer.reason, loaded]

    def put_from_gpu_layout(self, model, identity, store, prompt):
        """Two ranks put transformers' rows, from where the GPU's kernels would write them."""
        reference = transformers.AutoModelForCausalLM.from_pretrained(model)
        with torch.no_grad():
            layers = reference(torch.tensor([prompt])).past_key_values.layers
        blocks = list(range(1, 1 + len(prompt) // 32))
        keys = RequestKeys(KeyContext(identity), 32).up_to(len(prompt), lambda: np.array(prompt))
        with TemporaryDirectory() as folder, simulated_engines(folder) as start:
            for head, rank in enumerate(start(DenseOnGpu(), 2).ranks):
                for number, layer in enumerate(layers):
                    rows = torch.cat([layer.keys[0, head], layer.values[0, head]], dim=1)
                    tensor = rank.tensors[f"model.layers.{number}.self_attn.attn"]
                    tensor[blocks, 0] = rows.view(len(blocks), 32, -1)
                [cache] = describe(rank.vllm_config, rank.layout, rank.tensors, identity).values()
                with kv.Store.connect(store) as client:
                    client.put(cache.span(blocks, len(prompt)), keys).wait()

    def put_sparse_cache(self, store):
        """Puts 64 tokens of DeepSeek V3.2's cache, in which each latent is its layer's number."""
        with TemporaryDirectory() as folder, simulated_engines(folder) as start:
            [rank] = start(DeepSeekV32()).ranks
            for layer in range(2):
                rank.tensors[f"model.layers.{layer}.self_attn.attn"].fill_(layer + 1)
            with kv.Store.connect(store) as client:
                for cache in describe(rank.vllm_config, rank.layout, rank.tensors, "m").values():
                    client.put(cache.span([1], 64), kv.page_keys(range(64), 32)).wait()


if __name__ == "__main__":
    peer = Peer()
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as replies:
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(peer, method)(*arguments)), file=replies)
