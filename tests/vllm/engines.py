"""Starts engines, each in its own process, and runs requests through them as a proxy would."""

import multiprocessing
import os
import tempfile
import uuid
from collections import Counter

import pytest
from engine_support import kill_tree
from vllm.platforms import current_platform

ON_GPU = current_platform.is_cuda()
# The GPU's attention has no float32.
DTYPE, TOLERANCE = ("float16", 0.03) if ON_GPU else ("float32", 2e-3)
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
NO_WARM_UP = {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}
TRAINED = {"weight_transfer_config": {"backend": "inproc"}, "enable_sleep_mode": ON_GPU}
if not ON_GPU:  # The CPU's kernels repack weights, which vLLM's other way of reloading refuses.
    TRAINED["environment"] = {"VLLM_RELOAD_MODE": "layerwise"}
FOR_DECODE = {"do_remote_decode": True}
LOADED = "external_prefix_cache_hits"
"""vLLM's own count of the tokens that came through the connector."""

# Importing vLLM takes longer than starting an engine, so fork all engines from one that did it.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["engine_process"])


class EngineError(Exception):
    pass


def connector(role="kv_both", **options):
    # A busy machine may not answer a lookup in the default time, and the hit would be lost.
    options.setdefault("lookup_timeout", 30)
    return {"kv_connector": "kvferry", "kv_role": role, "kv_connector_extra_config": options}


def _serve(connection, arguments, environment):
    os.environ.update(environment)
    tempfile.tempdir = None  # So that TMPDIR is read again.
    from engine_process import serve

    serve(connection, arguments)


def _run_command(arguments, environment):
    os.environ.update(environment)
    from engine_process import run_command

    run_command(arguments)


def fork_command(arguments, environment):
    """Runs the command `vllm` without importing it again."""
    process = _processes.Process(target=_run_command, args=(arguments, environment))
    process.start()
    return process


class Engine:
    """A proxy for a `SteppedEngine` in a child process, which starts in the background."""

    tolerance = TOLERANCE

    def __init__(self, model, transfer=None, environment=(), **arguments):
        defaults = {
            "dtype": DTYPE,
            "block_size": 32,
            "max_model_len": 512,
            "max_num_batched_tokens": 128,
            "max_num_seqs": 4,
            "kv_cache_memory_bytes": 64 << 20,
            "gpu_memory_utilization": 0.02,
            "enforce_eager": True,
            # The CPU's own rotary kernel is wrong for latent attention, with no connector too.
            "compilation_config": {"custom_ops": ["none"]},
            "kernel_config": NO_WARM_UP,
            "skip_tokenizer_init": True,
            "disable_log_stats": False,
        }
        if not ON_GPU:
            defaults["worker_extension_cls"] = "older_cpu_kernels.Adapter"
        arguments = {**defaults, **arguments, "model": str(model), "kv_transfer_config": transfer}
        self._connection, theirs = _processes.Pipe()
        self.process = _processes.Process(target=_serve, args=(theirs, arguments, environment))
        self.process.start()
        theirs.close()
        self._started = False
        self._counted = Counter()

    def _reply(self):
        result, error = self._connection.recv()
        if error is not None:
            raise EngineError(error)
        return result

    def started(self):
        if not self._started:
            self._reply()
            self._started = True
        return self

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self.started()._connection.send((method, args, kwargs))
            return self._reply()

        return call

    def submit(self, prompt, length, **request):
        name = uuid.uuid4().hex
        self.add(name, prompt, length, **request)
        return name

    def generate(self, prompt, length, **request):
        return self.answer(self.submit(prompt, length, **request))

    def prefill(self, prompt, **request):
        """The `kv_transfer_params` for decode."""
        return self.generate(prompt, 1, params=FOR_DECODE, **request).params

    def check(self, prompt, answer):
        """Acts as the oracle, for caches that transformers does not have."""
        expected = self.generate(prompt, len(answer.tokens))
        assert answer.tokens == expected.tokens
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=self.tolerance)

    def restored_tokens(self, oracle, prompt, **request):
        """Resets vLLM's prefix cache, checks an answer, and returns the tokens that were loaded."""
        self.reset_prefix_cache()
        self.counter_deltas()
        oracle.check(prompt, self.generate(prompt, 3, **request))
        return self.counter_deltas()[LOADED]

    def counter_deltas(self):
        """Each counter's growth since the last call. Runs until idle; no block may then be held."""
        assert self.run_until_idle() == 0
        before, self._counted = self._counted, Counter(self.counters())
        return self._counted - before

    def kill(self):
        if self.process.is_alive():
            kill_tree(self.process.pid)
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None and self._started and self.process.is_alive():
                self.close()
        finally:
            self.kill()
