"""Several hosts and a Mooncake master on one machine, for measurements and tests.

Each is a network namespace on one bridge. No real network can thus reach Mooncake's ports.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from .._errors import Error

_MASTER_ADDRESS = "192.0.2.254"
_MASTER_PORT = 50051
MAX_HOSTS = 64
_PROGRAMS = ("ip", "unshare", "nsenter", "setpriv")
_LOG_LINES_SHOWN = 10

Process = subprocess.Popen[str]


class NoNamespaces(Error):
    """This machine, or this container, does not allow them."""


class Host:
    """One network namespace."""

    def __init__(self, address: str, folder: Path, stack: ExitStack, parent: "Host | None") -> None:
        self.address, self._stack = address, stack
        self.socket = folder / f"{address}.sock"
        self.log = folder / f"{address}.log"
        # Without root, all hosts belong to one user namespace, which the first of them makes.
        needs_user = os.geteuid() != 0
        self._entry: list[str] = [] if parent is None else parent._entry
        own_user = ["--map-root-user"] if needs_user and parent is None else []
        holder = self.start("unshare", "--net", *own_user, "sh", "-c", "echo; exec sleep infinity")
        if not _first_line(holder):
            raise NoNamespaces(f"network namespaces cannot be made here: {self._log_end()}")
        self.pid = holder.pid
        user = ["--user", "--preserve-credentials"] if needs_user else []
        self._entry = ["nsenter", f"--target={holder.pid}", "--net", *user]
        self.run("ip", "link", "set", "lo", "up")

    def command(self, *words: object) -> list[str]:
        """A command line that runs on this host, and dies with the thread that starts it."""
        return [*self._entry, "setpriv", "--pdeathsig=KILL", *map(str, words)]

    def start(self, *words: object) -> Process:
        """The process is killed when the fleet closes."""
        with self.log.open("a") as log:
            process = subprocess.Popen(
                self.command(*words), stdout=subprocess.PIPE, stderr=log, text=True
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, *words: object) -> str:
        done = subprocess.run(self.command(*words), capture_output=True, text=True, check=False)
        if done.returncode:
            raise Error(f"{words[0]} has failed in a network namespace: {done.stderr.strip()}")
        return done.stdout

    def serve(self, *options: object) -> Process:
        """Starts `kvferry serve` at `socket` as a member of the cluster, and waits for it."""
        cluster = ["--cluster", f"mooncake://{LocalFleet.master}", "--cluster-host", self.address]
        server = self.start(
            sys.executable, "-m", "kvferry", "serve", self.socket, *cluster, *options
        )
        self.await_serving(server)
        return server

    def await_serving(self, server: Process) -> None:
        if not _first_line(server):
            raise Error(f"a host's store did not start: {self._log_end()}")

    def _log_end(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])


def _first_line(process: Process) -> str:
    assert process.stdout is not None
    return process.stdout.readline()


class LocalFleet(ExitStack):
    """Closing it kills all that was started on its hosts. Each host's link is named `cable`."""

    master = f"{_MASTER_ADDRESS}:{_MASTER_PORT}"

    def __init__(self, hosts: int) -> None:
        super().__init__()
        package = find_spec("mooncake")
        if package is None or package.origin is None:
            raise Error("a cluster needs Mooncake, from `pip install 'kvferry[cluster]'`")
        self._master_program = Path(package.origin).with_name("mooncake_master")
        if missing := [name for name in _PROGRAMS if shutil.which(name) is None]:
            raise NoNamespaces(f"network namespaces cannot be made here without '{missing[0]}'")
        with ExitStack() as on_failure:
            on_failure.push(self)
            folder = Path(self.enter_context(TemporaryDirectory(prefix="kvferry-fleet-")))
            self.hub = Host(_MASTER_ADDRESS, folder, self, None)
            self.hub.run("ip", "link", "add", "switch", "type", "bridge")
            _bring_up(self.hub, "switch")
            self.hosts = [Host(f"192.0.2.{n + 1}", folder, self, self.hub) for n in range(hosts)]
            for host in self.hosts:
                self._plug_in(host)
            on_failure.pop_all()

    def start_master(self, options: Sequence[str] = ()) -> Process:
        return self.hub.start(self._master_program, f"--rpc_port={_MASTER_PORT}", *options)

    @staticmethod
    def port_of(host: Host) -> str:
        """The name of the hub's end of the host's cable."""
        return f"port{host.address.rpartition('.')[2]}"

    def _plug_in(self, host: Host) -> None:
        port = self.port_of(host)
        self.hub.run("ip", "link", "add", port, "type", "veth", "peer", "cable", "netns", host.pid)
        self.hub.run("ip", "link", "set", port, "master", "switch", "up")
        _bring_up(host, "cable")


def _bring_up(host: Host, link: str) -> None:
    host.run("ip", "address", "add", f"{host.address}/24", "dev", link)
    host.run("ip", "link", "set", link, "up")
