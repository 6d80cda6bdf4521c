"""`kvferry doctor`: probes the machine. Probes that may crash run in child processes."""

import ctypes
import resource
import secrets
from pathlib import Path
from typing import Any

from .. import _core
from .._errors import Error
from .._models import Model, attention
from . import console, findings, placement
from .cluster import Cluster, Scenario, free_host_bytes
from .findings import Driver, Finding, Gpu, Trial
from .layouts import parse_layout

_ONE_RANK = parse_layout("tp1")
_PROBE = Scenario(Model("doctor", attention(range(2), 2, 128)), _ONE_RANK, _ONE_RANK, 64)
_TIMEOUT_SECONDS = 15
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # Values of CUdevice_attribute.


def _try_lane(lane: str, device: str = "cpu", **options: object) -> Trial:
    """Moves a cache between two processes, with options that should make it take `lane`."""
    try:
        with Cluster(_PROBE.sources, _PROBE.destinations, device) as cluster:
            cluster.fill()
            cluster.clear()
            cluster.open(timeout=_TIMEOUT_SECONDS, **options)
            ((_, stats),) = cluster.transfer()
            cluster.check()
    except Error as error:
        return Trial(arrived=False, failure=str(error))
    # A reason starts with why the path is staged, and goes on with each lane's failure.
    not_direct, _, lane_failures = stats.reason.partition("; the lane ")
    if lane == "direct":
        return Trial(failure=not_direct)
    failure = f"the lane {lane_failures}" if lane_failures else ""
    return Trial(failure=failure, on_lane=stats.lane == lane)


def _driver() -> Driver | None:
    """Queries libcuda directly, since kvferry may have been built without CUDA."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    return Driver(version.value, tuple(_gpu(cuda, index) for index in range(count.value)))


def _gpu(cuda: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(errors="replace"), (major.value, minor.value))


def _cards() -> list[str]:
    return sorted(card.name for card in Path("/sys/class/infiniband").glob("*"))


def _on_the_fabric() -> dict[str, Any]:
    """An agent on loopback does not use RDMA."""
    return {"listen": "0.0.0.0", "secret": secrets.token_hex(32), "path": "staged"}


def examine_rdma(device: str, ucx_library: str | None) -> Finding:
    if not _cards():
        return findings.rdma([], None)
    return findings.rdma(
        _cards(),
        _try_lane("ucx", device, transport="ucx", ucx_library=ucx_library, **_on_the_fabric()),
    )


def _examine(ucx_library: str | None) -> list[Finding]:
    found = findings.gpus(_driver(), _core.gpu_count())
    device = "cuda" if _core.gpu_count() else "cpu"
    if device == "cuda":
        found.append(findings.ipc(_try_lane("direct", device).failure))
    found.append(findings.shared_memory(_try_lane("shared_memory")))
    found.append(findings.tcp(_try_lane("tcp", transport="tcp")))
    if ucx_library is not None:
        found.append(findings.ucx(ucx_library, _try_lane("shared_memory", ucx_library=ucx_library)))
    rdma = examine_rdma(device, ucx_library)
    nixl = _try_lane("nixl", transport="nixl", **(_on_the_fabric() if _cards() else {}))
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    limit = None if locked == resource.RLIM_INFINITY else locked
    return [
        *found,
        rdma,
        findings.nixl(nixl),
        findings.locked_memory(limit, stops_rdma="ulimit -l" in rdma.fact),
        findings.pinned_memory(free_host_bytes(), _core.memory_limit(b"/")),
        *(
            findings.numa(gpu, placement.gpu_node(gpu), placement.try_pool(gpu))
            for gpu in range(_core.gpu_count())
        ),
    ]


def doctor(ucx_library: str | None) -> None:
    with console.progress() as progress:
        progress("trying transfers between processes")
        found = _examine(ucx_library)
    out = console.plain()
    for each in found:
        mark, style = ("note", "yellow") if each.consequence else ("ok", "green")
        out.print(
            f"{'FAIL' if each.fatal else mark:6}", style="red" if each.fatal else style, end=""
        )
        out.print(f"{each.topic}: {each.fact}", soft_wrap=True)
        for line in filter(None, (each.consequence, each.remedy)):
            out.print(f"{'':6}{line}", soft_wrap=True)
    if any(each.fatal for each in found):
        raise Error("transfers cannot work here")
