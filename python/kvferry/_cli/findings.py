"""Pure functions that turn the probes of `kvferry doctor` into findings and advice."""

from dataclasses import dataclass

from . import console

_OLDEST_CUDA = 12080  # CUDA 12.8, in the driver's encoding.
_ARENA_BYTES = 32 << 20


@dataclass(frozen=True)
class Finding:
    """One line of the report. An empty `consequence` means that there is no problem."""

    topic: str
    fact: str
    consequence: str = ""
    remedy: str = ""
    fatal: bool = False


@dataclass(frozen=True)
class Driver:
    cuda: int
    """The newest CUDA version that the driver supports, as 1000 * major + 10 * minor."""
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class Ucx:
    path: str
    version: str
    has_verbs: bool


def gpus(driver: Driver | None, usable: int) -> list[Finding]:
    on_cpu = "Only caches in host memory can be used."
    if driver is None:
        remedy = "Install NVIDIA's driver, or start the container with --gpus all."
        return [Finding("driver", "none was found", on_cpu, remedy)]
    version = f"it runs CUDA up to {driver.cuda // 1000}.{driver.cuda % 1000 // 10}"
    if driver.cuda < _OLDEST_CUDA:
        return [Finding("driver", version, on_cpu, "Install one for CUDA 12.8 or later.")]
    names = ", ".join(driver.gpus)
    if not driver.gpus:
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        found = Finding("GPUs", "the driver shows none", on_cpu, remedy)
    elif not usable:
        fact = f"{names}, but kvferry was built without CUDA, or for a newer driver"
        remedy = "Install kvferry again, with an nvcc no newer than the driver on the PATH."
        found = Finding("GPUs", fact, on_cpu, remedy)
    else:
        found = Finding("GPUs", names)
    return [Finding("driver", version), found]


def ipc(reason: str) -> Finding:
    if not reason:
        return Finding("IPC", "one process has read another's GPU memory")
    return Finding(
        "IPC",
        reason,
        "Transfers within this host are staged, which is several times as slow.",
        "Let the ranks see the same GPUs, and give containers --ipc=host and --pid=host.",
    )


def ucx(found: Ucx | None, failure: str) -> Finding:
    if found is not None:
        return Finding("UCX", f"{found.version}, at {found.path}; it has moved a cache")
    remedy = "Install libucx-cu13 again, or pass a UCX 1.16 or later as ucx_library."
    return Finding("UCX", failure, "No agent can transfer.", remedy, fatal=True)


def rdma(cards: list[str], found: Ucx | None) -> Finding:
    over_tcp = "Transfers between hosts go over TCP, at a few GB/s."
    if not cards:
        remedy = "If the host has one, load its driver, and give containers /dev/infiniband."
        return Finding("RDMA", "there is no card", over_tcp, remedy)
    if found is None or not found.has_verbs:
        remedy = 'Use transport="nixl", or pass a UCX that was built with verbs as ucx_library.'
        return Finding("RDMA", f"{', '.join(cards)}, but this UCX has no verbs", over_tcp, remedy)
    return Finding("RDMA", f"{', '.join(cards)}, and this UCX has verbs")


def nixl(failure: str) -> Finding:
    if not failure:
        return Finding("NIXL", "it has moved a cache")
    return Finding("NIXL", failure, 'transport="nixl" cannot be used.', "Install kvferry[nixl].")


def locked_memory(limit: int | None, cards: list[str]) -> Finding:
    if limit is None:
        return Finding("locked memory", "no limit")
    fact = f"at most {console.size(limit)}"
    if not cards or limit >= 2 * _ARENA_BYTES:
        return Finding("locked memory", f"{fact}, which binds RDMA but not CUDA's pinning")
    remedy = "Run `ulimit -l unlimited`, or give containers --ulimit memlock=-1."
    return Finding("locked memory", fact, "RDMA may be unable to register an arena.", remedy)


def pinned_memory(available: int, group_limit: int | None) -> Finding:
    if group_limit is None or group_limit >= available:
        return Finding("pinned memory", f"{console.size(available)} of memory are available")
    return Finding(
        "pinned memory",
        f"{console.size(available)} are available, "
        f"but the cgroup allows {console.size(group_limit)}",
        "Pinned memory cannot be swapped out: past that limit, the kernel kills a process.",
        "Keep stores and host caches below it, or raise the container's memory limit.",
    )
