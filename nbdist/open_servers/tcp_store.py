"""torch's TCPStore, kept open for plain scripts that are run again and again.

A bare TCPStore cannot say who connected, and keeps its keys for ever: a script's second run
reads the first run's Gloo addresses, and hangs. So the scripts reach it through a relay, which
notes who comes and goes, and gives each run a TCPStore of its own.

A run is over once a member of its process group leaves. Those still connected keep their store,
since they may be finishing, or stuck; whoever connects next starts a new run.
"""

import re
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from nbdist.machine.addresses import LOOPBACK
from nbdist.machine.torch_build import require_torch
from nbdist.machine.torch_versions import needs_libuv
from nbdist.open_servers.ports import choose_addresses, describe_reach, listen

STORE_PORT = 12355
_LINES_KEPT = 20
# torch.distributed files a process group's keys under its device.
_GROUP_KEY = re.compile(rb"/(cpu|cuda)/")


class _Run:
    """One TCPStore server on loopback, which lives as long as this object."""

    def __init__(self, number: int) -> None:
        import torch
        from torch.distributed import TCPStore

        self.number = number
        # Left to itself, the server would listen on every address.
        listener = socket.create_server((LOOPBACK, 0), backlog=128)
        self.port: int = listener.getsockname()[1]
        self._server = TCPStore(
            LOOPBACK,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=needs_libuv(torch.__version__),
        )


class OpenStore:
    """Listens until `close`. `on_line` is told, on any thread, who comes and goes."""

    def __init__(
        self,
        address: str | None = None,
        port: int = STORE_PORT,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        require_torch()
        listen_on, self.addresses = choose_addresses(address)
        self.port = port
        self.on_line = on_line
        self._listener = listen(listen_on, port)
        self._lock = threading.Lock()
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._visits: dict[socket.socket, threading.Thread] = {}
        self._closing = threading.Event()
        self._run = _Run(1)
        self._doorman = threading.Thread(target=self._accept, name="nbdist-store", daemon=True)
        self._doorman.start()

    def describe(self) -> str:
        address = self.addresses[0]
        return "\n".join(
            [
                f"A TCPStore is listening on {address}:{self.port}.",
                *describe_reach(self.addresses),
                "In the script on each PC:",
                f'  store = dist.TCPStore("{address}", {self.port}, world_size, '
                "is_master=False, use_libuv=False)",
                '  dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)',
            ]
        )

    def recent_lines(self) -> list[str]:
        """The latest comings and goings, oldest first."""
        with self._lock:
            return list(self._lines)

    def close(self) -> None:
        self._closing.set()
        self._doorman.join()
        self._listener.close()
        with self._lock:
            visits = dict(self._visits)
        for client, visit in visits.items():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            visit.join()
        with suppress(AttributeError):
            del self._run

    def _accept(self) -> None:
        self._listener.settimeout(0.1)
        while not self._closing.is_set():
            try:
                client, (address, _) = self._listener.accept()
            except TimeoutError:
                continue
            except OSError:  # The caller hung up first, or this process is out of descriptors.
                self._closing.wait(0.1)
                continue
            visit = threading.Thread(target=self._host, args=(client, address), daemon=True)
            with self._lock:
                self._visits[client] = visit
            visit.start()

    def _host(self, client: socket.socket, address: str) -> None:
        with self._lock:
            run = self._run
        self._note(f"{address} connected to run {run.number}")
        was_in_group = _relay(client, run.port)
        with self._lock:
            ends_run = was_in_group and not self._closing.is_set() and run is self._run
            if ends_run:
                self._run = _Run(run.number + 1)
        ending = f"; whoever connects next starts run {run.number + 1}" if ends_run else ""
        self._note(f"{address} left run {run.number}{ending}")
        with self._lock:
            del self._visits[client]

    def _note(self, event: str) -> None:
        line = f"{time.strftime('%H:%M:%S')}  {event}"
        with self._lock:
            self._lines.append(line)
        self.on_line(line)


def _relay(client: socket.socket, port: int) -> bool:
    """Pass bytes both ways until either side hangs up. Tells whether the client formed a group."""
    was_in_group = False
    tail = b""  # A key may straddle two reads.
    with (
        suppress(OSError),
        client,
        socket.create_connection((LOOPBACK, port)) as server,
        selectors.DefaultSelector() as selector,
    ):
        for end, other_end in ((client, server), (server, client)):
            selector.register(end, selectors.EVENT_READ, (end, other_end))
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        while True:
            ready, _ = selector.select()[0]
            source, target = ready.data
            data = source.recv(1 << 16)
            if not data:
                break
            target.sendall(data)
            if source is client and not was_in_group:
                was_in_group = bool(_GROUP_KEY.search(tail + data))
                tail = (tail + data)[-8:]
    return was_in_group


def serve(address: str | None, port: int) -> int:
    """`nbdist store`: runs until Ctrl+C."""
    # One write per line, or lines from two threads could mix.
    store = OpenStore(address, port, lambda line: print(f"{line}\n", end="", flush=True))
    try:
        print(f"{store.describe()}\nPress Ctrl+C to stop.", flush=True)
        while True:
            time.sleep(3600)  # On Windows, Ctrl+C ends a sleep, but not a wait for a thread.
    except KeyboardInterrupt:
        return 0
    finally:
        store.close()
