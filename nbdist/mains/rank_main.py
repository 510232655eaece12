"""A rank's process: its parts, put together."""

import asyncio
import faulthandler
import os
import sys

from nbdist.features.journal import on_rank as insight
from nbdist.features.values import on_rank as sharing
from nbdist.protocol.launch import Launch
from nbdist.protocol.messages import Ready
from nbdist.rank import habits
from nbdist.rank.agent_link import Link
from nbdist.rank.cells import Cells
from nbdist.rank.displays import Displays
from nbdist.rank.errands import Errands
from nbdist.rank.kernel import start_kernel
from nbdist.rank.main_thread import MainThread
from nbdist.rank.origins import Origins
from nbdist.rank.printing import Outlet, Stream
from nbdist.rank.rank_host import Parts
from nbdist.rank.seating import Seating
from nbdist.rank.stop import Interrupts


def main() -> None:
    launch = Launch.from_environment()
    faulthandler.enable(os.open(launch.crash_file, os.O_WRONLY), all_threads=False)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    main_thread = MainThread(loop)
    link = Link(launch)
    origins = Origins()
    outlet = Outlet(link, origins.current)
    displays = Displays(link, outlet, origins.current)
    kernel = start_kernel(displays.publish)
    namespace = kernel.shell.user_ns
    seating = Seating(link, launch, namespace, main_thread)
    interrupts = Interrupts(main_thread)
    errands = Errands(link, main_thread, interrupts)
    Cells(link, kernel, main_thread, interrupts, errands, seating, outlet, origins, launch.marker)
    parts = Parts(link, kernel, main_thread, errands, seating, outlet, origins, displays)
    for feature in (sharing, habits, insight):
        feature.install(parts)

    sys.stdout, sys.stderr = Stream(outlet, "stdout", 1), Stream(outlet, "stderr", 2)
    sys.path.insert(0, "")  # As in a notebook, modules in the working folder can be imported.
    link.listen()
    link.send(Ready(os.getpid()))
    main_thread.run()
