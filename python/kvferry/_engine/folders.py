"""Where kvferry keeps a user's own files, by the XDG Base Directory rules."""

import os
from pathlib import Path


def _user_folder(variable: str, default: str) -> Path:
    """Creates the folder if needed. Raises OSError if that fails."""
    base = os.environ.get(variable) or os.path.expanduser(default)  # noqa: PTH111
    if not Path(base).is_absolute():
        raise OSError(f"{base} is no absolute path; set {variable}")
    folder = Path(base, "kvferry")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def config_folder() -> Path:
    return _user_folder("XDG_CONFIG_HOME", "~/.config")


def cache_folder() -> Path:
    return _user_folder("XDG_CACHE_HOME", "~/.cache")
