"""The KV-cache data plane for LLM serving."""

from ._agent import Agent, AgentStats
from ._cache import Cache, Plane, Span
from ._completions import Completions
from ._copy import PlanSummary, copy, plan
from ._core import VERSION as __version__
from ._core import gpu_count
from ._domains import Domains
from ._errors import Cancelled, Error, InvalidArgument, Mismatch, PeerLost, Timeout
from ._handle import Handle, Stats
from ._hot_cache import HotCache, HotStats
from ._keys import page_keys
from ._policy import CopyPolicy
from ._segments import Buffers, copy_segments
from ._spec import CacheSpec, Heads, PlaneSpec
from ._store import Hit, Store
from ._store_events import ModelUsage, PageEvent, PageEvents
from ._store_stats import StoreStats
from ._topk import topk

__all__ = [
    "Agent",
    "AgentStats",
    "Buffers",
    "Cache",
    "CacheSpec",
    "Cancelled",
    "Completions",
    "CopyPolicy",
    "Domains",
    "Error",
    "Handle",
    "Heads",
    "Hit",
    "HotCache",
    "HotStats",
    "InvalidArgument",
    "Mismatch",
    "ModelUsage",
    "PageEvent",
    "PageEvents",
    "PeerLost",
    "PlanSummary",
    "Plane",
    "PlaneSpec",
    "Span",
    "Stats",
    "Store",
    "StoreStats",
    "Timeout",
    "__version__",
    "copy",
    "copy_segments",
    "gpu_count",
    "page_keys",
    "plan",
    "topk",
]

# Make pickles and tracebacks name the public package, so that private modules are free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
