"""`kvferry doctor`: its probes of this machine, and its findings for others."""

import re
from collections import Counter

import pytest

import kvferry as kv
from kvferry._cli import findings
from kvferry._cli.findings import Driver, Gpu, Trial
from kvferry._cli.placement import pool_pages_by_node
from kvferry._core import memory_limit
from kvferry._libraries import packaged_nixl
from kvferry._main import main

T4, A100, H100 = Gpu("Tesla T4", (7, 5)), Gpu("A100", (8, 0)), Gpu("H100", (9, 0))


def test_doctor_reports_this_machine(cli):
    out = cli("doctor")
    assert "ok    shared memory: it has moved" in out and "ok    TCP: it has moved" in out
    assert ("ok    NIXL" in out) == bool(packaged_nixl())
    assert (
        ("ok    IPC" in out)
        == ("ok    GPUs" in out)
        == ("NUMA of GPU 0" in out)
        == (kv.gpu_count() > 0)
    )
    assert all(
        f" {topic}: " in out for topic in ("driver", "RDMA", "locked memory", "pinned memory")
    )


def test_doctor_fails_for_a_missing_ucx_but_reports_the_other_checks(capsys, tmp_path):
    assert main(["doctor", "--ucx-library", str(tmp_path / "[bold]absent.so")]) == 1
    out = capsys.readouterr().out
    assert re.search(r"FAIL +UCX: .*\[bold\]absent.so", out) and "pinned memory" in out


@pytest.mark.parametrize(
    ("finding", "remedy"),
    [
        (findings.gpus(None, 0)[-1], "--gpus all"),
        (findings.gpus(Driver(12040, (A100,)), 0)[-1], "12.8"),
        (findings.gpus(Driver(13000, ()), 0)[-1], "CUDA_VISIBLE_DEVICES"),
        (findings.gpus(Driver(13000, (H100,)), 0)[-1], "nvcc"),
        (findings.gpus(Driver(13000, (H100,)), 1)[-1], None),
        (findings.gpus(Driver(13000, (A100,)), 1)[-1], None),
        (findings.gpus(Driver(13000, (T4,)), 0)[-1], "capability 8.0 or later"),
        (findings.gpus(Driver(13000, (H100, T4)), 2)[-1], "capability 8.0 or later"),
        (findings.numa(0, 1, Counter({1: 8})), None),
        (findings.numa(0, None, Counter({0: 8})), None),
        (findings.numa(0, 1, Counter({0: 2, 1: 6})), "memory of node 1"),
        (findings.ipc("it could not be mapped"), "--ipc=host"),
        (findings.shared_memory(Trial("it is forbidden")), "memfd_create"),
        (findings.tcp(Trial("it is forbidden", arrived=False)), "again"),
        (findings.rdma([], None), "/dev/infiniband"),
        (findings.rdma(["mlx5_0"], Trial("this UCX has no RDMA verbs")), "verbs"),
        (findings.rdma(["mlx5_0"], Trial("it is slower", on_lane=True)), "nvidia-peermem"),
        (findings.rdma(["mlx5_0"], Trial(on_lane=True)), None),
        (findings.nixl(Trial("it could not be loaded", arrived=False)), "kvferry[nixl]"),
        (findings.locked_memory(64 << 20, stops_rdma=True), "ulimit -l"),
        (findings.locked_memory(8 << 20, stops_rdma=False), None),
        (findings.locked_memory(None, stops_rdma=False), None),
        (findings.pinned_memory(64 << 30, 8 << 30), "memory limit"),
        (findings.pinned_memory(64 << 30, 1 << 62), None),
    ],
)
def test_each_problem_has_a_consequence_and_a_remedy(finding, remedy):
    assert bool(finding.consequence) == bool(finding.remedy) == (remedy is not None)
    assert (remedy or "") in finding.remedy


@pytest.mark.parametrize(
    ("line", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "memory.max": "8192"}, 4096),
        ("0::/", {"memory.max": "max"}, None),
        ("4:memory:/docker/x", {"memory/memory.limit_in_bytes": "1024"}, 1024),
    ],
)
def test_the_least_limit_of_a_cgroup_counts(tmp_path, line, files, limit):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(bytes(tmp_path)) == limit


def test_a_pools_pages_are_counted_by_node():
    maps = (
        "7f00 default file=/memfd:kvferry-store\\040(deleted) N0=2 N1=7 kernelpagesize_kB=4\n"
        "7f80 default anon=3 dirty=3 N0=3 kernelpagesize_kB=4\n"
    )
    assert pool_pages_by_node(maps) == {0: 2, 1: 7}
