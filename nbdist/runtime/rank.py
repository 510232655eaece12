"""A rank's process: its parts, put together."""

import asyncio
import faulthandler
import os
import sys

from nbdist.runtime import habits, insight, sharing
from nbdist.runtime.cells import Cells
from nbdist.runtime.displays import Displays
from nbdist.runtime.errands import Errands
from nbdist.runtime.interrupts import Interrupts
from nbdist.runtime.kernel import start_kernel
from nbdist.runtime.link import Link
from nbdist.runtime.main_thread import MainThread
from nbdist.runtime.origins import Origins
from nbdist.runtime.parts import Parts
from nbdist.runtime.seat import Seating
from nbdist.runtime.streams import Outlet, Stream
from nbdist.wire.launch import Launch
from nbdist.wire.messages import Ready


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
