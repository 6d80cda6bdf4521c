"""One rank's agent and caches, as SGLang's `KVManager` for prefill and for decode."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
import requests
import torch
from sglang.srt.disaggregation.base.conn import BaseKVManager, StateType
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_parallel, get_schedule, get_serving
from sglang.srt.utils.network import NetworkAddress, get_local_ip_auto

from ..._cache import Cache, Plane
from ..._engine import logger
from ..._engine.announcements import token_span
from ..._engine.options import start_agent
from ..._errors import InvalidArgument
from ..._sizes import round_up
from .._rank import Rank
from .._streams import SideStream
from . import directory
from .directory import PrefillGroups, PrefillRank

# What a prompt's last step leaves to send is at most this more than the step itself has computed.
_SEGMENT_TOKENS = 2048
_KNOWN_STATE = (StateType.SWA, StateType.MAMBA, StateType.DSA)
_THREADS = 16


def _outcome_cache(buffers: Any) -> Cache:
    """SGLang's rows for a request's first token and what goes with it."""
    tensors = {name: value for name, value in vars(buffers).items() if torch.is_tensor(value)}
    return Cache(
        Plane(name, [rows.view(len(rows), -1).view(torch.uint8)], axes="block dim", replicated=True)
        for name, rows in tensors.items()
        if rows.numel()
    )


class Manager(BaseKVManager):
    deferred_bootstrap = None
    kv_shard_size = 1

    def __init__(self, args: Any, mode: Any, server_args: Any, is_mla: bool = False) -> None:
        self.kv_args, self.rank = args, Rank.current()
        self.is_hybrid_mla_backend = False
        if unknown := [kind.name for kind in args.state_types if kind not in _KNOWN_STATE]:
            raise InvalidArgument(f"kvferry cannot transfer this engine's {', '.join(unknown)}")
        if self.rank.weights.problem:
            raise InvalidArgument(
                f"kvferry cannot name the weights ({self.rank.weights.problem}), so it cannot tell "
                'whether prefill and decode have the same; give both a name in the option "model"'
            )
        self.pools = self.rank.describe_pools()
        self.buffers = self.rank.scheduler.disagg_metadata_buffers
        self.token = token_span()
        self.side_stream = SideStream(self.rank.device)
        self.bootstrap_seconds = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self.waiting_seconds = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        self.outcome_cache = _outcome_cache(self.buffers)
        self.register_buffer_to_engine()

    def register_buffer_to_engine(self) -> None:
        """SGLang also calls it after it has taken its memory back."""
        options = self.rank.options
        # Like SGLang's own back ends, but only with a secret that other hosts can have too.
        listen = {"listen": _local_host()} if options.secret.given else {}
        self.agent = start_agent(options, listen | options.agent)
        # The sides compare their weights once for each request, and say more than a cache can.
        self.caches = self.pools.caches(model="")
        self.register_to_bootstrap()

    def deregister_buffer_to_engine(self) -> None:
        """Memory stays allocated while a peer maps it. Peers unmap when the agent closes."""
        self.agent.close()

    def register_to_bootstrap(self) -> None:
        pass

    def state_table(self, state_indices: list[Any], kind: Any) -> Any:
        return np.ravel(state_indices[self.kv_args.state_types.index(kind)])


class PrefillManager(Manager):
    def __init__(self, *arguments: Any) -> None:
        parallel = get_parallel()
        # A launcher may have given each node another port.
        port = parallel.world_group.broadcast_object(get_disagg().disaggregation_bootstrap_port)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(get_serving().host, get_serving().host)
        if parallel.dist_init_addr and parallel.nnodes > 1:
            host = NetworkAddress.parse(parallel.dist_init_addr).resolved().host
        self._server = NetworkAddress(host, port).to_host_port_str()
        super().__init__(*arguments)

    def register_to_bootstrap(self) -> None:
        rank, parallel, page = self.rank, get_parallel(), self.pools.page_size
        chunk = get_schedule().chunked_prefill_size or 0
        wanted = chunk if 0 < chunk < _SEGMENT_TOKENS else _SEGMENT_TOKENS
        self.listing = PrefillRank(
            address=self.agent.address,
            sections=list(self.caches),
            group=rank.group,
            groups=parallel.num_dp_ranks,
            index=rank.index,
            group_size=rank.group_size,
            stages=parallel.pp_size,
            follows_room=parallel.load_balance_method == "follow_bootstrap_room"
            and not envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get(),
            page_size=page,
            segment_tokens=round_up(wanted, page),
            http_port=get_serving().port,
        )
        threading.Thread(target=self._register, name="kvferry-register", daemon=True).start()

    def _register(self) -> None:
        """SGLang may start the server only after all ranks have started."""
        options, warn_at = self.rank.options, time.monotonic() + self.bootstrap_seconds
        while True:
            try:
                secret = options.secret.for_offers
                return directory.register(self._server, self.listing, secret, options.timeout)
            except OSError as error:
                if time.monotonic() > warn_at:
                    logger.warning("kvferry cannot list this rank at %s: %s", self._server, error)
                    warn_at += self.bootstrap_seconds
                time.sleep(0.1)


class _OneGroup(dict[str, Any]):
    """Tells SGLang that every prefill engine is known, so that it leaves the search to kvferry."""

    def get(self, *_: Any) -> Any:
        return SimpleNamespace(dp_size=1)


class DecodeManager(Manager):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.prefill_info_table = _OneGroup()
        self._directories: dict[str, Future[PrefillGroups]] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "kvferry-directory")

    def find_prefill(
        self, server: str, outdated: Future[PrefillGroups] | None = None
    ) -> Future[PrefillGroups]:
        """Reads the engine's directory again if the last copy is `outdated`, or has failed."""
        known = self._directories.get(server)
        if known is None or known is outdated or _has_failed(known):
            self._directories = {s: f for s, f in self._directories.items() if not _has_failed(f)}
            options = self.rank.options
            known = self._directories[server] = self._threads.submit(
                directory.fetch, server, options.secret.for_offers, options.timeout
            )
        return known

    def submit_prefill_recompute(self, kv_receiver: Any, payload: dict[str, Any]) -> None:
        """Asks prefill to compute a retracted request again."""
        if self.rank.index == 0:
            url, payload = kv_receiver.recompute_request(payload)
            arguments = (kv_receiver, url, payload)
            threading.Thread(target=self._recompute, args=arguments, daemon=True).start()

    def _recompute(self, receiver: Any, url: str, payload: dict[str, Any]) -> None:
        try:
            requests.post(url, json=payload, timeout=self.waiting_seconds).raise_for_status()
        except OSError as error:
            receiver.note_recompute_failure(error)


def _has_failed(future: Future[Any]) -> bool:
    return future.done() and future.exception() is not None


def _local_host() -> str:
    host = get_local_ip_auto()
    return f"[{host}]" if ":" in host else str(host)


def create_manager(args: Any, mode: Any, *more: Any) -> Manager:
    kind = PrefillManager if mode == DisaggregationMode.PREFILL else DecodeManager
    return kind(args, mode, *more)
