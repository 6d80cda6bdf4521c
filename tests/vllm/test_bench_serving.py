"""`kvferry bench serving`, on a small model and with small workloads."""

import json
import math
import shlex

import pytest
from engine_support import SMALL_WORKLOADS, as_benchmark_server, free_port
from engines import DTYPE, NO_WARM_UP, fork_command

from kvferry import Error, _core
from kvferry._bench.serving import command, rounds
from kvferry._bench.serving.client import Answer
from kvferry._bench.serving.scoreboard import logprob_difference
from kvferry._bench.serving.workloads import one_replicas_share
from kvferry._cli.trace import TimedRequest
from kvferry._main import main


def forked(name, port, arguments, settings, logs):
    """Starts an engine as the benchmark does, but without importing vLLM twice over."""
    assert arguments[:2] == ["-m", "vllm.entrypoints.cli.main"]
    process = fork_command(arguments[2:], settings)
    return as_benchmark_server(process, name, arguments, port, logs / "log")


def test_the_workloads_run_and_the_cache_comes_from_where_they_say(
    dense, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(rounds, "SIZES", SMALL_WORKLOADS)
    monkeypatch.setattr(rounds, "started", forked)
    monkeypatch.setattr(rounds, "free_port", free_port)
    trace, results, plot = (tmp_path / name for name in ("trace.jsonl", "out.json", "out.png"))
    request = {"input_length": 300, "output_length": 3, "hash_ids": [7]}
    trace.write_text("".join(json.dumps({"timestamp": ms, **request}) + "\n" for ms in (0, 9000)))
    flags = ["--dtype", DTYPE, "--enforce-eager", "--kernel-config", json.dumps(NO_WARM_UP)]
    options = {
        "--model": dense.path,
        "--workloads": "first-token,chats,short-prompts,beside-restores,trace,handoff-tcp",
        "--connectors": "kvferry",
        "--rounds": 1,
        "--cache-bytes": "64MiB",
        "--host-bytes": "64MiB",
        "--trace": trace,
        "--engine-flags": shlex.join(flags),
        "--json": results,
        "--plot": plot,
    }
    status = main(["bench", "serving", *(f"{name}={value}" for name, value in options.items())])
    assert status == 0, capsys.readouterr().err

    tables = json.loads(results.read_text())["tables"]
    restored = tables["offload"]["first token, 300, from host"]
    assert restored["none"]["cached_share"] == 0
    assert restored["kvferry"]["cached_share"] == 256 / 300
    assert restored["kvferry"]["logprob_difference"] < dense.tolerance
    assert len(tables["offload"]["2 chats, later turn"]["kvferry"]["seconds"]) == 2
    assert tables["offload"]["trace, between tokens, p99"]["kvferry"]["seconds"][0] > 0
    for case in ("then decode's first token, 300", "both behind a router, 300"):
        assert tables["handoff-tcp"][case]["kvferry"]["cached_share"] == 299 / 300
    assert "4 short prompts" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "machine", "cgroup", "said"),
    [
        # Three pools of 22 GiB, and LMCache's of 22 / 0.64. With the baseline, five engines.
        ("", 128, None, "accepted"),
        ("", 64, None, "simple, lmcache needs 100.4 GiB of pools and 10.0 GiB for the engines"),
        ("", 128, 64, "there is 64.0 GiB"),
        ("", 64, 128, "give fewer --connectors or a --host-bytes of at most 12119MiB"),
        ("--host-bytes 12119MiB", 64, None, "accepted"),
        ("--host-bytes 12120MiB", 64, None, "at most 12119MiB"),
        ("--connectors kvferry,simple", 64, None, "accepted"),
        ("--connectors kvferry", 16, None, "give a --host-bytes of at most 12288MiB"),
        ("--connectors kvferry", 3, None, "there is 3,072.0 MiB of memory"),
        ("--workloads handoff", 16, None, "accepted"),
        ("--engine sglang --host-bytes 40GiB", 128, None, "120.0 GiB of pools and 12.8 GiB"),
        (
            "--engine sglang --host-bytes 40GiB --connectors kvferry,hicache-kernel",
            128,
            128,
            "accepted",
        ),
    ],
)
def test_pools_that_do_not_fit_together_are_refused_before_a_model_is_made(
    options, machine, cgroup, said, monkeypatch, capsys
):
    def stop(*arguments):
        raise Error("accepted")

    monkeypatch.setattr(rounds, "served_model", stop)
    monkeypatch.setattr(rounds, "machine_memory", lambda: machine << 30)
    monkeypatch.setattr(_core, "memory_limit", lambda root: cgroup and cgroup << 30)
    for module in (command, rounds):  # Every engine and peer counts as installed.
        monkeypatch.setattr(module, "find_spec", lambda name: True)
    assert main(["bench", "serving", *options.split()]) == (1 if said == "accepted" else 2)
    assert said in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("ours", "theirs", "difference"),
    [
        ({"a": -1.0, "b": -2.0}, {"a": -1.0, "b": -2.0}, 0),
        ({"a": -1.0, "b": -2.0}, {"a": -1.5, "b": -2.0}, 0.5),
        ({"a": -1.0, "b": -2.0}, {"a": -1.0, "c": -2.0}, 0),  # A tie for the last place.
        ({"a": -1.0, "b": -3.0}, {"c": -1.0, "b": -3.0}, 2),
        ({}, {"a": -1.0}, math.inf),
    ],
)
def test_answers_are_compared_by_their_likeliest_first_tokens(ours, theirs, difference):
    one, other = (Answer(0, 1, first_logprobs=each) for each in (ours, theirs))
    assert logprob_difference(one, other) == logprob_difference(other, one) == difference


def test_a_replica_gets_whole_conversations():
    trace = [
        TimedRequest(100 * turn + chat, 1, 1, [0, 1 + chat, *range(100, 100 + turn)])
        for chat in range(64)
        for turn in range(2)
    ]
    assert [request.seconds for request in one_replicas_share(trace, 9)] == [0, 32, 100, 132]
    assert len(one_replicas_share(trace, 3)) == 3
