"""Records which files vLLM's loaders read weights from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm.config import VllmConfig
from vllm.model_executor import model_loader as loaders

from .._engine.file_digests import FileSet
from ._configuration import draft_model_config

# For each loader, how to get the file paths from the result of its `_prepare_weights`.
_FILES: dict[type, Callable[[Any], Iterable[str | Path]]] = {
    loaders.DefaultModelLoader: lambda result: result[1],
    loaders.RunaiModelStreamerLoader: lambda files: files,
    loaders.ShardedStateLoader: lambda folder: Path(folder).glob("*.safetensors"),
}


def load_formats(config: VllmConfig) -> list[Any]:
    """The load configurations of the model and of its draft."""
    speculation = config.speculative_config
    own = speculation.draft_load_config if speculation and draft_model_config(config) else None
    return [config.load_config] if own is None else [config.load_config, own]


class CheckpointRecorder:
    """The checkpoints that one load of the model has read, in order."""

    def __init__(self, config: VllmConfig, hashed: bool) -> None:
        self._hashed = hashed
        self.files: list[FileSet] = []
        self.problem = ""
        """Why `files` does not cover everything that was loaded; empty if it does."""
        for load in load_formats(config):
            loader = loaders.get_model_loader_cls(load)
            if loader not in _FILES and loader is not loaders.DummyModelLoader:
                self.problem = f"the load format {load.load_format!r} has no files to read"

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for loader in _FILES:
                stack.enter_context(patch.object(loader, "_prepare_weights", self._spy(loader)))
            yield

    def _spy(self, loader: Any) -> Callable[..., Any]:
        prepare = loader._prepare_weights

        def spy(*args: Any, **kwargs: Any) -> Any:
            result = prepare(*args, **kwargs)
            self._add(_FILES[loader](result))
            return result

        return spy

    def _add(self, paths: Iterable[str | Path]) -> None:
        try:
            files = FileSet(paths)
        except OSError:
            files = FileSet([])
        if not files.stamps:
            self.problem = "they are not in local files"
        elif all(files.stamps != known.stamps for known in self.files):
            self.files.append(files)
            if self._hashed:
                files.start_hashing()
