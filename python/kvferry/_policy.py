"""`CopyPolicy`: chooses between a kernel and DMA for copies between host and GPU."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from . import _checks, _core

_DEFAULTS = _core.CopyPolicy()


@dataclass(frozen=True, kw_only=True)
class CopyPolicy:
    """How bytes move between pinned host memory and a GPU. `kvferry bench host` measures it."""

    method: Literal["auto", "kernel", "dma"] = "auto"
    """With "auto", a single fragment or large fragments use DMA, and all else uses the kernel."""
    dma_bytes_to_gpu: int = _DEFAULTS.dma_bytes_to_gpu
    """The smallest mean fragment size for which "auto" chooses DMA."""
    dma_bytes_to_host: int = _DEFAULTS.dma_bytes_to_host
    max_sms: int = _DEFAULTS.max_sms
    """The most SMs that the kernel may use."""
    max_sms_to_host: int | None = None
    """Replaces `max_sms` for copies to the host."""

    def __post_init__(self) -> None:
        _convert(self)


def _convert(policy: CopyPolicy) -> _core.CopyPolicy:
    if _checks.text(policy.method, "method") not in _core.CopyMethod.__members__:
        raise _checks.invalid_value("method", policy.method, '"auto", "kernel" or "dma"')
    to_host = policy.max_sms_to_host
    return _core.CopyPolicy(
        _core.CopyMethod[policy.method],
        _checks.integer(policy.dma_bytes_to_gpu, "dma_bytes_to_gpu"),
        _checks.integer(policy.dma_bytes_to_host, "dma_bytes_to_host"),
        _checks.integer(policy.max_sms, "max_sms", bits=32),
        None if to_host is None else _checks.integer(to_host, "max_sms_to_host", bits=32),
    )


_converted = lru_cache(_convert)


def native_policy(policy: CopyPolicy | None) -> _core.CopyPolicy:
    if policy is None:
        return _DEFAULTS
    return _converted(_checks.instance(policy, CopyPolicy, "policy"))
