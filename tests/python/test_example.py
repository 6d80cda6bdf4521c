"""examples/disaggregated_generate.py, run as a user would."""

from pathlib import Path

import pytest
from support import run_python

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "disaggregated_generate.py"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


def generate(*arguments):
    result = run_python(EXAMPLE, "--new-tokens", 12, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = dict(line.split(": ", 1) for line in result.stdout.splitlines() if ": " in line)
    assert lines["disaggregated"] == lines["one process"].strip()
    assert "All 12 tokens are equal." in result.stdout
    return lines


def test_a_pretrained_model():
    from huggingface_hub import constants, try_to_load_from_cache

    cached = isinstance(try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors"), str)
    if constants.HF_HUB_OFFLINE and not cached:
        pytest.skip(f"HF_HUB_OFFLINE is set, and {DEFAULT_MODEL} is not in the cache")
    assert "3 ranks -> decode" in generate()


def save_tiny_llama(folder, words):
    import tokenizers
    import torch
    import transformers

    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=48,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
        initializer_range=0.3,  # Large, so that each token depends on the cache.
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_a_folder_with_heads_that_do_not_divide_among_the_ranks(tmp_path):
    words = [f"w{index}" for index in range(200)]
    save_tiny_llama(tmp_path, words)
    lines = generate("--model", tmp_path, "--ranks", 2, "--prompt", " ".join(words[:37]))
    head_bytes = 2 * 2 * 37 * 8 * 4
    assert lines["prefill -> rank with heads [1, 3)"].startswith(f"{2 * head_bytes:,} B")
    assert lines["2 ranks -> decode"].startswith(f"{3 * head_bytes:,} B")
    assert len(set(lines["disaggregated"].split())) > 4
