"""Records which files an engine's loaders read weights from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from . import logger
from .file_digests import FileSet
from .identity import digest_of

Loaders = Mapping[type, Callable[[Any], Iterable[str | Path]]]
"""For each class of loader, how to get the file paths from the result of its `_prepare_weights`."""


class CheckpointRecorder:
    """The checkpoints that one load of the model has read, in order."""

    def __init__(self, loaders: Loaders, hashed: bool, problem: str = "") -> None:
        self._loaders, self._hashed = loaders, hashed
        self.files: list[FileSet] = []
        self.problem = problem
        """Why `files` does not cover everything that was loaded; empty if it does."""

    @property
    def is_complete(self) -> bool:
        return bool(self.files) and not self.problem

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for loader in self._loaders:
                stack.enter_context(patch.object(loader, "_prepare_weights", self._spy(loader)))
            yield

    def _spy(self, loader: Any) -> Callable[..., Any]:
        prepare = loader._prepare_weights

        def spy(*args: Any, **kwargs: Any) -> Any:
            result = prepare(*args, **kwargs)
            self._add(self._loaders[loader](result))
            return result

        return spy

    def _add(self, paths: Iterable[str | Path]) -> None:
        try:
            files = FileSet(paths)
        except OSError:
            files = FileSet([])
        if not files.stamps:
            self.problem = "they are not in local files"
        elif all(files.stamps != known.stamps for known in self.files):
            self.files.append(files)
            if self._hashed:
                files.start_hashing()


def identify_weights(
    read: CheckpointRecorder | None, given_name: str | None, are_dummies: Sequence[bool]
) -> tuple[tuple[str, ...], str]:
    """A `ModelOrigin`'s `weights` and `problem`. Waits for the files' digests.

    `are_dummies` has an entry for the model, and one for a draft with a loader of its own.
    """
    dummy = (f"dummy {list(are_dummies)}",) if any(are_dummies) else ()
    if given_name is not None:
        return (f"named {given_name}", *dummy), ""
    if read is None:
        return (), "kvferry's plugin did not see them load"
    try:
        digests = tuple(digest_of(files.digests()) for files in read.files)
    except OSError as error:
        return (), str(error)
    if read.problem or not (digests or dummy):
        return (), read.problem or "no file was read"
    return (*dummy, *digests), ""


def warn_if_unnamed(problem: str) -> None:
    """`problem` is that of `identify_weights`."""
    if problem:
        logger.warning(
            "kvferry cannot name the weights (%s), so this engine shares no cache with another "
            'or with its next start; to share, give them a name in the option "model"',
            problem,
        )
