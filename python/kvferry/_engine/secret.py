"""Finds the secret that engines share, and derives keys from it."""

import codecs
import hashlib
import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import _checks
from .._errors import InvalidArgument
from . import logger
from .folders import config_folder

_VARIABLE = "KVFERRY_SECRET"
_SHORT_BYTES = 16
_MAX_BYTES = 4096


@dataclass(frozen=True)
class Secret:
    _key: bytes = field(repr=False)
    given: bool
    """Whether the operator supplied the secret. If not, it is local to this user and host."""

    @property
    def for_offers(self) -> bytes:
        return hmac.digest(self._key, b"offers", "sha256")

    @property
    def for_agents(self) -> str:
        """Differs from `for_offers`, so that an agent's handshake cannot be used to sign offers."""
        return hmac.digest(self._key, b"agents", "sha256").hex()


def _read(path: Path) -> bytes:
    """Reads a secret file, without a byte order mark or surrounding white space."""
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    text = content.removeprefix(codecs.BOM_UTF8).strip()
    if not text or len(content) > _MAX_BYTES:
        problem = f"has more than {_MAX_BYTES} B" if text else "is empty"
        raise InvalidArgument(f"the secret file {path} {problem}")
    return text


def _given_secret(file: Any, inline: Any) -> bytes:
    if file is not None and inline:
        raise InvalidArgument("both secret_file and secret are given; keep secret_file")
    if file is not None:
        path = Path(os.fsdecode(_checks.path(file, "secret_file")))
        try:
            return _read(path)
        except OSError as error:
            raise InvalidArgument(f"secret_file {path} cannot be read: {error.strerror}") from None
    if inline is not None and _checks.secret(inline):
        logger.warning(
            "The engine prints the option `secret` in its log; use secret_file or %s", _VARIABLE
        )
        return bytes(inline.encode().strip())
    return os.fsencode(os.environ.get(_VARIABLE, "")).strip()


def _default_secret() -> bytes:
    """The random secret in the user's config folder, which is created on first use."""
    path = config_folder() / "secret"
    if not path.exists():
        # A hard link is created atomically, so engines that start together read the same file.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
            print(secrets.token_hex(32), file=new, flush=True)
            os.fsync(new.fileno())
            os.link(new.name, path)
    found = path.stat()
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{path} is open to other users; remove it to get a new one")
    return _read(path)


def find_secret(file: Any, inline: Any) -> Secret:
    """The secret from the options, else from the environment, else the user's default secret."""
    text = _given_secret(file, inline)
    given = bool(text)
    if 0 < len(text) < _SHORT_BYTES:
        logger.warning("kvferry's secret is short enough to guess; try `openssl rand -hex 32`")
    try:
        text = text or _default_secret()
    except OSError as error:
        logger.warning(
            "kvferry cannot keep a secret (%s), so no other engine can take this one's offers; "
            "set secret_file or %s",
            error,
            _VARIABLE,
        )
        text = secrets.token_bytes(32)
    # Clients see signed offers and could guess the secret offline, so use a slow hash.
    return Secret(hashlib.scrypt(text, salt=b"kvferry", n=1 << 14, r=8, p=1, dklen=32), given)
