"""Running the example scripts as a user would."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nbdist.machine.processes import ProcessTree

SCRIPTS = Path(__file__).resolve().parents[2] / "notebooks" / "scripts"
GATHERED = "gathered=[[0, 10, 20], [100, 110, 120]]"

Command = Sequence[str | Path]


@contextmanager
def started(command: Command, **variables: str) -> Iterator[subprocess.Popen[str]]:
    tree = ProcessTree(
        [str(word) for word in command],
        cwd=SCRIPTS,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    try:
        yield tree.process
    finally:
        tree.end()
        tree.process.stdout.close()


def run_together(commands: Sequence[Command], **variables: str) -> list[str]:
    """What each command printed. All must succeed."""
    with ExitStack() as stack:
        processes = [stack.enter_context(started(each, **variables)) for each in commands]
        return [finish(process) for process in processes]


def finish(process: subprocess.Popen[str]) -> str:
    printed = process.stdout.read()
    assert process.wait() == 0, printed
    return printed


def read_until(process: subprocess.Popen[str], text: str) -> str:
    printed = ""
    for line in process.stdout:
        printed += line
        if text in line:
            return printed
    raise AssertionError(f"It ended without printing {text!r}:\n{printed}")
