"""`kv.Completions` and `await`: learning that work is done without polling each handle."""

import asyncio
import gc
import select
import threading
from pathlib import Path

import pytest
from oracle import HND, Layout, Rank

import kvferry as kv


def readable(completions):
    return bool(select.select([completions], [], [], 0)[0])


def test_each_handle_is_collected_once_in_the_order_of_ending(sender):
    span, completions = Rank().span, kv.Completions()
    handles = {key: sender.send(key, span) for key in "abc"}
    for key, handle in handles.items():
        completions.add(handle, key)
    assert completions.collect(0.01) == [] and not readable(completions)
    for key in "ca":
        handles[key].cancel()
        with pytest.raises(kv.Cancelled):
            handles[key].wait()
    assert readable(completions) and len(completions) == 3
    assert completions.collect() == [(key, handles[key]) for key in "ca"]
    assert not readable(completions) and len(completions) == 1
    threading.Timer(0.05, handles["b"].cancel).start()
    assert completions.collect(None) == [("b", handles["b"])]


def test_a_handle_that_is_done_already(sender):
    completions, handle = kv.Completions(), sender.send("key", Rank().span)
    sender.close()
    completions.add(handle)
    assert completions.collect() == [(None, handle)]


def test_await_lets_other_tasks_run(sender, receiver):
    source, destination = Rank().fill(), Rank(Layout(order=HND))

    async def prefill():
        await asyncio.sleep(0.01)
        await sender.send("key", source.span)

    async def main():
        await asyncio.gather(receiver.receive("key", destination.span, sender.address), prefill())

    asyncio.run(main())
    destination.check()


def test_two_tasks_may_wait_for_one_handle(sender, receiver):
    received = receiver.receive("key", Rank().span, sender.address)

    async def main():
        tasks = [asyncio.ensure_future(received) for _ in range(2)]
        await asyncio.sleep(0.01)
        await sender.send("key", Rank().fill().span)
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [None, None] and received.error is None


def test_await_raises_the_error(sender):
    async def main():
        await sender.send("key", Rank().span, ttl=0.01)

    with pytest.raises(kv.Timeout, match="'key'"):
        asyncio.run(main())


@pytest.mark.parametrize("timeout", [0.02, 0])
def test_a_cancelled_task_leaves_the_blocks_free(sender, receiver, timeout):
    received = receiver.receive("key", Rank().span, sender.address)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(received, timeout)
        assert isinstance(received.error, kv.Cancelled)

    asyncio.run(main())


def test_event_loops_leave_no_descriptors(sender):
    async def main(key):
        with pytest.raises(kv.Timeout):
            await sender.send(key, Rank().span, ttl=0.005)

    def descriptors_after(keys):
        for key in keys:
            asyncio.run(main(key))
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir()))

    assert descriptors_after("a") == descriptors_after("bcdef")
