"""`page_keys`: hashes token ids into the keys of a store's pages."""

from collections.abc import Iterable, Mapping
from typing import Any

from . import _checks, _core, _frameworks


def _bytes(value: object, name: str) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    raise _checks.invalid_value(name, value, "bytes or a string")


def page_keys(
    token_ids: Any,
    page_tokens: int = 256,
    *,
    salt: bytes | str = b"",
    extra: Mapping[int, bytes | str] | bytes | str | None = None,
    known: Iterable[bytes] = (),
) -> list[bytes]:
    """Returns a key for each whole page. A key covers the page's tokens and all earlier tokens.

    Args:
        token_ids: A list or an integer array.
        page_tokens: The store's page size.
        salt: Keeps tenants or adapters apart.
        extra: What token ids omit, such as an image's digest, by the position of its first token.
            One value alone is at position 0.
        known: The keys of the first pages, from an earlier call. Those are not hashed again.
    """
    if isinstance(extra, list | tuple):
        raise _checks.invalid_value("extra", extra, "a mapping from token position to bytes")
    if not isinstance(extra, Mapping):
        extra = {} if extra is None else {0: extra}
    return _core.page_keys(
        _frameworks.import_integers(token_ids, "token_ids", "integer token ids"),
        _checks.integer(page_tokens, "page_tokens"),
        _bytes(salt, "salt"),
        {_checks.integer(at, "a position in extra"): _bytes(v, "extra") for at, v in extra.items()},
        _checks.items(known, "known", "a list of keys"),
    )
