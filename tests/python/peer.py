"""A rank and its agent in a process of their own."""

import ipaddress
import multiprocessing
import os
import textwrap
from contextlib import suppress
from pathlib import Path

from oracle import Rank
from support import eventually, resume, suspend

import kvferry as kv


class PeerWorker:
    """Runs in the child process. `Peer` calls its methods by name."""

    def __init__(self):
        self.agent = self.rank = None
        self.handles = {}

    def open(self, **options):
        if self.agent is not None:
            self.agent.close()
        self.agent = kv.Agent(**options)
        return self.agent.address

    def close(self):
        if self.agent is not None:
            self.agent.close()
        self.agent = self.rank = None
        self.handles.clear()

    def new_cache(self, layout, memory="numpy", request=None):
        """Replaces the cache with a new one, which holds `request` or only filler."""
        self.rank = None
        self.rank = Rank(layout, memory)
        if request is not None:
            self.rank.fill(request)

    def send(self, key, **options):
        self.handles[key] = self.agent.send(key, self.rank.span, **options)

    def receive(self, key, sources, **options):
        self.handles[key] = self.agent.receive(key, self.rank.span, sources, **options)

    def ready(self, key, **options):
        self.handles[key].ready(**options)

    def cancel(self, key):
        self.handles[key].cancel()

    def meta(self, key):
        self.handles[key].wait(60)
        return self.handles[key].meta

    def stats(self):
        return self.agent.stats

    def listening(self):
        """The address and port of each TCP socket on which this process listens."""
        own = {link.resolve().name for link in Path("/proc/self/fd").iterdir()}
        found = []
        for table in Path("/proc/self/net").glob("tcp*"):
            for row in map(str.split, table.read_text().splitlines()[1:]):
                if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                    words, port = row[1].split(":")
                    packed = b"".join(bytes.fromhex(w)[::-1] for w in textwrap.wrap(words, 8))
                    found.append((ipaddress.ip_address(packed), int(port, 16)))
        return found

    def fill(self, request):
        self.rank.fill(request)

    def await_first_layer(self):
        def arrived():
            assert not (errors := [h.error for h in self.handles.values() if h.error]), errors
            return not self.rank.differences(only=lambda _, layer: layer == 0)

        eventually(arrived)

    def wait(self, key):
        handle = self.handles.pop(key)
        handle.wait(60)
        return handle.stats

    def check(self, request=0):
        self.rank.check(request)

    def run(self, function, *arguments):
        return function(self, *arguments)


def _serve(pipe, environment):
    os.environ.update(environment)
    worker = PeerWorker()
    with suppress(EOFError):
        while True:
            method, arguments, options = pipe.recv()
            try:
                pipe.send((getattr(worker, method)(*arguments, **options), None))
            except Exception as error:
                pipe.send((None, error))


class Peer:
    """A proxy for a `PeerWorker` in a new process. Exceptions are re-raised in the caller."""

    def __init__(self, start_method="spawn", **environment):
        context = multiprocessing.get_context(start_method)
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, environment), daemon=True)
        self.process.start()
        theirs.close()

    def __getattr__(self, method):
        getattr(PeerWorker, method)

        def call(*arguments, **options):
            self._pipe.send((method, arguments, options))
            return self.finish()

        return call

    def start(self, function, *arguments):
        """Starts `run` without waiting; `finish` returns its result."""
        self._pipe.send(("run", (function, *arguments), {}))

    def finish(self):
        result, error = self._pipe.recv()
        if error is not None:
            raise error
        return result

    def stop(self):
        suspend(self.process.pid)

    def resume(self):
        resume(self.process.pid)

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
