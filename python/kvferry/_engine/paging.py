"""How large an engine's pages are, and how few tokens are worth the store."""

from .._sizes import round_up
from .options import ConnectorOptions

# Small pages leave little to recompute after a hit. On disk, each part of a page is a file.
_PAGE_TOKENS_IN_MEMORY = 64
_PAGE_TOKENS_ON_DISK = 256
_MIN_TOKENS = 256


def default_page_tokens(options: ConnectorOptions, unit: int) -> int:
    """For an engine's own store, if a page must be a multiple of `unit` tokens."""
    wanted = _PAGE_TOKENS_ON_DISK if "disk_path" in options.own_store else _PAGE_TOKENS_IN_MEMORY
    return round_up(wanted, unit)


def min_tokens(options: ConnectorOptions, page_tokens: int) -> int:
    """Fewer tokens are worth neither a lookup nor a put. A page size that the user chose counts."""
    chosen = not options.own_store or "page_tokens" in options.own_store
    return 1 if chosen or page_tokens >= _MIN_TOKENS else _MIN_TOKENS
