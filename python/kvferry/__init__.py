"""The KV-cache data plane for LLM serving."""

from ._agent import Agent, AgentStats
from ._cache import Cache, Plane, Span
from ._copy import Plan, copy, plan
from ._core import __version__, gpu_count
from ._errors import Cancelled, Error, InvalidArgument, Mismatch, PeerLost, Timeout
from ._handle import Handle, Stats
from ._spec import CacheSpec, Heads, PlaneSpec
from ._topk import Domains, topk

__all__ = [
    "Agent",
    "AgentStats",
    "Cache",
    "CacheSpec",
    "Cancelled",
    "Domains",
    "Error",
    "Handle",
    "Heads",
    "InvalidArgument",
    "Mismatch",
    "PeerLost",
    "Plan",
    "Plane",
    "PlaneSpec",
    "Span",
    "Stats",
    "Timeout",
    "__version__",
    "copy",
    "gpu_count",
    "plan",
    "topk",
]

# Pickles and tracebacks then name the public place, and the private modules are free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
