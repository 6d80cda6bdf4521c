"""Adds `kvferry` to SGLang's transfer back ends, which have no registry."""

from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.runtime_context import get_server_args

from .._hooks import wrap
from .._options import options_of
from .directory import DirectoryServer
from .manager import create_manager
from .receiver import Receiver
from .sender import Sender

Original = Callable[..., Any]


class BootstrapServer(DirectoryServer, BaseKVBootstrapServer):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(host, port, options_of(get_server_args()).secret.for_offers)


_CLASSES = {
    utils.KVClassType.MANAGER: create_manager,
    utils.KVClassType.SENDER: Sender,
    utils.KVClassType.RECEIVER: Receiver,
    utils.KVClassType.BOOTSTRAP_SERVER: BootstrapServer,
}


def _add_backend() -> None:
    """In place, since SGLang compares the members of this very enum."""
    member = object.__new__(utils.TransferBackend)
    member._name_, member._value_ = "KVFERRY", "kvferry"
    utils.TransferBackend._value2member_map_["kvferry"] = member


def _get_class(get: Original, transfer_backend: Any, class_type: Any) -> Any:
    is_ours = transfer_backend.value == "kvferry" and class_type in _CLASSES
    return _CLASSES[class_type] if is_ours else get(transfer_backend, class_type)


def _create_sender(create: Original, queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    create(queue, req, *args, **kwargs)
    if isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.open(req)


def _create_receiver(create: Original, queue: Any, req: Any, is_rebootstrap: bool = False) -> Any:
    entry = create(queue, req, is_rebootstrap)
    if isinstance(entry.kv_receiver, Receiver):
        entry.kv_receiver.open(req, is_rebootstrap)
    return entry


def install() -> None:
    _add_backend()
    wrap(utils, "get_kv_class(transfer_backend, class_type)", _get_class)
    wrap(PrefillBootstrapQueue, "create_sender(self, req)", _create_sender)
    wrap(
        DecodePreallocQueue,
        "_create_receiver_and_enqueue(self, req, is_rebootstrap)",
        _create_receiver,
    )
