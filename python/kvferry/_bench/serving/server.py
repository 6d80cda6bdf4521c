"""Starts and stops one engine, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..._errors import Error

_START_SECONDS = 900
_STOP_SECONDS = 10
_LOG_LINES_SHOWN = 30


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass(frozen=True)
class Server:
    name: str
    arguments: Sequence[str]
    port: int
    process: subprocess.Popen[bytes]
    log: Path

    def url(self, path: str) -> str:
        return f"http://127.0.0.1:{self.port}/{path}"

    def failure(self, cause: str) -> Error:
        lines = self.log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return Error("\n".join([f"the engine '{self.name}' {cause}. Its log ends with:", *lines]))

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
                return
            if time.monotonic() > deadline:
                raise self.failure(f"did not start in {_START_SECONDS} s")
            time.sleep(0.2)
        raise self.failure(f"ended with status {self.process.returncode}")


@contextmanager
def started(
    name: str, port: int, arguments: Sequence[str], settings: Mapping[str, str], logs: Path
) -> Iterator[Server]:
    """Yields at once, so that several engines start side by side."""
    command = [sys.executable, *arguments]
    environment = {**os.environ, **settings, "GLOO_SOCKET_IFNAME": "lo"}
    log = logs / f"{name}-{port}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        yield Server(name, arguments, port, process, log)
    finally:
        # Some connectors leave files in /dev/shm unless the engine may end in order.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
