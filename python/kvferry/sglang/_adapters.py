"""Identifies LoRA adapters by their contents at the time that this rank loaded them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._engine.adapters import UNKNOWN_DIGEST, adapter_files, adapter_name
from .._engine.fingerprint import Fingerprint
from .._engine.identity import digest_of


class LoadedAdapter(NamedTuple):
    name: str
    digest: str


class Adapters:
    def __init__(self, arguments: Any, on_replaced: Callable[[], None]) -> None:
        """`on_replaced` is called when an id that SGLang has used before gets other contents."""
        self._on_replaced = on_replaced
        # SGLang skips weights of an adapter that vLLM applies, so the two never share its pages.
        self._settings = digest_of(["sglang", arguments.experts_shared_outer_loras])
        self._loaded: dict[str, LoadedAdapter] = {}

    def name_of(self, lora_id: str) -> str:
        return self._loaded[lora_id].name

    def key_of(self, request: Any) -> str | None:
        """What the request's keys have for its adapter. None if its contents are not known."""
        if request.lora_id is None:
            return ""
        loaded = self._loaded.get(request.lora_id)
        if loaded is None or loaded.digest == UNKNOWN_DIGEST:
            return None
        return adapter_name(loaded.digest, self._settings)

    def load_files(self, load: Callable[[], Any], reference: Any) -> Any:
        files, digest = None, UNKNOWN_DIGEST
        with suppress(OSError):
            files = adapter_files(_folder(reference.lora_path))
        result = load()
        with suppress(OSError):
            digest = UNKNOWN_DIGEST if files is None else digest_of(files.digests())
        if result.success:
            self._record(reference, digest)
        return result

    def record_tensors(self, reference: Any, config: Any, tensors: dict[str, torch.Tensor]) -> None:
        cpu = torch.device("cpu")
        values = {name: Fingerprint(tensor, cpu).digest() for name, tensor in tensors.items()}
        self._record(reference, digest_of([config.hf_config, config.added_tokens_config, values]))

    def _record(self, reference: Any, digest: str) -> None:
        before = self._loaded.get(reference.lora_id)
        self._loaded[reference.lora_id] = LoadedAdapter(reference.lora_name, digest)
        if before is not None and before.digest != digest:
            self._on_replaced()


def _folder(path_or_name: str) -> str:
    """Downloads an adapter of the Hugging Face hub, as SGLang is about to."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        return path_or_name if Path(path_or_name).is_dir() else snapshot_download(path_or_name)
    return path_or_name
