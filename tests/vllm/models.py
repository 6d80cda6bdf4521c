"""Tiny models of each kind of cache, and transformers as the oracle of what they generate."""

import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

VOCABULARY = 256
_COMMON = {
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
    "window": (
        "gemma3_text",
        {"head_dim": 32, "sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


@dataclass
class Model:
    path: Path | str
    reference: torch.nn.Module

    @staticmethod
    def make(kind, folder):
        family, fields = KINDS[kind]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **{**_COMMON, **fields})
        reference = transformers.AutoModelForCausalLM.from_config(config).eval()
        reference.save_pretrained(folder)
        return Model(folder, reference)

    def check(self, prompt, answer, tolerance=2e-3):
        """That each token was the likeliest, and as likely as the engine says."""
        assert answer.reason == "length"
        with torch.no_grad():
            logits = self.reference(torch.tensor([prompt + answer.tokens]), use_cache=False).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        chosen = best[range(len(answer.tokens)), answer.tokens].tolist()
        assert answer.logprobs == pytest.approx(chosen, abs=tolerance)
        assert chosen == pytest.approx(best.max(-1).values.tolist(), abs=tolerance)
