"""A TCP relay on loopback, which records what passes to and from an agent, and can damage it."""

import socket
import threading
from contextlib import suppress


def endpoint(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


class Relay:
    """Give receivers `address` in place of the agent's."""

    def __init__(self, target):
        self._target = endpoint(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self._listener.getsockname())
        self.connections = []
        """For each connection, the bytes to the agent and the bytes from it."""
        self.flip_at = None
        """Flips a bit, once, when a connection has brought this many bytes from the agent."""
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, agent = self._listener.accept()[0], socket.create_connection(self._target)
                self.connections.append(seen := (bytearray(), bytearray()))
                for way in ((client, agent, seen[0], False), (agent, client, seen[1], True)):
                    threading.Thread(target=self._forward, args=way, daemon=True).start()

    def _forward(self, source, target, seen, may_flip):
        with suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                at = self.flip_at
                if may_flip and at is not None and len(seen) <= at < len(seen) + len(data):
                    self.flip_at = None
                    data[at - len(seen)] ^= 1
                seen += data
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
