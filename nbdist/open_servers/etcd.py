"""The real etcd, as the meeting point of torchrun's `etcd` rendezvous."""

import http.client
import os
import platform
import re
import secrets
import shutil
import subprocess
import time
from contextlib import closing

from nbdist.errors import NbdistError
from nbdist.machine.addresses import LOOPBACK, free_port
from nbdist.machine.folders import log_folder
from nbdist.machine.processes import ProcessTree
from nbdist.open_servers.ports import EVERY_ADDRESS, choose_addresses, describe_reach, listen

ETCD_PORT = 2379
_FIRST_WITHOUT_V2 = (3, 6)
_START_SECONDS = 30


class Etcd:
    """Ready from construction until `close`, or until this process ends, however it ends."""

    def __init__(self, address: str | None = None, port: int = ETCD_PORT) -> None:
        listen_on, self.addresses = choose_addresses(address)
        self.port = port
        program, self.version = _find_etcd()
        # Otherwise another etcd on that port could answer in place of ours.
        listen(listen_on, port).close()
        # A fixed name: a killed notebook leaves its data behind, and the next start clears it.
        self._data = log_folder() / f"etcd-{listen_on}-{port}-data"
        self._log = log_folder() / f"etcd-{listen_on}-{port}.log"
        shutil.rmtree(self._data, ignore_errors=True)
        peers = f"http://{LOOPBACK}:{free_port(LOOPBACK)}"  # Required, though it has no peers.
        command = [
            program,
            "--enable-v2",
            f"--data-dir={self._data}",
            f"--listen-client-urls=http://{listen_on}:{port}",
            f"--advertise-client-urls=http://{self.addresses[0]}:{port}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ]
        with self._log.open("wb") as log:
            self._tree = ProcessTree(command, stdout=log, stderr=log, env=_environment())
        try:
            self._wait_until_ready(LOOPBACK if listen_on == EVERY_ADDRESS else listen_on)
        except BaseException:
            self.close()
            raise

    @property
    def running(self) -> bool:
        return self._tree.process.poll() is None

    def describe(self, nodes: int = 2) -> str:
        """What to type on the PCs. Each call names a new job."""
        endpoint = f"{self.addresses[0]}:{self.port}"
        job = f"job-{secrets.token_hex(3)}"
        commands = [
            f"  torchrun --nnodes={nodes} --node_rank={node} --nproc_per_node=1 "
            f"--rdzv_backend=etcd --rdzv_endpoint={endpoint} --rdzv_id={job} "
            f"--local-addr PC{node}_ADDRESS train_torchrun.py"
            for node in range(nodes)
        ]
        return "\n".join(
            [
                f"etcd {self.version} is listening on {endpoint}.",
                *describe_reach(self.addresses),
                "%dist_run does the same job over the encrypted link, with no etcd.",
                "Each PC needs `pip install python-etcd`, then its line, with its own address:",
                *commands,
                "A job's id works once: for the next run, change it or run %dist_etcd again.",
            ]
        )

    def close(self) -> None:
        self._tree.end()
        shutil.rmtree(self._data, ignore_errors=True)

    def _wait_until_ready(self, address: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not _serves_v2(address, self.port):
            if not self.running or time.monotonic() > deadline:
                last_words = self._log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
                raise NbdistError(
                    f"etcd did not start ({last_words or 'it gave no reason'}). "
                    f"Its log is {self._log}; %dist_run needs no etcd."
                )
            time.sleep(0.05)


def _find_etcd() -> tuple[str, str]:
    """Its path and version."""
    program = shutil.which("etcd")
    if program is None:
        raise NbdistError(f"etcd is not on this machine's PATH. {_remedy()}")
    try:
        printed = subprocess.check_output(
            [program, "--version"], env=_environment(), errors="replace", timeout=_START_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        printed = ""
    version = re.search(r"etcd Version: ((\d+)\.(\d+)\S*)", printed)
    if version is None:
        raise NbdistError(f"{program} does not run, or is not etcd. {_remedy()}")
    if (int(version[2]), int(version[3])) >= _FIRST_WITHOUT_V2:
        raise NbdistError(
            f"{program} is etcd {version[1]}, which lacks the v2 API that torchrun needs. "
            + _remedy()
        )
    return program, version[1]


def _remedy() -> str:
    package = "`sudo apt install etcd-server`, or " if platform.system() == "Linux" else ""
    return (
        f"Put etcd 3.4 or 3.5 first on the PATH ({package}a 3.5 release from "
        "https://github.com/etcd-io/etcd/releases), or use %dist_run, which needs no etcd."
    )


def _environment() -> dict[str, str]:
    # etcd refuses to start if a variable repeats one of its flags, and 3.4 on Arm unless told to.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}
    on_arm = platform.machine().lower() in ("arm64", "aarch64")
    return kept | ({"ETCD_UNSUPPORTED_ARCH": "arm64"} if on_arm else {})


def _serves_v2(address: str, port: int) -> bool:
    # http.client, since urllib would send this to the user's web proxy.
    with closing(http.client.HTTPConnection(address, port, timeout=1)) as connection:
        try:
            connection.request("GET", "/v2/keys/?quorum=true")
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False
