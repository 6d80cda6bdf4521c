"""What keeps arrays and agents alive, and what happens at a fork and at exit."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import Rank
from support import eventually, run_python

import kvferry as kv


def span_of(array):
    return kv.Cache([kv.Plane("k", [array], axes="block dim", replicated=True)]).span([0, 1], 2)


def test_a_span_keeps_its_arrays_alive_and_then_lets_them_go():
    array, destination = np.ones((2, 8)), np.zeros((2, 8))
    alive, span = weakref.ref(array), span_of(array)
    del array
    gc.collect()
    assert alive() is not None
    kv.copy(span, span_of(destination))
    assert destination.all()
    del span
    assert alive() is None


def test_an_offer_keeps_its_arrays_until_the_agents_thread_lets_them_go(sender, receiver):
    array, destination = np.ones((2, 8)), np.zeros((2, 8))
    alive = weakref.ref(array)
    sender.send("key", span_of(array))
    del array
    gc.collect()
    assert alive() is not None
    receiver.receive("key", span_of(destination), sender.address).wait(30)
    assert destination.all()
    eventually(lambda: alive() is None)


def test_a_finished_handle_does_not_keep_the_arrays(sender, receiver):
    array = np.zeros((2, 8))
    alive = weakref.ref(array)
    sender.send("key", span_of(np.ones((2, 8))))
    handle = receiver.receive("key", span_of(array), sender.address)
    del array
    handle.wait(30)
    eventually(lambda: alive() is None)


def test_a_handle_keeps_its_agent_open(receiver):
    agent, destination = kv.Agent(), Rank()
    address, sent = agent.address, agent.send("key", Rank().fill().span)
    del agent
    gc.collect()
    receiver.receive("key", destination.span, address).wait(30)
    sent.wait(30)
    destination.check()


def test_closing_ends_what_is_open_and_refuses_more(sender):
    sent = sender.send("key", Rank().span)
    sender.close()
    assert sent.done() and isinstance(sent.error, kv.Cancelled)
    with pytest.raises(kv.Error, match="closed"):
        sender.send("other", Rank().span).wait(30)


def test_arrays_are_released_while_the_main_thread_is_blocked(sender, receiver):
    def transfer():
        array = np.zeros((2, 8))
        alive = weakref.ref(array)
        sender.send("key", span_of(np.ones((2, 8))))
        handle = receiver.receive("key", span_of(array), sender.address)
        del array
        eventually(lambda: handle.wait(30) or alive() is None)

    with ThreadPoolExecutor() as pool:
        pool.submit(transfer).result()


FORKED_WAIT = """
import os
import kvferry as kv
from oracle import Rank
sent = kv.Agent().send("key", Rank().span)
if os.fork() == 0:
    try:
        sent.wait(0.1)
    except kv.InvalidArgument as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_forked_child_cannot_wait_for_its_parents_work():
    assert "after a fork" in run_python("-c", FORKED_WAIT).stdout


FORKED_AGENT = """
import os
import kvferry as kv
agent = kv.Agent()
if os.fork() == 0:
    kv.Agent()
os.wait()
"""


def test_a_child_forked_while_an_agent_is_open_cannot_make_one():
    assert "forked while an agent was open" in run_python("-c", FORKED_AGENT).stderr


OPEN_AGENTS = """
import threading
import kvferry as kv
from oracle import Rank
a, b = kv.Agent(path="staged"), kv.Agent(path="staged")
a.send("moved", Rank().span)
b.receive("moved", Rank().span, a.address).wait(30)
a.send("never read", Rank().span)
pending = b.receive("never sent", Rank().span, a.address)
"""
WAITING_THREAD = """
def wait():
    while True:
        try:
            pending.wait()
        except kv.Cancelled:
            pass
threading.Thread(target=wait, daemon=True).start()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("raise SystemExit(3)", 3),
        (WAITING_THREAD, 0),
    ],
    ids=["return", "exit", "daemon thread"],
)
def test_a_process_with_open_agents_exits_cleanly(ending, status):
    result = run_python("-c", OPEN_AGENTS + ending)
    assert (result.returncode, result.stdout, result.stderr) == (status, "", "")
