"""A model's identity: the name of all that produces its cache. See docs/store-format.md."""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_PROVENANCE_FIELDS = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def _to_json_value(value: Any) -> Any:
    """As JSON's types, and without the fields that only say where a configuration came from."""
    if hasattr(value, "to_dict"):  # A model's configuration has more than its declared fields.
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            str(key): _to_json_value(item)
            for key, item in value.items()
            if key not in _PROVENANCE_FIELDS
        }
    if isinstance(value, set | frozenset):
        return sorted(map(_to_json_value, value), key=encode)
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return str(value).removeprefix("torch.")


def encode(value: Any) -> bytes:
    """The one spelling of a JSON value: ASCII, no spaces, and keys in order."""
    return _ENCODER.encode(value).encode()


def digest_of(value: Any) -> str:
    return hashlib.sha256(encode(_to_json_value(value))).hexdigest()


def unique_digest() -> str:
    """Stands for what cannot be named, and so equals nothing."""
    return secrets.token_hex(32)


@dataclass(frozen=True)
class ModelOrigin:
    """What one rank started with."""

    family: str
    """For people, such as "llama"."""
    configuration: str
    """A digest."""
    weights: tuple[str, ...]
    """For each checkpoint in the order of loading, a digest or a given name. Empty if unknown."""
    scales: frozenset[tuple[str, float, float]] = frozenset()
    """Of K and V in each layer whose fp8 cache has them outside its blocks."""
    problem: str = ""
    """Why the weights are unknown."""


@dataclass(frozen=True)
class WeightUpdates:
    """How one rank's weights have changed since. Each field is empty if there was no such way."""

    checkpoints: str = ""
    """A digest of the checkpoints that were loaded over them, and of all that came between."""
    tensors: frozenset[tuple[str, str]] = frozenset()
    """By a checkpoint's name for a tensor, a digest of the values that it was given after those."""
    resident: str = ""
    """A fingerprint of the rank's own share, after the last change that was made another way."""


class ModelIdentity:
    """Joins what the ranks know. They give the same name however the model is laid out."""

    def __init__(self, origins: Sequence[ModelOrigin]) -> None:
        self.problem = next((origin.problem for origin in origins if not origin.weights), "")
        self._family = origins[0].family
        weights = {entry for origin in origins for entry in enumerate(origin.weights)}
        self._start = digest_of(
            {
                "configuration": {origin.configuration for origin in origins},
                "weights": unique_digest() if self.problem else weights,
                "scales": {entry for origin in origins for entry in origin.scales},
            }
        )
        self.at_start = self._name(self._start)

    def after(self, updates: Sequence[WeightUpdates], version: str | None) -> str:
        """`updates` has an entry for each rank. `version` is the engine's, if one has been set."""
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
