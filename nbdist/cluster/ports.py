"""Which port a notebook takes when its user names none. Its ranks keep dialling that port.

So each port that may have ranks has a record of its notebook, which no other takes while it can
choose. `%dist_shutdown` removes the record.
"""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from nbdist.machine.addresses import is_port_free
from nbdist.machine.folders import config_folder
from nbdist.machine.whole_files import write_whole
from nbdist.protocol.frames import AUTOMATIC_PORTS
from nbdist.protocol.text import escaped

_VERSION = 1


class PortRecord(Struct, frozen=True):
    notebook: str  # What the workers know it by: its path when it first took the port.
    path: str
    kernel: str = ""  # Jupyter keeps this across a restart, even if the notebook was renamed.
    used: float = 0
    version: int = _VERSION


def this_notebook() -> PortRecord:
    """A script, or a notebook whose frontend does not tell its path, goes by its folder."""
    path, kernel = "", ""
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        path = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME", "")
        kernel = shell.config.get("IPKernelApp", {}).get("connection_file", "")
    path = escaped(os.path.abspath(str(path)))
    return PortRecord(path, path, escaped(str(kernel)))


def choices(ours: PortRecord, records: Mapping[int, PortRecord]) -> dict[int, PortRecord]:
    """The best port first, each with the record that it would get."""

    def is_ours(record: PortRecord) -> bool:
        return record.path == ours.path or is_our_kernel(record)

    def is_our_kernel(record: PortRecord) -> bool:
        return bool(ours.kernel) and record.kernel == ours.kernel

    oldest_first = sorted(records, key=lambda port: records[port].used)
    own = [port for port in reversed(oldest_first) if is_ours(records[port])]
    own.sort(key=lambda port: not is_our_kernel(records[port]))
    kept = {port: structs.replace(ours, notebook=records[port].notebook) for port in own}
    unused = [port for port in AUTOMATIC_PORTS if port not in records]
    return kept | {port: ours for port in (*unused, *oldest_first) if port not in kept}


def is_free(port: int) -> bool:
    return is_port_free(port) and is_port_free(port + 1)


def read_records() -> dict[int, PortRecord]:
    records = {}
    for port in AUTOMATIC_PORTS:
        with suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
            records[port] = msgspec.json.decode(_file(port).read_bytes(), type=PortRecord)
    return records


def remember(port: int, record: PortRecord) -> None:
    data = msgspec.json.encode(structs.replace(record, used=time.time()))
    with suppress(OSError):  # The workers still know whose ranks are whose.
        draft = _file(port).with_suffix(f".{os.getpid()}")
        write_whole(_file(port), draft, lambda stream: stream.write(data))


def forget(port: int) -> None:
    with suppress(OSError):
        _file(port).unlink()


def _file(port: int) -> Path:
    return config_folder() / f"port-{port}.json"
