"""A real vLLM engine that takes a step only when told to, so that a test can act between steps."""

import gc
import io
import logging
import multiprocessing
import sys
import time
import traceback
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load_file
from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.entrypoints.cli.main import main as command_line
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.platforms import current_platform
from vllm.v1.engine import utils as engine_utils
from vllm.v1.executor import multiproc_executor
from vllm.v1.metrics.reader import Counter, Histogram

if current_platform.is_cpu():  # Spawned processes would each import vLLM again.
    for module in (engine_utils, multiproc_executor):
        module.get_mp_context = lambda: multiprocessing.get_context("fork")
    import vllm.v1.worker.cpu_worker  # noqa: F401

gc.freeze()  # vLLM collects garbage several times in each start.

TIMEOUT_SECONDS = 60


@register_model_loader("streamed")
class StreamedLoader(DefaultModelLoader):
    """Stands for a loader that kvferry does not know, whose weights could come from anywhere."""

    def __init__(self, load_config):
        super().__init__(replace(load_config, load_format="auto"))


@dataclass
class Answer:
    samples: list[list[int]]
    logprobs: list[float]
    """Of the first sample's tokens."""
    reason: str
    failed: bool
    """Whether any sample ended with an error."""
    params: dict | None

    @property
    def tokens(self):
        return self.samples[0]


class SteppedEngine:
    def __init__(self, arguments):
        self._log = io.StringIO()
        logging.getLogger("kvferry.engine").addHandler(logging.StreamHandler(self._log))
        self._llm = LLM(**arguments)
        self._engine = self._llm.llm_engine
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._outputs = {}

    def add(
        self,
        name,
        prompt,
        length,
        params=None,
        salt=None,
        adapter=None,
        image=None,
        image_id=None,
        **sampling,
    ):
        sampling = SamplingParams(
            **{"temperature": 0, **sampling},
            max_tokens=length,
            ignore_eos=True,
            logprobs=0,
            detokenize=False,
            extra_args=params and {"kv_transfer_params": params},
        )
        if isinstance(prompt, list):
            prompt = {"prompt_token_ids": prompt}
        else:
            prompt = {"prompt_embeds": torch.from_numpy(prompt)}
        prompt |= {"cache_salt": salt} if salt else {}
        prompt |= {"multi_modal_data": {"image": image}} if image else {}
        prompt |= {"multi_modal_uuids": {"image": [image_id]}} if image_id else {}
        self._engine.add_request(
            name, prompt, sampling, lora_request=adapter and LoRARequest(*adapter)
        )

    def abort(self, name):
        self._engine.abort_request([name])

    def step(self, times=1):
        for _ in range(times):
            for output in self._engine.step():
                if (earlier := self._outputs.setdefault(output.request_id, output)) is not output:
                    earlier.add(output, aggregate=False)
                    earlier.kv_transfer_params = output.kv_transfer_params

    def _step_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"no progress: {self.statuses()}"
            self.step()

    def answer(self, name):
        self._step_until(lambda: name in self._outputs and self._outputs[name].finished)
        output = self._outputs.pop(name)
        first = output.outputs[0]
        return Answer(
            [list(sample.token_ids) for sample in output.outputs],
            [
                step[t].logprob
                for t, step in zip(first.token_ids, first.logprobs or [], strict=True)
            ],
            first.finish_reason,
            any(sample.finish_reason == "error" for sample in output.outputs),
            output.kv_transfer_params,
        )

    def run_until_idle(self):
        """Steps until no request or move is in progress. Returns how many blocks are still held."""
        self._step_until(lambda: not self._scheduler.has_requests())
        return self.held_blocks()

    def held_blocks(self):
        pool = self._scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def statuses(self):
        return sorted(request.status.name for request in self._scheduler.requests.values())

    def reset_prefix_cache(self, store_too=False):
        """Empties vLLM's own prefix cache."""
        assert self._llm.reset_prefix_cache(reset_connector=store_too)

    def sleep_and_wake_connector(self):
        """Makes the calls that sleep mode makes to a connector. It needs a GPU for the rest."""
        self.call_core("pause_scheduler", reset_connector=False)
        self._llm.collective_rpc(lambda _: get_kv_transfer_group().unregister_kv_caches())
        self.call_core("_set_kv_connector_handshake_metadata")
        self.call_core("resume_scheduler")

    def call(self, method, *args, **kwargs):
        """Calls a method of `LLM`."""
        return getattr(self._llm, method)(*args, **kwargs)

    def call_core(self, method, *args, **kwargs):
        """Calls a method of the engine core that `vllm serve` exposes and `LLM` lacks."""
        return getattr(self._engine.engine_core.engine_core, method)(*args, **kwargs)

    def train(self, folder, version):
        """Sends that checkpoint's tensors as a trainer in this process would."""
        self._llm.start_weight_update()
        tensors = load_file(folder / "model.safetensors", device=current_platform.device_type)
        self._llm.update_weights({"update_info": {"weights": tensors.items()}})
        self._llm.finish_weight_update(version)

    def overwrite(self, folder, name):
        """Writes one parameter directly, bypassing vLLM's loader."""
        value = load_file(folder / "model.safetensors")[name]
        self._llm.apply_model(lambda model: model.get_parameter(name).data.copy_(value) is None)

    def step_for(self, seconds):
        """Keeps stepping for `seconds`, as a server does while it has work."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.step()
            time.sleep(0.005)

    def counters(self):
        """The counters of /metrics, by keys like `kvferry_bytes receive` and `num_preemptions`."""
        found = {}
        for metric in self._llm.get_metrics():
            labels = [metric.labels.get(label) for label in ("move", "reason", "source")]
            name = " ".join(filter(None, [metric.name.removeprefix("vllm:"), *labels]))
            if isinstance(metric, Counter | Histogram):
                found[name] = metric.value if isinstance(metric, Counter) else metric.count
        return found

    def gauge(self, name):
        return next(m.value for m in self._llm.get_metrics() if m.name == f"vllm:kvferry_{name}")

    def log(self):
        """The connector's log so far."""
        return self._log.getvalue()

    def close(self):
        self._engine.engine_core.shutdown()


def serve(connection, arguments):
    def reply(work):
        try:
            result = work()
        except Exception:
            connection.send((None, traceback.format_exc()))
            return None
        connection.send((None if isinstance(result, SteppedEngine) else result, None))
        return result

    engine, method = reply(lambda: SteppedEngine(arguments)), None
    while engine is not None and method != "close":
        method, args, kwargs = connection.recv()
        reply(lambda: getattr(engine, method)(*args, **kwargs))  # noqa: B023


def run_command(arguments):
    sys.argv = ["vllm", *arguments]
    command_line()
