"""Tiny models of each kind of cache, and transformers as the oracle of what they generate."""

import copy
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # Large, so that a single wrong row changes the result.
}
KINDS = {
    "dense": ("llama", {}),
    "one-head": ("llama", {"num_key_value_heads": 1}),
    # The CPU's attention packs blocks of such heads in its own way.
    "packed": ("llama", {"head_dim": 48}),
    "window": (
        "gemma3_text",
        {
            "head_dim": 32,
            "sliding_window": 48,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "latent": (
        "deepseek_v3",
        {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 64},
    ),
    "sparse": (
        "deepseek_v32",
        {
            "hidden_size": 512,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "first_k_dense_replace": 2,
            "q_lora_rank": 256,
            "max_position_embeddings": 32768,
            "initializer_range": 0.05,
        },
    ),
    # SGLang runs these two on the CPU.
    "gemma2-window": (
        "gemma2",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            # So high that it does not matter that some back ends ignore it. Triton's refuses None.
            "attn_logit_softcapping": 1000.0,
            "hidden_act": "gelu_pytorch_tanh",
            "sliding_window": 48,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "yarn-latent": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "first_k_dense_replace": 2,
            "q_lora_rank": 64,
            "moe_layer_freq": 1,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 2.0,
                "original_max_position_embeddings": 256,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        },
    ),
    "convolution": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "mamba2": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "attention_multiplier": 0.18,
            "mamba_n_heads": 8,
            "mamba_d_head": 32,
            "mamba_d_state": 16,
            "mamba_n_groups": 2,
            "mamba_chunk_size": 32,
        },
    ),
    "deltanet": (
        "qwen3_5_text",
        {
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    ),
}


def random_tokens(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


@dataclass
class TinyModel:
    path: Path | str
    reference: torch.nn.Module
    tolerance: float = 2e-3

    @classmethod
    def make(cls, kind, folder):
        family, fields = KINDS[kind]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **{**COMMON, **fields})
        reference = transformers.AutoModelForCausalLM.from_config(config).eval()
        reference.save_pretrained(folder)
        return cls(folder, reference)

    def tuned(self, folder, seed=1, parameter="model.layers.0.self_attn.v_proj.weight"):
        """Saves a model that differs in one tensor, and so in its cache."""
        reference = copy.deepcopy(self.reference)
        torch.manual_seed(seed)
        reference.get_parameter(parameter).data.normal_(std=0.1)
        reference.save_pretrained(folder)
        return replace(self, path=folder, reference=reference)

    def adapted(self, folder):
        """Saves a LoRA adapter that changes the first layer's values, and returns its oracle."""
        name, rank = "model.layers.0.self_attn.v_proj", 8
        reference = copy.deepcopy(self.reference)
        weight = reference.get_submodule(name).weight.data
        # Exact in 16 bits, in which an engine keeps them.
        up = torch.randint(-2, 3, (weight.shape[0], rank)) / 8
        down = torch.randint(-2, 3, (rank, weight.shape[1])) / 8
        weight += up @ down
        # SGLang takes a change of the values only beside one of the queries, which here is zero.
        factors = {name: (down, up), name.replace("v_", "q_"): (0 * down, torch.zeros(128, rank))}
        tensors = {
            f"base_model.model.{module}.lora_{letter}.weight": factor
            for module, pair in factors.items()
            for letter, factor in zip("AB", pair, strict=True)
        }
        save_file(tensors, folder / "adapter_model.safetensors")
        modules = ["q_proj", "v_proj"]
        config = {"r": rank, "lora_alpha": rank, "target_modules": modules, "peft_type": "LORA"}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return replace(self, reference=reference)

    def within(self, tolerance):
        return replace(self, tolerance=tolerance)

    def check(self, prompt, answer):
        """Checks that each token was the likeliest, with the log-probability that was reported."""
        assert answer.reason == "length"
        with torch.no_grad():
            logits = self.reference(torch.tensor([prompt + answer.tokens]), use_cache=False).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        chosen = best[range(len(answer.tokens)), answer.tokens].tolist()
        assert answer.logprobs == pytest.approx(chosen, abs=self.tolerance)
        assert chosen == pytest.approx(best.max(-1).values.tolist(), abs=self.tolerance)
