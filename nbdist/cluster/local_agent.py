"""The process that runs this machine's ranks. It ends with the notebook."""

import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import msgspec

from nbdist.cluster.diagnosis import describe_replacement
from nbdist.cluster.roster_events import MemberLeft
from nbdist.cluster.server import Server
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError
from nbdist.machine.processes import ProcessTree, describe_exit, python_running
from nbdist.machine.torch_build import require_torch
from nbdist.protocol.launch import LocalAgentLaunch


class LocalAgent:
    def __init__(self, server: Server, settings: Settings, folder: Path) -> None:
        require_torch()
        self._server, self._settings, self._folder = server, settings, folder
        self._scratch = tempfile.mkdtemp(prefix="nbdist-")
        self._failure = ""
        self._ending = False
        self._lock = threading.Lock()
        self._launch()

    def check(self) -> None:
        if self._failure:
            raise NbdistError(self._failure)

    def end(self) -> None:
        with self._lock:
            self._ending = True
            self._tree.end()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _launch(self) -> None:
        server, settings = self._server, self._settings
        launch = LocalAgentLaunch(
            *server.local_endpoint,
            server.local_server_key,
            server.local_keys.secret,
            settings.local,
            settings.gpus,
            settings.device,
            os.fsencode(self._scratch),
        )
        self._tree = ProcessTree(
            python_running("nbdist.mains.local_agent_main"),
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        order = msgspec.json.encode(launch)
        threading.Thread(target=self._watch, args=[order], name="nbdist-agent", daemon=True).start()

    def _watch(self, order: bytes) -> None:
        output, _ = self._tree.process.communicate(order)
        how = describe_exit(self._tree.process.returncode)
        with self._lock:
            self._tree.end()
            member = next((it for it in self._server.membership.machines if it.local), None)
            if self._ending:
                return
            if member is None or member.left:  # It never came up, and would only fail again.
                last = output.decode(errors="replace")[-2000:]
                self._failure = f"The local ranks could not start ({how}).\n{last}".strip()
                return
            news = f"died with its agent ({how}). {describe_replacement(self._server.advice)}"
            self._server.loop.post(lambda: self._server.tell(MemberLeft(member.id, news)))
            self._launch()
