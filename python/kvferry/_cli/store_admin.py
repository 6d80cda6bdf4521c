"""`kvferry status` and `kvferry purge`: look at a served store, and remove a model from it."""

import json
from dataclasses import asdict

from .._errors import Error, InvalidArgument
from .._store import Store
from .._store_stats import StoreStats
from . import console

_TIMEOUT_SECONDS = 10
_PURGE_TIMEOUT_SECONDS = 1200  # Erasing millions of files takes minutes.


def _tier_rows(stats: StoreStats) -> list[list[str]]:
    size = console.size
    rows = [["host", f"{size(stats.host_bytes_in_use)} of {size(stats.host_bytes)}", ""]]
    if stats.disk_bytes:
        use = f"{size(stats.disk_bytes_in_use)} of {size(stats.disk_bytes)}"
        rows.append(["disk", use, f"{stats.unsaved_pages:,} pages not saved"])
    if stats.has_cluster:
        moved = f"{size(stats.cluster_sent_bytes)} sent, {size(stats.cluster_received_bytes)} read"
        state = "up" if stats.cluster_up else "down"
        rows.append(["cluster", moved, f"{state}; {stats.unshared_pages:,} pages not shared"])
    return rows


def status(address: str, as_json: bool) -> None:
    with Store.connect(address, timeout=_TIMEOUT_SECONDS) as store:
        stats, usage, page_tokens = store.stats, store.usage(), store.page_tokens
    if as_json:
        models = [asdict(model) for model in usage]
        print(json.dumps({"page_tokens": page_tokens, "stats": asdict(stats), "models": models}))
        return
    title = f"pages of {page_tokens} tokens; clients: {stats.clients - 1}"
    if stats.lookup_tokens:
        title += f"; tokens hit: {stats.hit_tokens / stats.lookup_tokens:.1%}"
    console.print_table(title, ["tier", "use", "state"], _tier_rows(stats))
    rows = [
        [
            model.model if model.model.isprintable() else ascii(model.model),
            f"{model.host_pages:,}",
            console.size(model.host_bytes),
            f"{model.disk_pages:,}",
            console.size(model.disk_bytes),
        ]
        for model in usage
    ]
    if rows:
        console.print_table("models", ["model", "host pages", "host", "disk pages", "disk"], rows)


def purge(address: str, model: str) -> None:
    with Store.connect(address, timeout=_PURGE_TIMEOUT_SECONDS) as store:
        held = next((each for each in store.usage() if each.model == model), None)
        has_cluster = store.stats.has_cluster
        if held is None and not has_cluster:
            raise InvalidArgument(
                f"the store has no page of the model {model!r}; `kvferry status` lists its models"
            )
        if not store.purge(model):
            raise Error(
                "no lookup on this host finds the pages any more, but the cluster or the disk has "
                "not removed them yet; the server goes on with that for as long as it runs"
            )
    removed = f"this host had no page of {model!r}"
    if held is not None:
        removed = f"removed {held.host_pages:,} pages in memory and {held.disk_pages:,} on disk"
    console.plain().print(removed + ("; removed any in the cluster" if has_cluster else ""))
