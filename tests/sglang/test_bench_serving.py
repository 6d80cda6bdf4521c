"""`kvferry bench serving --engine sglang`, on a small model and with small workloads."""

import json
import shlex

from engine_support import SMALL_WORKLOADS, as_benchmark_server, free_port
from sglang_servers import TOKEN_BYTES, as_flags, fork_server

from kvferry._bench.serving import rounds, sglang_engine
from kvferry._main import main

FLAGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "dtype": "float32",
    "sleep_on_idle": True,
    "disaggregation_decode_retraction_backup": "cpu_tensor",
}


def forked(name, port, arguments, settings, logs):
    """Starts an engine as the benchmark does, but without importing SGLang three times over."""
    assert arguments[:2] == ["-m", "sglang.launch_server"]
    folder = logs / str(port)
    folder.mkdir()
    process = fork_server(arguments[2:], settings | {"SGLANG_CPU_OMP_THREADS_BIND": "0-1"}, folder)
    return as_benchmark_server(process, name, arguments, port, folder / "log")


def test_the_workloads_run_and_the_cache_comes_from_where_they_say(
    dense, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(rounds, "SIZES", SMALL_WORKLOADS)
    monkeypatch.setattr(rounds, "started", forked)
    for module in (rounds, sglang_engine):
        monkeypatch.setattr(module, "free_port", free_port)
    options = {
        "--engine": "sglang",
        "--model": dense.path,
        "--workloads": "first-token,beside-restores,handoff-tcp",
        "--connectors": "kvferry",
        "--rounds": 1,
        "--cache-bytes": 1024 * TOKEN_BYTES,
        "--host-bytes": "64MiB",
        "--engine-flags": shlex.join(as_flags(FLAGS)),
        "--json": tmp_path / "out.json",
    }
    status = main(["bench", "serving", *(f"{name}={value}" for name, value in options.items())])
    assert status == 0, capsys.readouterr().err

    tables = json.loads((tmp_path / "out.json").read_text())["tables"]
    restored = tables["offload"]["first token, 300, from host"]
    assert [restored[name]["cached_share"] for name in ("none", "kvferry")] == [0, 256 / 300]
    for cell in (restored, tables["handoff-tcp"]["both behind a router, 300"]):
        assert 0 <= cell["kvferry"]["logprob_difference"] < dense.tolerance
