"""The magics that make the notebook a meeting point for plain scripts."""

import argparse
import atexit
import threading
from typing import TYPE_CHECKING

from IPython.core.magic import line_magic, magics_class

from nbdist.errors import NbdistError
from nbdist.frontend.arguments import flag, magic_parser, parse_line, split_line, switch
from nbdist.machine.addresses import interface_address
from nbdist.notebook.state import NotebookMagics
from nbdist.options import port_number
from nbdist.output.merge import Bundle

if TYPE_CHECKING:  # Imported on first use, to keep %load_ext quick.
    from nbdist.open_servers.etcd import Etcd
    from nbdist.open_servers.tcp_store import OpenStore

_MOST_NODES = 256
_FLAGS = flag("--address"), flag("--port", type=port_number), switch("--stop")


@magics_class
class ServingMagics(NotebookMagics):
    _store: "OpenStore | None" = None
    _etcd: "Etcd | None" = None

    @line_magic
    def dist_store(self, line: str) -> None:
        """Open a TCPStore for plain scripts, and list who connects. Anyone on the LAN can.

        --address IP  the one address to listen on and to show
        --port P      12355 by default
        --stop        close it

        Each run of a script starts with an empty store.

        Example::

            %dist_store --port 12355
        """
        from nbdist.open_servers.tcp_store import STORE_PORT, OpenStore

        flags = parse_line("%dist_store", line, *_FLAGS)
        if flags.stop:
            self._stop(self._store, "The store")
            self._store = None
            return
        if self._store is None:
            self._store = OpenStore(flags.address, flags.port or STORE_PORT)
        _check_unchanged(self._store, flags, "%dist_store")
        self.notebook.screen.say(self._store.describe())
        self._list_visitors(self._store)

    @line_magic
    def dist_etcd(self, line: str) -> None:
        """Run etcd for torchrun, and show the command for each PC. Anyone on the LAN can get in.

        --address IP  the one address to listen on and to show
        --port P      2379 by default
        --nnodes N    how many PCs (2)
        --stop        end it; it also ends with this notebook

        It needs etcd 3.4 or 3.5 here. %dist_run runs the same scripts without it.

        Example::

            %dist_etcd --nnodes 3
        """
        from nbdist.open_servers.etcd import ETCD_PORT, Etcd

        parser = magic_parser("%dist_etcd", *_FLAGS, flag("--nnodes", type=int, default=2))
        flags = parser.parse_args(split_line(line))
        if not 1 <= flags.nnodes <= _MOST_NODES:
            parser.error(f"--nnodes must be from 1 to {_MOST_NODES}")
        if flags.stop:
            self._stop(self._etcd, "etcd")
            self._etcd = None
            return
        if self._etcd is not None and not self._etcd.running:
            self._etcd.close()
            self._etcd = None
            self.notebook.screen.say("etcd had ended, so it is started afresh.")
        if self._etcd is None:
            self._etcd = Etcd(flags.address, flags.port or ETCD_PORT)
            atexit.register(self._etcd.close)
        _check_unchanged(self._etcd, flags, "%dist_etcd")
        self.notebook.screen.say(self._etcd.describe(flags.nnodes))

    def _stop(self, server: "OpenStore | Etcd | None", name: str) -> None:
        if server is not None:
            server.close()
        self.notebook.screen.say(f"{name} {'is stopped' if server else 'was not running'}.")

    def _list_visitors(self, store: "OpenStore") -> None:
        panel, drawing = self.notebook.screen.panel(), threading.Lock()

        def draw(_: str = "") -> None:
            with drawing:
                lines = store.recent_lines() or ["Nobody has connected yet."]
                panel.show(Bundle.of_text("\n".join(lines)))

        draw()  # Only this thread can add a display to the cell; others can then update it.
        store.on_line = draw
        draw()


def _check_unchanged(server: "OpenStore | Etcd", flags: argparse.Namespace, magic: str) -> None:
    other_address = flags.address and [interface_address(flags.address)] != server.addresses
    if other_address or flags.port not in (None, server.port):
        raise NbdistError(
            f"It is already listening on {server.addresses[0]}:{server.port}: "
            f"to move it, run `{magic} --stop` first."
        )
