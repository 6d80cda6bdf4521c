"""Engines that share one GPU, with CUDA graphs and the overlapping scheduler."""

import multiprocessing
import os
import sys

import pytest
from engine_support import served_store
from sglang_servers import (
    CPU_FLAGS,
    Server,
    decode_server,
    hand_off,
    in_background,
    prefill_server,
    together,
    write_log_in,
)
from support import needs_gpu

pytestmark = [needs_gpu, pytest.mark.timeout(900)]

TOLERANCE = 0.03


def become_server(flags, environment, folder):
    write_log_in(folder)
    command = [sys.executable, "-m", "sglang.launch_server", *flags]
    os.execve(sys.executable, command, os.environ | environment | {"SGLANG_USE_CPU_ENGINE": "0"})


class GpuServer(Server):
    default_flags = CPU_FLAGS | {
        "device": "cuda",
        "attention_backend": "triton",
        "dtype": "float16",
    }

    @staticmethod
    def launch(*arguments):
        """CUDA does not survive a fork, so each server makes its own imports."""
        process = multiprocessing.get_context("fork").Process(target=become_server, args=arguments)
        process.start()
        return process


# In decode, SGLang's Triton back end reads a window that is one token short, with no connector too.
@pytest.mark.parametrize(("kind", "length"), [("dense", 3), ("gemma2-window", 1)])
def test_engines_restore_each_others_prefixes(models, tokens, address, kind, length):
    model, options = models(kind).within(TOLERANCE), {"kvferry": {"store": str(address)}}
    servers = GpuServer(model.path, **options), GpuServer(model.path, page_size=32, **options)
    with served_store(address), together(*servers):
        for seed, (writer, reader) in enumerate([servers, servers[::-1]]):
            prompt = tokens(300, seed)
            assert writer.restored_tokens(model, prompt, length) == 0
            assert reader.restored_tokens(model, prompt, length) == 288
            assert reader.count("failures") == 0


def test_a_packed_restore_gives_the_answer_of_a_hit_on_the_gpu(dense, tokens):
    prompt = tokens(340)
    with GpuServer(
        dense.path, dtype="bfloat16", page_size=64, kvferry={"host_bytes": "64MiB"}
    ) as server:
        server.generate(prompt, 1)
        on_gpu = server.generate(prompt, 4)
        server.flush()
        assert server.generate(prompt, 4) == on_gpu
        assert server.count("packed_bytes", move="restore") > 0


@pytest.mark.parametrize(("path", "lane"), [("direct", "direct"), ("staged", "shared_memory")])
def test_hand_offs_with_unequal_page_sizes(dense, tokens, path, lane):
    options = {"kvferry": {"path": path}}
    prefill = prefill_server(dense.path, GpuServer, **options)
    decode = decode_server(dense.path, GpuServer, page_size=64, **options)
    with together(prefill, decode):
        prompts = [tokens(length, length) for length in (1, 17, 129, 300)]
        answers = [in_background(hand_off, prefill, decode, prompt, 4) for prompt in prompts]
        for prompt, answer in zip(prompts, answers, strict=True):
            dense.within(TOLERANCE).check(prompt, answer.result())
        assert decode.count("lane_bytes", lane=lane) > 0
