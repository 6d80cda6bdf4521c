"""The identity of a rank's weights, from their files at start-up and through updates in place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.model_loader import loader as loaders
from sglang.srt.runtime_context import get_parallel, get_serving

from .._engine import logger
from .._engine.checkpoints import CheckpointRecorder, Loaders, identify_weights
from .._engine.identity import ModelIdentity, ModelOrigin, WeightUpdates, digest_of
from .._engine.weight_log import DRAFT, WeightLog
from .._engine.wrapping import wrap_method
from ._configuration import cache_scales, configuration_digest

_LOADERS: Loaders = {
    loaders.DefaultModelLoader: lambda result: result[1],
    loaders.RunaiModelStreamerLoader: lambda result: result[1],
    loaders.ShardedStateLoader: lambda folder: Path(folder).glob("*.safetensors"),
}
_FORMATS_WITH_FILES = (
    "auto",
    "pt",
    "safetensors",
    "fastsafetensors",
    "mistral",
    "layered",
    "runai_streamer",
    "sharded_state",
)


def model_runners(scheduler: Any) -> list[tuple[str, Any]]:
    """The target's runner and its drafts', each with a prefix for its tensors' names."""
    draft = scheduler.draft_worker
    drafts = [] if draft is None else draft.weight_update_runners()
    return [("", scheduler.tp_worker.model_runner), *((f"{DRAFT}{n}:", r) for n, r in drafts)]


class Weights:
    """All ranks create it together, and follow each update together."""

    def __init__(self, scheduler: Any, load: Callable[[], None], given_name: str | None) -> None:
        """Calls `load`, which builds the models."""
        arguments = scheduler.server_args
        configurations = [configuration_digest(arguments, scheduler.model_config)]
        read = CheckpointRecorder(_LOADERS, hashed=given_name is None)
        with read.recording():
            load()
        runners = model_runners(scheduler)
        configurations += [configuration_digest(arguments, r.model_config) for _, r in runners[1:]]
        formats = [_load_format(runner) for _, runner in runners]
        if unknown := set(formats) - {"dummy", *_FORMATS_WITH_FILES}:
            read.problem = f"kvferry does not know the files of the load format {unknown.pop()!r}"
        weights, problem = identify_weights(read, given_name, [f == "dummy" for f in formats])
        self._models = [(prefix, runner.model) for prefix, runner in runners]
        has_fp8 = runners[0][1].kv_cache_dtype.itemsize == 1
        origin = ModelOrigin(
            scheduler.model_config.hf_config.model_type or "model",
            digest_of(configurations) if runners[1:] else configurations[0],
            weights,
            cache_scales(self._models) if has_fp8 else frozenset(),
            problem,
        )
        self._identity = ModelIdentity(get_parallel().world_group.all_gather_object(origin))
        # If the weights have no name, each rank has made up another.
        self._identity = get_parallel().world_group.broadcast_object(self._identity)
        self._experts_move = bool(arguments.enable_eplb)
        self._log = WeightLog(self._parameters, torch.device(scheduler.device), read.files)
        self._updates: list[WeightUpdates] = []
        self._names: dict[str, str] = {}
        self._bypassed_loader = self._reloading = False
        self.settled = True
        """False from the start of an update to its end, while `name` is still the old one."""
        for prefix, model in self._models:
            if hasattr(model, "load_weights"):
                wrap_method(model, "load_weights", partial(self._load_tensors, prefix))

    @property
    def problem(self) -> str:
        """Why the weights match no other engine's; empty if they may."""
        return self._identity.problem

    @property
    def name_at_start(self) -> str:
        return self._identity.at_start

    @property
    def name(self) -> str:
        version = get_serving().weight_version
        if version not in self._names:
            name = self._identity.after(self._updates, None if version == "default" else version)
            self._names = {version: name}
            if name != self.name_at_start:
                logger.info("kvferry's model identity is now %s", name)
        return self._names[version]

    def begin_update(self, bypasses_loader: bool = False) -> None:
        self.settled = False
        self._bypassed_loader |= bypasses_loader

    def end_update(self) -> None:
        parallel = get_parallel()
        # A fingerprint misses experts that move, and the ranks that take this call at another time.
        is_partial = self._experts_move or parallel.pp_size > 1 or parallel.attn_dp_size > 1
        if is_partial and self._bypassed_loader:
            self._log.record_unknown()
        updates = self._log.inspect(only_loads=not self._bypassed_loader)
        self._updates = control_request_all_gather_object(updates)
        self._bypassed_loader, self.settled, self._names = False, True, {}

    def check_after_resume(self) -> None:
        """Weights that were released come back as they were, or else await an update."""
        self.settled = all(control_request_all_gather_object(self._log.is_unchanged()))

    @contextmanager
    def reloading(self) -> Iterator[Callable[[bool], None]]:
        """Around a load from files. The block calls what it is given with the load's success."""
        read = CheckpointRecorder(_LOADERS, hashed=True)
        succeeded: list[bool] = []
        self._reloading = True
        try:
            with read.recording():
                yield succeeded.append
        finally:
            self._reloading = False
            if succeeded == [True] and read.is_complete:
                self._log.record_files(read.files)
            elif succeeded == [True] or read.files or read.problem:
                self._log.record_unknown()

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        # Load balancing moves experts between ranks, which changes no result.
        for prefix, model in self._models:
            for name, tensor in model.named_parameters():
                if not (self._experts_move and ".experts." in name):
                    yield prefix + name, tensor

    def _load_tensors(
        self, prefix: str, load: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._reloading:
            weights = self._log.record_tensors(prefix, weights)
        return load(weights, *args, **kwargs)


def _load_format(runner: Any) -> str:
    chosen = runner.load_config.load_format
    return str(getattr(chosen, "value", chosen))
