"""kvferry demo, plan and bench."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import kvferry as kv
from kvferry._cli import cluster
from kvferry._cli.layouts import parse_layout
from kvferry._cli.rank import SyntheticRank
from kvferry._libraries import packaged_nixl
from kvferry._main import main
from kvferry._models import PRESETS

SMALL = {"num_hidden_layers": 3, "num_attention_heads": 4, "hidden_size": 64}


@pytest.fixture
def small_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    return tmp_path


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        ("minimax-m3", "dep2", "tep2"),
        ("llama-3-70b", "tp2", "tp1,hnd,block64"),
        ("deepseek-v3.2", "cp2,block16", "tp1"),
        ("deepseek-v3.2-fp8", "pp2", "dp8,block1"),
        ("deepseek-v4-pro", "tp1", "cp2,block128"),
        ("gated-deltanet", "tp1", "tp2"),
    ],
)
def test_demo(cli, model, prefill, decode):
    out = cli("demo", "--model", model, "--prefill", prefill, "--decode", decode, "--tokens", 131)
    assert f"{model} {prefill} → {decode}, 131 tokens" in out
    assert "Every byte is right" in out


def test_demo_over_tcp_to_a_rank_that_gets_nothing(cli, small_model):
    options = ["--path", "staged", "--transport", "tcp", "--tokens", 1, "--decode", "cp2"]
    out = cli("demo", "--model", small_model, *options)
    assert "staged" in out and "Every byte is right: 768 B arrived" in out


def small_scenario(prefill, decode):
    model = PRESETS["minimax-m3"]
    planes = tuple(replace(plane, layers=range(2)) for plane in model.planes)
    return cluster.Scenario(
        replace(model, planes=planes), *map(parse_layout, (prefill, decode)), 40
    )


@pytest.mark.parametrize("inside", [True, False], ids=["in the request", "beside it"])
def test_the_demos_check_finds_one_wrong_byte(inside):
    scenario = small_scenario("tp1", "tp2,hnd")
    source, destination = (
        SyntheticRank(scenario.sources[0], "cpu"),
        SyntheticRank(scenario.destinations[1], "cpu"),
    )
    source.fill()
    destination.clear()
    kv.copy(source.span, destination.span)
    destination.check()
    slab = destination.geometry.slabs[-1]
    offset = (
        slab.offset
        + int(destination.geometry.shuffled_blocks[0 if inside else -1]) * slab.block_bytes
    )
    byte = np.zeros(1, np.uint8)
    destination.buffer.read(offset, byte)
    destination.buffer.write(offset, byte ^ 1)
    with pytest.raises(kv.Error, match=r"1 wrong byte.* 'index_key', layer 1"):
        destination.check()


def test_the_demo_fails_if_nothing_arrives(cli, small_model, monkeypatch):
    transfer, results = cluster.Cluster.transfer, []

    def only_once(self):
        results[:] = results or transfer(self)
        return results

    monkeypatch.setattr(cluster.Cluster, "transfer", only_once)
    arguments = ("--model", small_model, "--decode", "tp1", "--tokens", 5)
    assert "wrong bytes" in cli("demo", *arguments, status=1)


def test_plan_shows_each_share(cli):
    out = cli("plan")
    assert out.count("594.0 MiB") == 2  # 480 of K and V, and 114 of index keys.
    assert "prefill 0 sends 1,188.0 MiB" in out


def test_plan_into_an_ascii_stdout(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    ran = run_python("-m", "kvferry", "plan")
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.isascii() and "minimax-m3" in ran.stdout


def test_plan_into_a_full_stdout():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "kvferry", "plan"]
        ran = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (ran.returncode, ran.stderr) == (1, "kvferry: [Errno 28] No space left on device\n")


def test_plan_sends_a_replicated_plane_once(cli):
    out = cli("plan", "--prefill", "tep2", "--decode", "dep2")
    sent = [float(line.split()[3]) for line in out.splitlines() if " sends " in line]
    assert len(sent) == 2 and sum(sent) == 2 * 480 + 114


@pytest.mark.parametrize("model", PRESETS)
def test_plan_between_large_layouts(cli, model):
    out = cli("plan", "--model", model, "--prefill", "TP4, pp2", "--decode", "tp8 cp2 hnd")
    assert "prefill 7 sends" in out and "decode 15" in out


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["plan", "--prefill", "tp0"], "'tp0'"),
        (["plan", "--prefill", ""], "layout ''"),
        (["plan", "--prefill", "[bold]x"], "'[bold]x'"),
        (["plan", "--decode", "tp2,tep4"], "'tep4'"),
        (["plan", "--decode", "nhd,hnd"], "both"),
        (["plan", "--decode", "tp3"], "4 heads"),
        (["plan", "--decode", "pp61"], "60 layers"),
        (["plan", "--decode", "tp512"], "512 ranks"),
        (["plan", "--model", "deepseek-v4-pro", "--decode", "block64"], "multiple of 128"),
        (["plan", "--model", "no-such-model"], "'no-such-model'"),
        (["plan", "--tokens", "0"], "is 0"),
        (["demo", "--decode", "tp128"], "129 processes"),
        (["demo", "--tokens", "1", "--decode", "tp1", "--arena-bytes", "5"], "is 5"),
        (["demo", "--tokens", "16000000", "--device", "cpu"], "GiB are free"),
        (["bench", "sprint"], "'sprint'"),
        (["bench", "serving", "copy"], "runs alone"),
        (["bench", "serving", "--workloads", "chats,nap"], "'nap'"),
        (["bench", "serving", "--workloads", "trace"], "--trace go together"),
        (["bench", "serving", "--connectors", "pigeon"], "'pigeon'"),
        (["bench", "serving", "--rounds", "0"], "--rounds"),
        (["bench", "serving", "--engine-flags", "'open"], "--engine-flags"),
        (["bench", "--plot", "plot.txt"], "'plot.txt'"),
        (["bench", "--json", "copy"], "took 'copy' for its file"),
        (["demo", "--arena-bytes", "1KiB"], "arena_bytes is 1024"),
        (["bench", "--json", "no/such/folder.json"], "folder.json"),
    ],
)
def test_bad_input_is_named_in_the_error(cli, arguments, named):
    assert named in cli(*arguments, status=2)


def test_bench_writes_tables_json_and_a_plot(cli, small_model):
    files = ["--json", small_model / "results.json", "--plot", small_model / "plot.png"]
    names = ["copy", "planning", "transfer", "scaling", "designs"]
    out = cli("bench", *names, "--model", small_model, "--decode", "tp1", "--tokens", 64, *files)
    suites = json.loads(files[1].read_text())["suites"]
    assert list(suites) == names
    for results in suites.values():
        assert results and all(result["case"] in out for result in results)
    assert files[3].read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("stop", "status"), [(KeyboardInterrupt(), 130), (kv.Error("broken"), 1)])
def test_a_bench_that_stops_keeps_its_finished_tables(
    cli, small_model, monkeypatch, capsys, stop, status
):
    def second_table(*_):
        printed.append(capsys.readouterr().out)
        raise stop

    printed, file = [], small_model / "results.json"
    options = ["--model", small_model, "--decode", "tp1", "--tokens", 64, "--json", file]
    monkeypatch.setattr("kvferry._bench.load._ranks", second_table)
    cli("bench", "load", "--device", "cpu", *options, status=status)
    saved = file.read_text()
    suites = json.loads(saved)["suites"]
    assert list(suites) == ["load"] and suites["load"][0]["case"] in printed[0]

    monkeypatch.setattr("kvferry._bench.load._requests", second_table)
    cli("bench", "load", "--device", "cpu", *options, status=status)
    assert file.read_text() == saved  # A run with no table leaves the file alone.


def test_a_bench_that_is_terminated_keeps_its_finished_tables(small_model, monkeypatch):
    def second_table(*_):
        signal.raise_signal(signal.SIGTERM)

    file, handler = small_model / "results.json", signal.getsignal(signal.SIGTERM)
    options = ["--model", str(small_model), "--decode", "tp1", "--tokens", "64", "--device", "cpu"]
    monkeypatch.setattr("kvferry._bench.load._ranks", second_table)
    with pytest.raises(SystemExit, match="143"):
        main(["bench", "load", *options, "--json", str(file)])
    assert list(json.loads(file.read_text())["suites"]) == ["load"]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_bench_load_latency_and_nixl(cli, small_model):
    options = ["--model", small_model, "--decode", "tp1", "--tokens", 64, "--device", "cpu"]
    suites = json.loads(cli("bench", "load", "latency", "nixl", *options, "--json"))["suites"]
    nixl = suites.pop("nixl")
    assert list(suites) == ["load", "ranks", "last layer", "idle", "killed peer", "one block"]
    assert all(suites.values()) and len(nixl) == (4 if packaged_nixl() else 0)


def test_bench_topk_on_the_cpu(cli):
    assert cli("bench", "topk", "--device", "cpu").count("numpy.argpartition") == 4


def test_bench_sparse_hits_as_often_as_exact_lru(cli):
    results = json.loads(cli("bench", "sparse", "--device", "cpu", "--json"))["suites"]
    for details in (result["details"] for result in results["sparse hits"]):
        assert details["% hits"] == pytest.approx(details["% by exact LRU"], abs=1)
        assert details["context, times its memory"] >= 25


def test_bench_prints_nothing_but_json_if_asked():
    result = run_python("-m", "kvferry", "bench", "planning", "--tokens", 64, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["tokens"] == 64


def test_bench_identity_leaves_no_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvferry._bench.identity._FILE_BYTES", 1 << 20)
    monkeypatch.setattr("kvferry._bench.identity._PARAMETER_BYTES", {"cpu": 1 << 20})
    suites = json.loads(cli("bench", "identity", "--device", "cpu", "--json"))["suites"]
    assert [len(suites[name]) for name in ("hashing weights", "naming")] == [3, 4]
    assert not list(tmp_path.iterdir())


def test_bench_store_on_the_cpu(cli, small_model, monkeypatch):
    monkeypatch.setattr("kvferry._bench.store._INDEXED_PAGES", 2048)
    out = cli("bench", "host", "store", "--device", "cpu", "--model", small_model, "--tokens", 512)
    for words in ("embedded, put", "served, restore tep2", "plain read", "512 pages among 2,048"):
        assert words in out


def test_bench_packing_on_the_cpu(cli, small_model):
    (sample := small_model / "sample").write_bytes(b"\x80\x3f\x00\xc0" * 5)
    options = ["--model", small_model, "--prefill", "tp1", "--tokens", 512, "--device", "cpu"]
    out = cli("bench", "packing", *options, "--cache-sample", sample, "--json")
    suites = json.loads(out)["suites"]
    held = [
        each["details"]["tokens held, over unpacked"] for each in suites["packing in the store"]
    ]
    assert [round(ratio, 1) for ratio in held[::2]] == [1.3, 1, 1.3, 1, 1, 1]
    assert [each["details"]["share packed"] for each in suites["packing over TCP"]] == [1, 1, 0]
    sample.write_bytes(b"odd")
    assert "has 3 B" in cli("bench", "packing", "--cache-sample", sample, status=2)


def test_a_flag_cannot_be_abbreviated(cli, capsys):
    with pytest.raises(SystemExit):
        cli("plan", "--tok", 64)
    assert "--tok" in capsys.readouterr().err
