"""A model's identity: a digest of everything that decides its cache. See docs/store-format.md."""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_PROVENANCE_FIELDS = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def to_json_value(value: Any) -> Any:
    """Converts to JSON types, dropping fields that only say where a configuration came from."""
    if hasattr(value, "to_dict"):  # A model's configuration has more than its declared fields.
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            str(key): to_json_value(item)
            for key, item in value.items()
            if key not in _PROVENANCE_FIELDS
        }
    if isinstance(value, set | frozenset):
        return sorted(map(to_json_value, value), key=encode)
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return str(value).removeprefix("torch.")


def encode(value: Any) -> bytes:
    """The canonical encoding of a JSON value: ASCII, no spaces, and sorted keys."""
    return _ENCODER.encode(value).encode()


def digest_of(value: Any) -> str:
    return hashlib.sha256(encode(to_json_value(value))).hexdigest()


def unique_digest() -> str:
    """A random digest for unknown contents, so that they match nothing else."""
    return secrets.token_hex(32)


@dataclass(frozen=True)
class ModelOrigin:
    """The configuration and weights that one rank started with."""

    family: str
    """A readable prefix for the identity, such as "llama"."""
    configuration: str
    """A digest of the engine's configuration."""
    weights: tuple[str, ...]
    """A digest or user-given name for each checkpoint, in loading order. Empty if unknown."""
    scales: frozenset[tuple[str, float, float]] = frozenset()
    """(layer, K scale, V scale) for each layer whose fp8 cache keeps scales outside its blocks."""
    problem: str = ""
    """Why the weights are unknown."""


@dataclass(frozen=True)
class WeightUpdates:
    """How one rank's weights have changed since start-up. Each field covers one kind of change."""

    checkpoints: str = ""
    """A digest of the checkpoints loaded since, and of the tensor updates between them."""
    tensors: frozenset[tuple[str, str]] = frozenset()
    """(name, digest of its new values) for each tensor loaded after the last checkpoint."""
    resident: str = ""
    """A fingerprint of this rank's parameters after the last write that bypassed the loader."""


class ModelIdentity:
    """Combines all ranks' origins into one name, which does not depend on the parallel layout."""

    def __init__(self, origins: Sequence[ModelOrigin]) -> None:
        self.problem = next((origin.problem for origin in origins if not origin.weights), "")
        self._family = origins[0].family
        weights = {entry for origin in origins for entry in enumerate(origin.weights)}
        self._start = digest_of(
            {
                "configuration": {origin.configuration for origin in origins},
                "weights": unique_digest() if self.problem else weights,
                "scales": {s for origin in origins for s in origin.scales if s[1:] != (1, 1)},
            }
        )
        self.at_start = self._name(self._start)

    def after(self, updates: Sequence[WeightUpdates], version: str | None) -> str:
        """The identity after `updates`, one for each rank, and the engine's weight `version`."""
        changes = {
            "checkpoints": {update.checkpoints for update in updates} - {""},
            "tensors": {entry for update in updates for entry in update.tensors},
            "resident": [update.resident for update in updates if update.resident],
        }
        if version is None and not any(changes.values()):
            return self.at_start
        return self._name(digest_of({"start": self._start, "version": version, **changes}))

    def _name(self, digest: str) -> str:
        return f"{self._family}-{digest[:32]}"
