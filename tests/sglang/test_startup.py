"""What stops an engine before it serves, and that the plugin otherwise changes nothing."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from sglang_servers import CPU_FLAGS, as_flags

STORE = {"kvferry": {"host_bytes": "64MiB"}}
TRANSFER = {"disaggregation_transfer_backend": "kvferry", "disaggregation_mode": "prefill"}
DECODE_BY_NIXL = {
    "disaggregation_transfer_backend": "nixl",
    "disaggregation_mode": "decode",
    "disaggregation_decode_enable_radix_cache": True,
}


def _resolve(flags, change):
    """Returns which of kvferry's modules are then loaded, or else the error."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    sys.argv = ["sglang", *flags]
    try:
        if change is not None:
            change()
        load_plugins()
        prepare_server_args(flags).resolve_once()
    except (Exception, SystemExit) as error:
        return str(error)
    return sorted(name for name in sys.modules if name.startswith("kvferry.sglang."))


def resolve(model, change=None, **options):
    flags = as_flags(CPU_FLAGS | {"model_path": model.path} | options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(_resolve, flags, change).result()


def later_release():
    from kvferry.sglang import _hooks

    _hooks.version = lambda _: "1.1.0"


def renamed_method():
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    del UnifiedRadixCache._checkpoint_into_tree


def moved_module():
    sys.modules["sglang.srt.mem_cache.swa_memory_pool"] = None


def other_arguments():
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args = staticmethod(
        lambda other_name, add=ServerArgs.add_cli_args: add(other_name)
    )


CHANGES = [later_release, renamed_method, moved_module, other_arguments]


@pytest.mark.parametrize("options", [STORE, TRANSFER], ids=["store", "transfer"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_release_that_does_not_fit_stops_with_the_supported_ones(dense, change, options):
    assert "kvferry supports SGLang 1.0.1" in resolve(dense, change, **options)


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_nothing_is_hooked_unless_kvferry_is_asked_for(dense, change):
    assert resolve(dense, change) == ["kvferry.sglang._hooks", "kvferry.sglang._plugin"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kvferry": {"host_byte": 1}}, "no option 'host_byte'"),
        ({"kvferry": {"host_bytes": 8}}, "host_bytes is 8"),
        (TRANSFER | {"kvferry": {"transport": "rdma"}}, "transport is 'rdma'"),
        ({"kvferry": {"host_bytes": 1 << 20, "offer_share": 0.5}}, "no option 'offer_share'"),
        ({"kvferry": {"host_bytes": 1 << 20, "page_tokens": 24}}, "multiple of --page-size, 16"),
        (STORE | DECODE_BY_NIXL, "only with kvferry's transfers"),
        (STORE | TRANSFER | {"disaggregation_mode": "decode"}, "-decode-enable-radix-cache"),
        (STORE | {"disable_radix_cache": True}, "does not work with --disable-radix-cache"),
        ({"kvferry": {}}, 'give it the option "host_bytes" or "store"'),
        (STORE | {"enable_hierarchical_cache": True}, "mutually exclusive"),
        (STORE | {"enable_int8_mamba_checkpoint": True}, "--enable-int8-mamba-checkpoint"),
        (TRANSFER | {"disaggregation_enable_kv_checksum": True}, 'the option "checksum"'),
    ],
)
def test_bad_arguments_are_refused_before_the_weights_load(dense, options, message):
    assert message in resolve(dense, **options)
