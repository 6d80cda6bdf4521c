"""Writes a pretrained model's real cache as raw bf16, for `kvferry bench --cache-sample`."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).resolve().parents[1] / "LICENSE"
TOKENS = 704  # All layers then fit in the 16 MiB that the benchmark reads.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file

    words = " ".join(TEXT.read_text(encoding="utf-8").split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(words, return_tensors="pt").input_ids[:, :TOKENS]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    with torch.no_grad():
        layers = model(tokens, use_cache=True).cache.layers
    by_head = torch.cat([plane for layer in layers for plane in (layer.keys, layer.values)])
    by_token = by_head.transpose(1, 2).contiguous()  # As the engines keep it.
    file.parent.mkdir(parents=True, exist_ok=True)
    by_token.view(torch.uint8).numpy().tofile(file)


if __name__ == "__main__":
    main()
