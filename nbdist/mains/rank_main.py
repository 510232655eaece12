"""A rank's process: its core and its features, put together."""

import asyncio
import faulthandler
import os
import sys

from nbdist.features.bench import on_rank as bench
from nbdist.features.checkpoints import on_rank as checkpoints
from nbdist.features.completion import on_rank as completion
from nbdist.features.compress import on_rank as compress
from nbdist.features.debugger import on_rank as debugger
from nbdist.features.files import on_rank as files
from nbdist.features.install import on_rank as packages
from nbdist.features.libraries import on_rank as libraries
from nbdist.features.map import on_rank as maps
from nbdist.features.metrics import on_rank as metrics
from nbdist.features.relay import on_rank as relay
from nbdist.features.resync import on_rank as resync
from nbdist.features.scripts import on_rank as scripts
from nbdist.features.share import on_rank as share
from nbdist.features.spawning import on_rank as spawning
from nbdist.features.spread import on_rank as spread
from nbdist.features.timeline import on_rank as timeline
from nbdist.features.together import on_rank as together
from nbdist.features.values import on_rank as values
from nbdist.features.widgets import on_rank as widgets
from nbdist.output.print_buffer import PrintBuffer
from nbdist.protocol.launch import Launch
from nbdist.protocol.messages import Ready
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.cells import CellRunner
from nbdist.rank.displays import Displays
from nbdist.rank.kernel import start_kernel
from nbdist.rank.main_thread import MainThread
from nbdist.rank.origins import Origins
from nbdist.rank.output_hooks import OutputHooks
from nbdist.rank.patching import patch_python
from nbdist.rank.printing import PrintSender, Stream
from nbdist.rank.rank_host import RankHost
from nbdist.rank.seating import Seating

_FEATURES = (
    bench,
    checkpoints,
    completion,
    compress,
    debugger,
    files,
    libraries,
    maps,
    metrics,
    packages,
    relay,
    resync,
    scripts,
    share,
    spawning,
    spread,
    timeline,
    together,
    values,
    widgets,
)


def main() -> None:
    launch = Launch.from_environment()
    faulthandler.enable(os.open(launch.crash_file, os.O_WRONLY), all_threads=False)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    main_thread, link = MainThread(loop), AgentLink(launch)
    origins, output_hooks = Origins(), OutputHooks()
    prints = PrintSender(link, origins.current, output_hooks, PrintBuffer(launch.print_file))
    kernel = start_kernel(Displays(link, prints, origins.current, output_hooks).publish)
    kernel.shell.output_hooks = output_hooks
    seating = Seating(link, launch, kernel.shell.user_ns, main_thread)
    cells = CellRunner(link, kernel, main_thread, seating, prints, origins, launch.marker)
    host = RankHost(link, kernel, main_thread, cells, seating, origins)
    patch_python(host.patches, kernel, origins, cells.children, cells.interrupts)
    for feature in _FEATURES:
        feature.install(host)
    sys.stdout, sys.stderr = Stream(prints, "stdout", 1), Stream(prints, "stderr", 2)
    sys.path.insert(0, "")  # As in a notebook, modules in the working folder can be imported.
    link.listen()
    link.send(Ready(os.getpid()))
    main_thread.run()
