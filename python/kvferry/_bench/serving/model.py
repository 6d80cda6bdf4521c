"""The model that the engines serve: the user's own, or one with random weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._cli.processes import RemoteObject, stop_all
from ..._errors import InvalidArgument
from ..._models.load import load_model
from ..._models.shapes import ITEM_BYTES

_QWEN3_4B = {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class ServedModel:
    folder: Path
    vocabulary: int

    def token_bytes(self) -> int:
        """What a token takes in the layers that keep all tokens."""
        return sum(
            len(plane.layers) * (plane.heads or 1) * plane.dim * ITEM_BYTES[plane.dtype]
            for plane in load_model(str(self.folder)).planes
            if not (plane.state or plane.window)
        )


class _RandomWeights:
    """Runs in a process of its own, which gives the GPU's memory back when it ends.

    vLLM's dummy weights will not do. They are so small that a wrong cache hardly changes an answer.
    """

    def save(self, fields: dict[str, Any], folder: Path, device: str) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # type: ignore[no-untyped-call]
        torch.manual_seed(0)
        with torch.device(device):
            config = AutoConfig.for_model(**fields)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        model.save_pretrained(folder, max_shard_size="1GB")


def write_random_model(fields: dict[str, Any], folder: Path, device: str) -> None:
    writer = RemoteObject("the model's writer", _RandomWeights)
    try:
        writer.call("save", fields, folder, device)
    finally:
        stop_all([writer], timeout=10)


def served_model(asked: str | None, scratch: Path, device: str) -> ServedModel:
    """The model in the folder `asked`, or else Qwen3-4B's shape, written under `scratch`."""
    folder = scratch / "model" if asked is None else Path(asked)
    if asked is None:
        write_random_model(_QWEN3_4B, folder, device)
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return ServedModel(folder.resolve(), int(config.get("text_config", config)["vocab_size"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidArgument(
            f"--model is '{folder}'; expected a folder with weights and a config.json that has "
            f"vocab_size ({error!r})"
        ) from None
