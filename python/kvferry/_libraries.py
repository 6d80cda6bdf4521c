"""Finds the native libraries of optional wheels, without importing those wheels."""

from importlib.util import find_spec
from pathlib import Path


def packaged_ucx() -> str:
    """The libucx wheel's library, or "". It has no RDMA, so only benchmarks use it."""
    spec = find_spec("libucx")
    if spec is None or spec.origin is None:
        return ""
    return str(Path(spec.origin).parent / "lib" / "libucp.so.0")


def packaged_nixl() -> str:
    """The nixl wheel's library, or "" without that wheel."""
    for package in ("nixl_cu13", "nixl_cu12"):
        spec = find_spec(package)
        if spec is not None and spec.origin is not None:
            folder = Path(spec.origin).parents[1] / f".{package}.mesonpy.libs"
            return str(folder / "libnixl_capi.so")
    return ""
