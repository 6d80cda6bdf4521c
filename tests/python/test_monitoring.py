"""An agent's metrics and log."""

import logging
import threading

import pytest
from oracle import Rank
from prometheus_client import parser
from support import eventually

import kvferry as kv


def test_metrics_count_what_happened(sender, receiver):
    source, destination = Rank().fill(), Rank()
    sender.send("good", source.span)
    good = receiver.receive("good", destination.span, sender.address)
    good.wait(30)
    with pytest.raises(kv.Timeout):
        receiver.receive("never", destination.span, sender.address).wait(0.01)
    receiver.receive("open", destination.span, sender.address)

    families = list(parser.text_string_to_metric_families(receiver.metrics()))
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["agent"] for sample in samples} == {receiver.address}

    def values(name, **labels):
        wanted = f"kvferry_agent_{name}"
        return [s.value for s in samples if s.name == wanted and labels.items() <= s.labels.items()]

    assert values("transfers_total", role="receive", result="ok") == [1]
    assert values("transfers_total", role="receive", result="timeout") == [1]
    assert sum(values("transfers_total")) == 2
    assert values("bytes_total", role="receive", path="staged") == [destination.span.bytes]
    assert values("lane_bytes_total", role="receive", lane="shared_memory") == [good.stats.bytes]
    assert sum(values("lane_bytes_total")) == good.stats.bytes
    assert values("open_transfers") == values("connections") == [1]
    assert values("move_seconds_sum", role="receive") == [pytest.approx(good.stats.move_seconds)]
    buckets = values("move_seconds_bucket", role="receive")
    assert buckets == sorted(buckets) and buckets[-1] == 1


def test_the_log_names_key_and_peer_on_one_line(caplog, sender):
    with caplog.at_level(logging.INFO, "kvferry"), kv.Agent(timeout=0.2) as receiver:
        received = receiver.receive("100%s\n\x85\x9b\u2028\u2029é\xa0", Rank().span, sender.address)
        eventually(received.done)
    own = [r for r in caplog.records if r.getMessage().startswith(f"agent {receiver.address}")]
    assert own[0].getMessage().endswith(f"connecting to {sender.address}")
    escaped = r"\x0a\xc2\x85\xc2\x9b\xe2\x80\xa8\xe2\x80\xa9"
    [warning] = [record.getMessage() for record in own if record.levelno == logging.WARNING]
    assert f"'100%s{escaped}é\xa0' from {sender.address}" in warning


def test_a_handler_that_blocks_holds_up_no_transfer(sender, receiver):
    handler = logging.NullHandler()
    handler.handle = lambda _: gate.acquire() and gate.release()
    gate, logger = threading.Lock(), logging.getLogger("kvferry")
    logger.addHandler(handler)
    try:
        with gate:
            for key in "ab":
                with pytest.raises(kv.Timeout):
                    sender.send(key, Rank().span, ttl=0.005).wait(30)
            sender.send("key", Rank().span)
            receiver.receive("key", Rank().span, sender.address).wait(30)
    finally:
        logger.removeHandler(handler)
