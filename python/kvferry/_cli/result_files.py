"""The outputs of --json and --plot. Their paths are checked before anything is measured."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from .._errors import Error, InvalidArgument

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _require_writable(path: Path, option: str) -> None:
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise InvalidArgument(f"{option} is '{path}', which cannot be written")


@dataclass(frozen=True)
class ResultFiles:
    json: str | None
    """A file, or "-" for stdout."""
    plot: Path | None

    def __post_init__(self) -> None:
        if self.json is not None and self.leaves_stdout_free:
            _require_writable(Path(self.json), "--json")
        if self.plot is None:
            return
        _require_writable(self.plot, "--plot")
        if self.plot.suffix.lower() not in _PLOT_FORMATS:
            raise InvalidArgument(
                f"--plot is '{self.plot}'; expected a name that ends in {', '.join(_PLOT_FORMATS)}"
            )
        if find_spec("matplotlib") is None:
            raise InvalidArgument("--plot needs matplotlib: pip install matplotlib")

    @property
    def leaves_stdout_free(self) -> bool:
        return self.json != "-"

    def require_no_overwrite(self, source: Path) -> None:
        for path in (self.plot, Path(self.json) if self.json and self.leaves_stdout_free else None):
            if path is not None and path.exists() and path.samefile(source):
                raise InvalidArgument(f"the results would overwrite '{source}'")

    def write(self, document: str, draw: Callable[[Path], None]) -> None:
        try:
            if not self.leaves_stdout_free:
                print(document, end="")
            elif self.json is not None:
                Path(self.json).write_text(document, encoding="utf-8")
            if self.plot is not None:
                draw(self.plot)
        except OSError as error:
            raise Error(f"the results could not be written: {error}") from None
