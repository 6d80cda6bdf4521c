"""Tracks in-place changes to one rank's weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from .file_digests import FileSet
from .fingerprint import Fingerprint, in_memory_order
from .identity import WeightUpdates, digest_of, unique_digest

NamedTensors = Iterable[tuple[str, torch.Tensor]]

DRAFT = "draft:"
"""The prefix of a draft model's tensors."""


class WeightLog:
    """Summarises the changes to one rank's weights as `WeightUpdates`.

    Tensors and files that pass through the engine's loader give the same digest on every rank of
    every parallel layout. Any other write is detected by fingerprinting the rank's own parameters,
    and that fingerprint depends on the layout.
    """

    def __init__(
        self,
        parameters: Callable[[], NamedTensors],
        device: torch.device,
        first_files: Sequence[FileSet],
    ) -> None:
        self._parameters, self._device, self._first_files = parameters, device, first_files
        self._checkpoints = self._last_checkpoint = self._resident = ""
        self._tensors: dict[str, str] = {}
        self._last_values: dict[str, str] = {}
        self._pending: list[tuple[str, Fingerprint]] = []
        self._first_fingerprint = self._last_fingerprint = self._fingerprint()
        self.loaded = False
        """Whether anything has been loaded since the last `inspect`."""

    def record_tensors(
        self, prefix: str, tensors: NamedTensors
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields a checkpoint's tensors unchanged, and fingerprints each as it passes."""
        for name, tensor in tensors:
            self.loaded = True
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                self._pending.append((prefix + name, Fingerprint(tensor, self._device)))
            else:
                self.record_unknown()
            yield name, tensor

    def record_files(self, checkpoints: Sequence[FileSet]) -> None:
        """Records that the engine has loaded these checkpoints over its weights."""
        self.loaded = True
        self._fold_pending()
        of_draft = {name: value for name, value in self._tensors.items() if name.startswith(DRAFT)}
        first, stamps = [f.stamps for f in self._first_files], [f.stamps for f in checkpoints]
        if first and first[0] in stamps and all(each in first for each in stamps):
            self._checkpoints = self._last_checkpoint = self._resident = ""
        else:
            try:
                loaded = digest_of([files.digests() for files in checkpoints])
            except OSError:
                loaded = unique_digest()
            if loaded != self._last_checkpoint or self._tensors != of_draft:
                self._checkpoints = digest_of([self._checkpoints, self._tensors, loaded])
            self._last_checkpoint = loaded
        self._tensors, self._last_values = of_draft, {}

    def record_unknown(self) -> None:
        """Records a load whose contents cannot be identified."""
        self.loaded = True
        self._checkpoints, self._last_checkpoint = unique_digest(), ""

    def inspect(self, only_loads: bool) -> WeightUpdates:
        """Fingerprints the parameters, and returns all changes since start-up.

        Pass `only_loads` if nothing but the recorded loads can have written since the last call.
        """
        self._fold_pending()
        fingerprint = self._fingerprint()
        if fingerprint == self._first_fingerprint:
            self._resident = ""
        elif fingerprint != self._last_fingerprint and not (only_loads and self.loaded):
            self._resident = fingerprint
        self._last_fingerprint, self.loaded = fingerprint, False
        return WeightUpdates(self._checkpoints, frozenset(self._tensors.items()), self._resident)

    def is_unchanged(self) -> bool:
        """Whether the parameters are as they were at the last `inspect`."""
        return self._fingerprint() == self._last_fingerprint

    def _fold_pending(self) -> None:
        """Chains each tensor's new digest onto its old one, since an update may be sparse."""
        self._synchronize()
        for name, fingerprint in self._pending:
            if (value := fingerprint.digest()) != self._last_values.get(name):
                self._tensors[name] = digest_of([self._tensors.get(name), value])
                self._last_values[name] = value
        self._pending.clear()

    def _fingerprint(self) -> str:
        self._synchronize()
        queued = {
            name: Fingerprint(in_memory_order(tensor), self._device)
            for name, tensor in self._parameters()
        }
        return digest_of({name: fingerprint.digest() for name, fingerprint in queued.items()})

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
