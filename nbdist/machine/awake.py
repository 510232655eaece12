"""Keeps the machine from falling asleep in mid-run. Closing the lid still sends it to sleep."""

import ctypes
import os
import subprocess
import sys
from contextlib import suppress

_ES_CONTINUOUS = 0x80000000
_ES_SYSTEM_REQUIRED = 0x00000001


class KeepAwake:
    """A switch for one thread to use: Windows ties the request to the thread that made it."""

    def __init__(self) -> None:
        self._on = False
        self._caffeinate: subprocess.Popen[bytes] | None = None

    def set(self, on: bool) -> None:
        if on == self._on:
            return
        self._on = on
        if sys.platform == "win32":
            state = _ES_CONTINUOUS | (_ES_SYSTEM_REQUIRED if on else 0)
            ctypes.windll.kernel32.SetThreadExecutionState(ctypes.c_uint(state))
        elif sys.platform == "darwin":
            self._set_caffeinate(on)

    def _set_caffeinate(self, on: bool) -> None:
        if on:
            with suppress(OSError):  # Staying awake is a courtesy, not worth failing a run for.
                # With -w it ends by itself if this process is killed.
                self._caffeinate = subprocess.Popen(
                    ["caffeinate", "-i", "-w", str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Stop in a notebook signals the whole process group.
                )
        elif self._caffeinate is not None:
            self._caffeinate.terminate()
            self._caffeinate.wait()
            self._caffeinate = None
