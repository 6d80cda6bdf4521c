"""`kvferry doctor`: probes the machine. Probes that may crash run in child processes."""

import ctypes
import resource
from contextlib import suppress
from pathlib import Path

from .. import _core
from .._errors import Error
from .._handle import Stats
from .._models import Model, attention
from . import console, findings
from .cluster import Cluster, RankWorker, Scenario, free_host_bytes
from .findings import Driver, Finding, Ucx
from .layouts import parse_layout

_ONE_RANK = parse_layout("tp1")
_PROBE = Scenario(Model("doctor", attention(range(2), 2, 128)), _ONE_RANK, _ONE_RANK, 64)


class ProbeWorker(RankWorker):
    def ucx(self) -> Ucx:
        """Describes the UCX library that this process's agent has loaded."""
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        mapped = (Path(line.split(maxsplit=5)[-1]) for line in lines)
        path = next(each for each in mapped if each.name.startswith("libucp"))
        version = ctypes.CDLL(str(path)).ucp_get_version_string
        version.restype = ctypes.c_char_p
        return Ucx(str(path), version().decode(), any(path.parent.glob("ucx/libuct_ib.so*")))


def _probe_transfer(device: str, **options: object) -> tuple[Stats, Ucx]:
    with Cluster(_PROBE.sources, _PROBE.destinations, device, ProbeWorker) as cluster:
        cluster.fill()
        cluster.clear()
        cluster.open(timeout=10, **options)
        ((_, stats),) = cluster.transfer()
        cluster.check()
        return stats, cluster.decode[0].call("ucx")


def _failure_reason(device: str, **options: object) -> str:
    """Why a test transfer failed or, on a GPU, was not direct. Empty if all went well."""
    try:
        stats, _ = _probe_transfer(device, **options)
    except Error as error:
        return str(error)
    return stats.reason if device == "cuda" else ""


def _driver() -> Driver | None:
    """Queries libcuda directly, since kvferry may have been built without CUDA."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, names = ctypes.create_string_buffer(256), []
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode(errors="replace"))
    return Driver(version.value, tuple(names))


def group_limit(root: Path = Path("/")) -> int | None:
    """The lowest memory limit of this process's cgroup (version 1 or 2) and its ancestors."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, own = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(own), *Path(own).parents):
                with suppress(OSError, ValueError):  # An unlimited group has "max".
                    folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                    limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def _examine(ucx_library: str | None) -> list[Finding]:
    found = findings.gpus(_driver(), _core.gpu_count())
    try:
        ucx, failure = _probe_transfer("cpu", ucx_library=ucx_library)[1], ""
    except Error as error:
        ucx, failure = None, str(error)
    if ucx is not None and _core.gpu_count():
        found.append(findings.ipc(_failure_reason("cuda", ucx_library=ucx_library)))
    cards = sorted(card.name for card in Path("/sys/class/infiniband").glob("*"))
    found += [findings.ucx(ucx, failure), findings.rdma(cards, ucx)]
    if ucx is not None:
        found.append(
            findings.nixl(_failure_reason("cpu", transport="nixl", ucx_library=ucx_library))
        )
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return [
        *found,
        findings.locked_memory(None if locked == resource.RLIM_INFINITY else locked, cards),
        findings.pinned_memory(free_host_bytes(), group_limit()),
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
