"""vLLM's engine core, scheduler and cache planner over ranks that compute known bytes.

All ranks live in this process. Each has its own layers, memory and worker-side connector.
"""

import copy
import pickle
import time
import uuid
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from known_bytes import KnownBytes, prefix_hashes
from simulated_models import without_kernels
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import allocate_kv_cache, bind_kv_cache_to_layers
from vllm.v1.worker.worker_base import WorkerBase

TIMEOUT_SECONDS = 30
POISON = 0xA5


def _sent(message):
    """A pickled copy of `message`, as it would arrive in another process."""
    return pickle.loads(pickle.dumps(message))


@dataclass
class _Running:
    tokens: list[int]
    tables: list[list[int]]
    computed: int


class SimulatedRank:
    """Its methods are those that vLLM's executor calls on a worker."""

    get_supported_kv_cache_layouts = WorkerBase.get_supported_kv_cache_layouts
    set_kv_cache_layout = WorkerBase.set_kv_cache_layout

    def __init__(self, config, model, rank):
        self.vllm_config = config = copy.deepcopy(config)
        parallel = config.parallel_config
        parallel.rank, self._size = rank, parallel.tensor_parallel_size
        self._stage, self._rank = divmod(rank, self._size)
        layers = range(*config.model_config.get_layers_start_end_indices(parallel))
        self.layouts = model.build(config, layers)
        self._cache_bytes = model.cache_bytes
        self._connector, self._running = None, {}
        self.computed_from = {}
        """By request, the first token that this rank computed."""

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return self._cache_bytes

    def initialize_from_config(self, layouts):
        config = self.vllm_config
        self.layout = layout = copy.deepcopy(layouts[config.parallel_config.rank])
        self.tensors = self._allocate(config.cache_config.get_resolved_kv_cache_layout())
        bind_kv_cache_to_layers(self.tensors, config.compilation_config.static_forward_context)
        assert self.tensors.keys() == self.layouts.keys()
        self._caches = [
            (number, KnownBytes(p, self.layouts[p], self.tensors[p], self._size, self._rank))
            for number, group in enumerate(layout.kv_cache_groups)
            for p in group.layer_names
            if p in self.tensors
        ]
        self.poison()
        self._connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, layout
        )
        self._connector.register_kv_caches(self.tensors)

    def _allocate(self, order):
        return allocate_kv_cache(self.layout, torch.device("cpu"), order)

    def poison(self):
        storages = (tensor.untyped_storage() for tensor in self.tensors.values())
        for storage in {storage.data_ptr(): storage for storage in storages}.values():
            storage.fill_(POISON)

    def notify_kv_cache_ready(self):
        self._connector.on_kv_cache_ready()

    def get_kv_connector_handshake_metadata(self):
        return {(self._stage, self._rank): _sent(self._connector.get_handshake_metadata())}

    def execute_model(self, step):
        connector, orders = self._connector, _sent(step.kv_connector_metadata)
        assert not step.kv_cache_block_copies
        connector.handle_preemptions(orders)
        for group, cache in self._caches:
            if not self.layout.kv_cache_groups[group].host_resident:
                cache.array[step.new_block_ids_to_zero or []] = 0
        self._follow(step)
        connector.bind_connector_metadata(orders)
        if step.has_sync_kv_loads:
            connector.start_load_kv(None)
        sampled = [self._forward(*each) for each in step.num_scheduled_tokens.items()]
        if not step.has_sync_kv_loads:
            connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=_sent(connector.build_connector_worker_meta()),
        )
        connector.clear_connector_metadata()
        names = list(step.num_scheduled_tokens)
        return ModelRunnerOutput(names, sampled_token_ids=sampled, kv_connector_output=output)

    def _follow(self, step):
        for name in step.finished_req_ids:
            self._running.pop(name, None)
        for new in step.scheduled_new_reqs:
            tokens, tables = list(map(int, new.prefill_token_ids)), list(map(list, new.block_ids))
            self._running[new.req_id] = _Running(tokens, tables, new.num_computed_tokens)
            self.computed_from[new.req_id] = new.num_computed_tokens
        old = step.scheduled_cached_reqs
        for name, added in zip(old.req_ids, old.new_block_ids, strict=True):
            for group, blocks in enumerate(added or ()):
                self._running[name].tables[group] += blocks

    def _forward(self, name, count):
        request = self._running[name]
        hashes, start = prefix_hashes(request.tokens), request.computed
        for group, cache in self._caches:
            cache.check(hashes, request.tables[group], start)
        for group, cache in self._caches:
            self._write(group, cache, hashes, request.tables[group], range(start, start + count))
        request.computed += count
        if request.computed < len(request.tokens):
            return []
        request.tokens.append(3 + int(hashes[-1]) % 253)
        return request.tokens[-1:]

    def _write(self, group, cache, *rows):
        cache.write(*rows)

    def shutdown(self):
        if self._connector is not None:
            self._connector.shutdown()


class SimulatedExecutor(Executor):
    supports_pp = True

    def __init__(self, config, model, make_rank):
        self._model, self._make_rank = model, make_rank
        super().__init__(config)

    def _init_executor(self):
        ranks = range(self.parallel_config.world_size)
        self.ranks = [self._make_rank(self.vllm_config, self._model, rank) for rank in ranks]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return [getattr(rank, method)(*args, **kwargs or {}) for rank in self.ranks]

    def execute_model(self, step, non_block):
        outputs, future = self.collective_rpc("execute_model", args=(step,)), Future()
        future.set_result(self.kv_output_aggregator.aggregate(outputs))
        return future

    def compile_or_warm_up_model(self):
        return []

    def check_health(self):
        pass


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    reused: int = 0
    """The tokens of the prompt that were not computed."""
    params: dict | None = None


class SimulatedEngine:
    make_rank = SimulatedRank

    def __init__(self, model, folder, options=(), **arguments):
        model.save(folder)
        connector = {
            "kv_connector": "KVFerryConnector",
            "kv_connector_module_path": "kvferry.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"model": type(model).__name__, **dict(options)},
        }
        transfer = KVTransferConfig(**self._compose(connector), kv_load_failure_policy="recompute")
        defaults = {
            "dtype": "bfloat16",
            "max_model_len": 2048,
            "max_num_batched_tokens": 512,
            "max_num_seqs": 4,
            "enable_prefix_caching": True,
            "enable_chunked_prefill": True,
            "enforce_eager": True,
            "async_scheduling": False,
            "skip_tokenizer_init": True,
            "kernel_config": {"enable_jit_warmup": False},
            "distributed_executor_backend": SimulatedExecutor,
        }
        arguments = defaults | model.arguments | arguments
        arguments = EngineArgs(model=str(folder), kv_transfer_config=transfer, **arguments)
        executor = partial(SimulatedExecutor, model=model, make_rank=self.make_rank)
        self._core = EngineCore(arguments.create_engine_config(), executor, False)
        self.ranks = self._core.model_executor.ranks
        self._answers = {}

    def _compose(self, connector):
        return connector

    @property
    def pools(self):
        """By cache group."""
        managers = self._core.scheduler.kv_cache_manager.coordinator.single_type_managers
        return [manager.block_pool for manager in managers]

    def step(self):
        """The core does nothing unless its scheduler has requests."""
        for outputs in self._core.step()[0].values():
            for output in outputs.outputs:
                answer = self._answers[output.request_id]
                answer.tokens += output.new_token_ids
                answer.params = output.kv_transfer_params or answer.params

    def generate(self, prompt, length, params=None, peers=()):
        """Runs a request, checking all that each step reads. The `peers` keep stepping too."""
        name, extra = uuid.uuid4().hex, params and {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=length, ignore_eos=True, extra_args=extra)
        hasher = self._core.request_block_hasher
        answer = self._answers[name] = Answer()
        self._core.add_request(Request(name, list(prompt), sampling, None, block_hasher=hasher))
        _step_until(lambda: len(answer.tokens) == length, [self, *peers])
        answer.reused = self.ranks[0].computed_from[name]
        return answer

    def prefill(self, prompt):
        """The `kv_transfer_params` for decode."""
        return self.generate(prompt, 1, {"do_remote_decode": True}).params

    def run_until_idle(self):
        """Steps until no request or move is in progress, and checks that no block is held."""
        scheduler = self._core.scheduler
        _step_until(lambda: not scheduler.has_requests(), [self])
        assert all(pool.get_num_free_blocks() == pool.num_gpu_blocks - 1 for pool in self.pools)

    def pause(self):
        scheduler = self._core.scheduler
        scheduler.set_pause_state(PauseState.PAUSED_ALL)
        _step_until(lambda: not scheduler.has_requests(), [self])

    def reset_prefix_cache(self):
        """Empties vLLM's own prefix cache, and overwrites the memory that it held."""
        self.run_until_idle()
        assert self._core.scheduler.reset_prefix_cache()
        self._core.model_executor.collective_rpc("poison")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._core.model_executor.shutdown()
        self._core.scheduler.shutdown()


def _step_until(condition, engines):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the engine makes no progress"
        for engine in engines:
            engine.step()
        time.sleep(0.001)


def transferred(prefill, decode, prompt):
    """How many of the prompt's tokens decode did not compute."""
    answer = decode.generate(prompt, 3, prefill.prefill(prompt), peers=[prefill])
    prefill.run_until_idle()
    decode.run_until_idle()
    return answer.reused


@contextmanager
def simulated_engines(folder):
    """Yields a function that starts an engine with a given number of tensor-parallel ranks."""
    with without_kernels(), ExitStack() as engines:

        def start_engine(model, ranks=1, options=(), kind=SimulatedEngine, **arguments):
            engine = kind(model, folder, options, tensor_parallel_size=ranks, **arguments)
            return engines.enter_context(engine)

        yield start_engine
