"""Checks the arguments of an engine that asks for kvferry, and installs the hooks that it needs."""

from functools import cache
from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view

from .._errors import InvalidArgument
from ._options import options_of, transfers

# By SGLang's argument, what kvferry cannot serve when that argument is not at this default.
_REFUSED: dict[str, tuple[Any, str]] = {
    "attn_cp_size": (1, "it does not know SGLang's layouts for context parallelism"),
    "enable_cp_tp_group_sharing": (False, "it does not know which heads a rank then has"),
    "dcp_size": (1, "it does not know SGLang's layouts for context parallelism"),
    "enable_kv_cache_sharding": (False, "it does not know which rank then has a page"),
    "enable_hisparse": (False, "that cache is in host memory"),
    "enable_unified_memory": (False, "pages then move within the pool"),
    "enable_int8_mamba_checkpoint": (False, "cached state is then in a pool of its own"),
    "elastic_ep_backend": (None, "it needs all ranks at start-up"),
    "dllm_algorithm": (None, "a diffusion model's rows depend on the tokens after them"),
}
_REFUSED_FOR_TRANSFERS: dict[str, tuple[Any, str]] = {
    "disaggregation_enable_kv_checksum": (False, 'give kvferry the option "checksum" instead'),
    "enable_pd_role_switch": (False, "an engine keeps the role that it started with"),
}


def _check_flags_for_store(arguments: Any) -> None:
    if arguments.disable_radix_cache:
        raise InvalidArgument("kvferry's store does not work with --disable-radix-cache")
    if arguments.disaggregation_mode != "decode":
        return
    if not (transfers(arguments) and arguments.disaggregation_decode_enable_radix_cache):
        raise InvalidArgument(
            "a decode engine can use kvferry's store only with kvferry's transfers, which tell it "
            "what weights have computed a prompt, and --disaggregation-decode-enable-radix-cache"
        )


def prepare_arguments(arguments: Any) -> None:
    """Refuses a typo before minutes of loading weights, and turns the linker on for a store."""
    has_store = options_of(arguments).has_store
    needs_store = arguments.unified_cache_external_linker_backend == "kvferry" and (
        arguments.enable_unified_cache_external_linker or not transfers(arguments)
    )
    if needs_store and not has_store:
        raise InvalidArgument(
            'kvferry has no store: give it the option "host_bytes" or "store", as in '
            """--kvferry '{"host_bytes": "8GiB"}'"""
        )
    if has_store:
        _check_flags_for_store(arguments)
    if has_store and not arguments.enable_unified_cache_external_linker:
        arguments.enable_unified_cache_external_linker = True


def activate(arguments: Any) -> None:
    """Call it once the arguments are resolved."""
    resolved = resolving_view(arguments)
    refused = _REFUSED | (_REFUSED_FOR_TRANSFERS if transfers(arguments) else {})
    for name, (default, reason) in refused.items():
        if getattr(resolved, name) != default:
            flag = name.replace("_", "-")
            raise InvalidArgument(f"kvferry does not work with --{flag}: {reason}")
    page_tokens = options_of(arguments).own_store.get("page_tokens")
    if page_tokens is not None and page_tokens % (resolved.page_size or 1):
        raise InvalidArgument(
            f"page_tokens is {page_tokens}; expected a multiple of --page-size, "
            f"{resolved.page_size}"
        )
    _install_hooks()


@cache
def _install_hooks() -> None:
    """They do nothing in a later engine of this process that does not ask for kvferry."""
    from . import _rank
    from ._offload import hooks as offload
    from ._transfer import hooks as transfer

    _rank.install_hooks()
    offload.install()
    transfer.install()
