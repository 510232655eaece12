"""The core's changes to Python on a rank. Those to torch are made by the group, as it forms."""

import builtins
import functools
import getpass
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any

from nbdist.patches import Patches
from nbdist.rank import stoppable_waits
from nbdist.rank.children import Children, end_half_started
from nbdist.rank.kernel import RankKernel
from nbdist.rank.origins import Origins
from nbdist.rank.stop import Interrupts


def patch_python(
    patches: Patches, kernel: RankKernel, origins: Origins, children: Children, stops: Interrupts
) -> None:
    def start_thread(thread: threading.Thread) -> None:
        origins.note_thread(thread)
        plain_start_thread(thread)

    def submit(pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        return plain_submit(pool, origins.carried(functools.partial(work, *args, **kwargs)))

    def start_process(process: BaseProcess) -> None:
        try:
            plain_start_process(process)
        except KeyboardInterrupt:
            end_half_started()
            raise
        children.note(process, started_by=sys._getframe(1))

    def on_unraisable(dropped: "sys.UnraisableHookArgs") -> None:
        if not stops.note_unraisable(dropped.exc_value):
            plain_on_unraisable(dropped)

    patches.check_table()
    plain_on_unraisable = patches.set(sys, "unraisablehook", on_unraisable)
    plain_start_thread = patches.set(threading.Thread, "start", start_thread)
    plain_submit = patches.set(ThreadPoolExecutor, "submit", submit)
    plain_start_process = patches.set(BaseProcess, "start", start_process)
    patches.set(builtins, "input", kernel.raw_input)
    patches.set(getpass, "getpass", kernel.getpass)
    if sys.platform == "win32":
        stoppable_waits.install(patches)
