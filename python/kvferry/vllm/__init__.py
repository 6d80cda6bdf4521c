"""The connector for vLLM. Only this package imports vLLM."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._connector import KVFerryConnector

__all__ = ["KVFerryConnector"]


def __getattr__(name: str) -> Any:
    """Imports the connector lazily: every vLLM engine loads this package, but few use it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._plugin import activate

    activate()
    from ._connector import KVFerryConnector

    return KVFerryConnector
