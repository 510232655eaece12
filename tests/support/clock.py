"""A clock that a test moves forward, in every Python that it starts."""

import os

_STARTUP = """
import os, time
real = time.monotonic
time.monotonic = lambda: real() + os.path.getsize({skipped!r})
"""


class SkippingClock:
    """Moves `time.monotonic`. The timers of native code and of TCP keep to real time."""

    def __init__(self, folder, monkeypatch):
        folder.mkdir()
        self._skipped = folder / "skipped"  # A byte for each second.
        self._skipped.touch()
        (folder / "sitecustomize.py").write_text(_STARTUP.format(skipped=str(self._skipped)))
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def skip_a_second(self):
        with self._skipped.open("ab") as file:
            file.write(b".")
