"""The `steps` suite: the top-k's share of whole steps in vLLM, at 128K tokens of context."""

import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from .._cli.processes import RemoteObject, stop_all
from .._errors import InvalidArgument
from .results import BenchSetup, Result, ShowProgress, Table
from .serving.model import write_random_model

# DeepSeek V3.2's first three layers, which have no experts, and a small vocabulary.
_MODEL = {"model_type": "deepseek_v32", "num_hidden_layers": 3, "vocab_size": 4096}
# Parts of the names of kvferry's kernel and of vLLM's.
_TOPK_KERNELS = re.compile("select_rows|topKPerRow|(cooperative|persistent|sampled|filtered)_topk")


class StepTime(NamedTuple):
    """The seconds for which the GPU is busy in one step."""

    all: float
    topk: float


def step_time(kernels: Iterable[tuple[str, float, float]], steps: int) -> StepTime:
    """From each kernel's name, start and stop.

    A kernel that has started early is charged only from the end of the one before it.
    """
    busy = topk = 0.0
    last_stop = -float("inf")
    for name, start, stop in sorted(kernels, key=lambda kernel: kernel[2]):
        seconds, last_stop = stop - max(start, last_stop), stop
        busy += seconds
        if _TOPK_KERNELS.search(name):
            topk += seconds
    return StepTime(busy / steps, topk / steps)


def _result(case: str, own: StepTime, ordered: StepTime, theirs: StepTime) -> Result:
    details: dict[str, float | str] = {
        "deterministic seconds": ordered.all,
        "% top-k": 100 * own.topk / own.all,
        "% top-k in vLLM": 100 * theirs.topk / theirs.all,
    }
    return Result(case, 0, own.all, "vLLM", theirs.all, details)


def step_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    if setup.device != "cuda" or find_spec("vllm") is None:
        raise InvalidArgument("the suite 'steps' needs a GPU, and vllm in this environment")
    from .steps_gpu import ProfiledEngine

    times = []
    with TemporaryDirectory(prefix="kvferry-bench-") as folder:
        write_random_model(_MODEL, Path(folder), setup.device)
        for mode in ("1", "deterministic", "0"):
            progress(f"steps: KVFERRY_TOPK={mode}")
            engine = RemoteObject("vLLM", ProfiledEngine, folder, mode)
            try:
                profiles = engine.call("profile_steps")
                times.append({case: step_time(*profile) for case, profile in profiles.items()})
                if mode == "0":
                    yield "steps", [_result(c, *(each[c] for each in times)) for c in profiles]
                    progress("steps: top-k on the model's scores")
                    yield "topk on the model's scores", engine.call("select_from_own_scores")
            finally:
                stop_all([engine], timeout=10)
