"""Which of vLLM's loaders read weights from files."""

from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor import model_loader as loaders

from .._engine.checkpoints import CheckpointRecorder, Loaders
from ._configuration import draft_model_config

_LOADERS: Loaders = {
    loaders.DefaultModelLoader: lambda result: result[1],
    loaders.RunaiModelStreamerLoader: lambda files: files,
    loaders.ShardedStateLoader: lambda folder: Path(folder).glob("*.safetensors"),
}


def load_formats(config: VllmConfig) -> list[Any]:
    """The load configurations of the model and of its draft."""
    speculation = config.speculative_config
    own = speculation.draft_load_config if speculation and draft_model_config(config) else None
    return [config.load_config] if own is None else [config.load_config, own]


def checkpoint_recorder(config: VllmConfig, hashed: bool) -> CheckpointRecorder:
    problem = ""
    for load in load_formats(config):
        if loaders.get_model_loader_cls(load) not in (*_LOADERS, loaders.DummyModelLoader):
            problem = f"the load format {load.load_format!r} has no files to read"
    return CheckpointRecorder(_LOADERS, hashed, problem)
