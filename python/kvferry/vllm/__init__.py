"""The connector that vLLM loads by `kv_connector_module_path`. Only this package imports vLLM."""

from ._connector import KVFerryConnector

__all__ = ["KVFerryConnector"]
