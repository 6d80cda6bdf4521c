"""Pure functions that turn the probes of `kvferry doctor` into findings and advice."""

from collections import Counter
from dataclasses import dataclass

from . import console

_OLDEST_CUDA = 12080  # CUDA 12.8, in the driver's encoding.
_OLDEST_GPU = (8, 0)
_MOVED = "it has moved a cache"
_NO_TRANSFER = "Agents cannot transfer."
_MEND_THE_CAUSE = "Mend that cause, and run this check again."


@dataclass(frozen=True)
class Finding:
    """One line of the report. An empty `consequence` means that there is no problem."""

    topic: str
    fact: str
    consequence: str = ""
    remedy: str = ""
    fatal: bool = False


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    cuda: int
    """The newest CUDA version that the driver supports, as 1000 * major + 10 * minor."""
    gpus: tuple[Gpu, ...]


@dataclass(frozen=True)
class Trial:
    """How a transfer that was meant for one lane went."""

    failure: str = ""
    """Why it failed, or took something slower than it should."""
    arrived: bool = True
    on_lane: bool = False


def gpus(driver: Driver | None, usable: int) -> list[Finding]:
    on_cpu = "Only caches in host memory can be used."
    if driver is None:
        remedy = "Install NVIDIA's driver, or start the container with --gpus all."
        return [Finding("driver", "none was found", on_cpu, remedy)]
    version = f"it runs CUDA up to {driver.cuda // 1000}.{driver.cuda % 1000 // 10}"
    if driver.cuda < _OLDEST_CUDA:
        return [Finding("driver", version, on_cpu, "Install one for CUDA 12.8 or later.")]
    names = ", ".join(gpu.name for gpu in driver.gpus)
    if not driver.gpus:
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        found = Finding("GPUs", "the driver shows none", on_cpu, remedy)
    elif old := next((gpu for gpu in driver.gpus if gpu.capability < _OLDEST_GPU), None):
        major, minor = old.capability
        found = Finding(
            "GPUs",
            f"{names}, but the {old.name} has compute capability {major}.{minor}",
            "No kernel of kvferry's can run on it.",
            "Use GPUs of compute capability 8.0 or later, such as the A100, L4, H100 and B200.",
        )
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


def shared_memory(trial: Trial) -> Finding:
    if trial.on_lane:
        return Finding("shared memory", _MOVED)
    if not trial.arrived:
        return Finding("shared memory", trial.failure, _NO_TRANSFER, _MEND_THE_CAUSE, fatal=True)
    remedy = "Allow memfd_create and abstract Unix sockets."
    return Finding("shared memory", trial.failure, "Host caches move over TCP instead.", remedy)


def tcp(trial: Trial) -> Finding:
    if trial.on_lane:
        return Finding("TCP", f"{_MOVED}, encrypted")
    return Finding("TCP", trial.failure, _NO_TRANSFER, _MEND_THE_CAUSE, fatal=True)


def ucx(path: str, trial: Trial) -> Finding:
    """For a library that the user has named. Only a card can show more than that it loads."""
    if trial.arrived:
        return Finding("UCX", f"{path} loads")
    consequence = "An agent with this ucx_library cannot start."
    return Finding(
        "UCX", trial.failure, consequence, "Name a libucp.so of UCX 1.16 or later.", fatal=True
    )


def rdma(cards: list[str], trial: Trial | None) -> Finding:
    """There is no trial without a card."""
    over_tcp, names = "Transfers between hosts go over TCP.", ", ".join(cards)
    if trial is None:
        remedy = "If the host has one, load its driver, and give containers /dev/infiniband."
        return Finding("RDMA", "there is no card", over_tcp, remedy)
    if not trial.on_lane:
        no_ucx = "verbs" in trial.failure or "could not load" in trial.failure
        remedy = (
            "Install a UCX with verbs, or name one with --ucx-library."
            if no_ucx
            else _MEND_THE_CAUSE
        )
        return Finding("RDMA", f"{names}, but {trial.failure}", over_tcp, remedy)
    if trial.failure:
        remedy = "Load nvidia-peermem, or use a driver and a UCX that have dma-buf."
        through_host = "Chunks of GPU caches pass through pinned host memory."
        return Finding("RDMA", f"{names}, but {trial.failure}", through_host, remedy)
    return Finding("RDMA", f"{names}; through UCX, {_MOVED}")


def nixl(trial: Trial) -> Finding:
    if trial.on_lane:
        return Finding("NIXL", _MOVED)
    return Finding(
        "NIXL",
        trial.failure,
        'transport="nixl" cannot be used.',
        _MEND_THE_CAUSE if trial.arrived else "Install kvferry[nixl].",
    )


def locked_memory(limit: int | None, stops_rdma: bool) -> Finding:
    if limit is None:
        return Finding("locked memory", "no limit")
    fact = f"at most {console.size(limit)}"
    if not stops_rdma:
        return Finding("locked memory", f"{fact}, which binds RDMA but not CUDA's pinning")
    remedy = "Run `ulimit -l unlimited`, or give containers --ulimit memlock=-1."
    return Finding("locked memory", fact, "That is too little for RDMA.", remedy)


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


def numa(gpu: int, node: int | None, pool_pages: Counter[int]) -> Finding:
    """`pool_pages` counts, by node, the pages of a pool that was pinned through the GPU."""
    topic = f"NUMA of GPU {gpu}"
    if node is None or not pool_pages:
        return Finding(topic, "the machine does not say which memory is next to it")
    if pool_pages.keys() == {node}:
        return Finding(topic, f"a store's pool lands on its node, {node}")
    elsewhere = ", ".join(str(other) for other in sorted(pool_pages.keys() - {node}))
    return Finding(
        topic,
        f"it is on node {node}, but a store's pool lands on node {elsewhere}",
        "Puts and restores cross the link between sockets, and may be slower.",
        f"Allow this process cores and memory of node {node}, and keep enough of it free.",
    )
