"""Runs `sglang serve` in a process forked after the imports, which take most of a start."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import cpu_gaps
import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401
from sglang.launch_server import run_server
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

import kvferry as kv

cpu_gaps.fill()
gc.freeze()  # SGLang collects garbage at each start and flush.


def _holding_late_steps(forward, marker):
    """While the marker exists, no step of prefill begins that starts past token 300."""

    def held(runner, batch, *arguments, **options):
        while max(batch.extend_prefix_lens_cpu or [0]) > 300 and marker.exists():
            time.sleep(0.01)
        return forward(runner, batch, *arguments, **options)

    return held


def _logging_waits(wait_layer):
    def logged(handle, layer, **options):
        print(f"waited for layer {layer}", flush=True)
        return wait_layer(handle, layer, **options)

    return logged


def serve(flags, environment, folder):
    os.environ.update(environment)
    tempfile.tempdir = None  # So that TMPDIR is read again.
    sys.argv = ["sglang", *flags]
    ModelRunner.forward = _holding_late_steps(ModelRunner.forward, Path(folder, "hold"))
    kv.Handle.wait_layer = _logging_waits(kv.Handle.wait_layer)
    multiprocessing.set_start_method("fork", force=True)
    load_plugins()
    with patch.object(multiprocessing, "set_start_method"):
        run_server(prepare_server_args(flags))
