"""Agents and handles within one process."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from oracle import HND, Layout, LogicalPlane, Rank
from store_support import process
from support import eventually

import kvferry as kv


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_a_receive_may_come_before_its_send(path):
    source, destination = Rank().fill(), Rank(Layout(order=HND, block_rows=5))
    with kv.Agent(path=path) as sender, kv.Agent(path=path) as receiver:
        received = receiver.receive("key", destination.span, sender.address)
        assert not received.done() and received.error is None and received.stats.bytes == 0
        sent = sender.send("key", source.span)
        received.wait(30)
        sent.wait(30)
    destination.check()
    assert received.done() and received.error is None
    assert (received.stats.path, received.stats.bytes) == (path, destination.span.bytes)


def test_wait_releases_the_gil(sender, receiver):
    source, destination = Rank().fill(), Rank()
    received = receiver.receive("key", destination.span, sender.address)
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and sender.send("key", source.span))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread now runs only if this one lets it.
    try:
        thread.start()
        go.set()
        received.wait(20)
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    destination.check()


def test_an_interrupted_wait_cancels_and_drains(sender, receiver):
    destination = Rank()
    received = receiver.receive("key", destination.span, sender.address)
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            received.wait()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert received.done() and isinstance(received.error, kv.Cancelled)
    destination.check_untouched()


@pytest.mark.parametrize("timeout", [0.05, 0, -1])
def test_after_an_expired_wait_the_blocks_are_the_callers(sender, receiver, timeout):
    destination = Rank()
    received = receiver.receive("key", destination.span, sender.address)
    with pytest.raises(kv.Timeout) as caught:
        received.wait(timeout)
    assert isinstance(caught.value, TimeoutError)
    assert received.done() and isinstance(received.error, kv.Timeout)
    sender.send("key", Rank().fill().span)
    sender.send("later", Rank().span)
    receiver.receive("later", Rank().span, sender.address).wait(30)
    destination.check_untouched()


def test_a_key_that_is_never_sent_times_out_by_itself(sender):
    with kv.Agent(timeout=0.3) as receiver:
        received = receiver.receive("absent", Rank().span, sender.address)
        eventually(received.done)
    assert isinstance(received.error, kv.Timeout)
    assert "absent" in str(received.error) and sender.address in str(received.error)


def test_a_receive_may_wait_longer_for_the_send(sender):
    source, destination = Rank().fill(), Rank()
    with kv.Agent(timeout=0.3) as receiver:
        patient = receiver.receive("late", destination.span, sender.address, wait_for_send=600)
        brief = receiver.receive("absent", Rank().span, sender.address, wait_for_send=1)
        eventually(brief.done)
        assert "did not send this key within 1 s" in str(brief.error) and not patient.done()
        sender.send("late", source.span)
        patient.wait(30)
    destination.check()


def test_cancel_ends_a_send(sender):
    sent = sender.send("key", Rank().span)
    sent.cancel()
    with pytest.raises(kv.Cancelled):
        sent.wait(30)


def test_decline_counts_as_one_receiver(sender, receiver):
    destination = Rank()
    sent = sender.send("key", Rank().fill().span)
    receiver.receive("key", destination.span, sender.address, receivers=2).wait(30)
    assert not sent.done()
    with kv.Agent() as other:
        other.decline("key", sender.address, receivers=2)
        sent.wait(30)
    destination.check()


def test_an_agent_counts_as_one_receiver_however_often_it_asks(sender, receiver):
    sent = sender.send("key", Rank().span)
    receiver.receive("key", Rank().span, sender.address, receivers=2).wait(30)
    receiver.decline("key", sender.address, receivers=2)
    with pytest.raises(kv.Mismatch, match="already"):
        receiver.receive("key", Rank().span, sender.address, receivers=2).wait(30)
    with kv.Agent() as other:
        other.receive("key", Rank().span, sender.address, receivers=2).wait(30)
    sent.wait(30)


def test_an_expired_offer_cannot_be_read(sender, receiver):
    destination = Rank()
    sent = sender.send("key", Rank().fill().span, ttl=0.05)
    eventually(sent.done)
    assert isinstance(sent.error, kv.Timeout)
    with pytest.raises(kv.Error, match="expired"):
        receiver.receive("key", destination.span, sender.address).wait(30)
    destination.check_untouched()


def test_a_key_is_used_once(sender):
    first = sender.send("key", Rank().span)
    with pytest.raises(kv.InvalidArgument, match="key"):
        sender.send("key", Rank().span).wait(30)
    assert not first.done()


def test_only_the_same_secret_is_served():
    destination = Rank()
    with kv.Agent(secret="sesame") as sender:
        sender.send("key", Rank().fill().span)
        for secret in (None, "barley"):
            with (
                kv.Agent(secret=secret) as other,
                pytest.raises(kv.Error, match="secret") as caught,
            ):
                other.receive("key", destination.span, sender.address).wait(30)
            assert "sesame" not in str(caught.value)
            destination.check_untouched()
        with kv.Agent(secret="sesame") as receiver:
            receiver.receive("key", destination.span, sender.address).wait(30)
    destination.check()


def test_sides_that_disagree_fail_before_a_byte_moves(sender, receiver):
    destination = Rank(Layout((LogicalPlane("k", dtype="int32"),)))
    sender.send("key", Rank().fill().span)
    with pytest.raises(kv.Mismatch, match=r"'k'.*int16.*int32"):
        receiver.receive("key", destination.span, sender.address).wait(30)
    destination.check_untouched()


def test_threads_share_agents():
    def move(request):
        destination = Rank(Layout(order=HND, seed=request))
        sent = sender.send(f"ключ {request}", Rank().fill(request).span)
        receiver.receive(f"ключ {request}", destination.span, sender.address).wait(30)
        sent.wait(30)
        destination.check(request)

    with kv.Agent(path="staged") as sender, kv.Agent(path="staged") as receiver:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(move, range(24)))
        eventually(lambda: receiver.stats.arena_bytes_in_use == 0)


def test_meta_of_the_largest_size_arrives_whole(sender, receiver):
    meta = bytes(range(256)) * 256
    sender.send("key", Rank().span, meta=memoryview(meta))
    received = receiver.receive("key", Rank().span, sender.address)
    received.wait(30)
    assert received.meta == meta


def test_a_refused_ready_loses_nothing(sender, receiver):
    source, destination = Rank().fill(), Rank()
    sent = sender.send("key", source.span, ready=False)
    received = receiver.receive("key", destination.span, sender.address)
    sent.ready(tokens=10)
    with pytest.raises(kv.InvalidArgument, match="layer 0 is ready only up to 10"):
        sent.ready(tokens=range(11, 100))
    with pytest.raises(kv.InvalidArgument, match="ready"):
        received.ready()
    sent.ready(tokens=range(10, 100))
    received.wait(30)
    destination.check()


def test_one_transfer_over_the_limit_is_refused_at_once(sender):
    span = Rank().span
    handles = [sender.send(str(number), span) for number in range(16_384)]
    with pytest.raises(kv.InvalidArgument, match="16384 sends open"):
        sender.send("more", span)
    with pytest.raises(kv.Timeout):
        handles[0].wait(0)
    assert not sender.send("more", span).done()


def test_a_renewed_offer_outlasts_its_ttl_and_a_recall():
    source, destination = Rank(Layout()).fill(1), Rank(Layout(seed=1))
    with kv.Agent() as prefill, kv.Agent() as decode:
        unwanted = prefill.send("unwanted", source.span)
        wanted = prefill.send("wanted", source.span, ttl=1, max_ttl=60)
        for _ in range(15):
            decode.renew("wanted", prefill.address)
            time.sleep(0.1)
        for key in ("unwanted", "wanted"):
            prefill.recall(key)
        with pytest.raises(kv.Cancelled, match="recalled"):
            unwanted.wait(30)
        decode.receive("wanted", destination.span, prefill.address).wait(30)
        wanted.wait(30)
    destination.check(1)


OTHER_USER = """
import os, sys
import kvferry as kv
from oracle import Rank
kv.Agent().close()  # Libraries may be where only the first user can read them.
span = Rank().span
os.setuid(65534)
with kv.Agent(secret=sys.argv[2] or None) as agent:
    received = agent.receive("key", span, sys.argv[1])
    try:
        received.wait(30)
    finally:
        print(type(received.error).__name__)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize(("secret", "result"), [("", "Mismatch"), ("shared", "NoneType")])
def test_another_user_of_the_host_needs_a_secret(secret, result):
    with kv.Agent(secret=secret or None) as agent:
        agent.send("key", Rank().fill().span)
        with process("-c", OTHER_USER, agent.address, secret) as other:
            assert other.stdout.readline().strip() == result
