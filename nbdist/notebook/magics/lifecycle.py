"""The magics that start, inspect and end a cluster."""

import argparse
import os

from IPython.core.magic import line_magic, magics_class

from nbdist.cluster import status
from nbdist.cluster.settings import Settings
from nbdist.frontend.arguments import flag, parse_line, split_line, switch
from nbdist.net import keys
from nbdist.notebook.state import NotebookMagics
from nbdist.options import BACKENDS, DEVICES, gpu_list, port_number, seconds
from nbdist.wording import counted


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name:
        raise argparse.ArgumentTypeError("a name is missing: write NAME=VALUE, or NAME alone")
    if not equals and name not in os.environ:
        raise argparse.ArgumentTypeError(
            f"{name} is not set in the notebook: write NAME=VALUE, or for a secret first run "
            f"`import getpass, os; os.environ[{name!r}] = getpass.getpass()`"
        )
    return name, value if equals else os.environ[name]


@magics_class
class LifecycleMagics(NotebookMagics):
    @line_magic
    def dist_init(self, line: str) -> None:
        """Start the cluster. Run again unchanged, it keeps it or re-attaches to its workers.

        Run again with a larger -n or --remote, it grows the cluster and keeps the variables. With
        smaller numbers, it drops the ranks that are gone. A new --env is set on the live ranks.

        -n N              ranks on this machine (2, if no rank is asked for)
        --remote N        ranks on other machines; shows the line to type on each
        -g 0,1            this machine's GPUs to use
        --device D        auto, cpu, cuda or mps
        --address IP      the one address to listen on and to show
        --port P          listen on P and P + 1; without it, on 12356 or another free port
        --timeout S       give up waiting for machines after S seconds
        --backend B       auto, gloo, zmq or nccl
        --env NAME=VALUE  set in each rank's environment; may be repeated
        --env NAME        pass on the notebook's own value, without showing it
        --plain           torch's own group, without nbdist's checks
        --compress        4-bit gradients for --together, accumulate= and DDP without a hook
        --forget          unpair every machine; alone, it starts nothing

        Example::

            %dist_init -n 1 --remote 2
        """
        flags = parse_line(
            "%dist_init",
            line,
            flag("-n", "--num-processes", dest="n", type=int),
            flag("--remote", type=int),
            flag("-g", "--gpus", "--gpu-ids", type=gpu_list),
            flag("--device", choices=DEVICES),
            flag("--address"),
            flag("--port", type=port_number),
            flag("--timeout", type=seconds),
            flag("--backend", choices=BACKENDS),
            flag("--env", type=_variable, action="extend", nargs="+", default=[]),
            switch("--plain"),
            switch("--compress"),
            switch("--forget"),
        )
        given = {name: value for name, value in vars(flags).items() if value is not None}
        timeout, forget = given.pop("timeout", None), given.pop("forget")
        settings = Settings.checked(env=dict(given.pop("env")), **given)
        if forget:
            self.notebook.screen.say(f"Unpaired {counted(keys.forget_workers(), 'machine')}.")
        if split_line(line) != ["--forget"]:
            self.notebook.start(settings, timeout)

    @line_magic
    def dist_status(self, line: str) -> None:
        """Show each rank's machine, device, memory, link delay and work, and the queued cells.

        --stacks  also show where the busy ranks are
        --live    a dashboard that keeps itself up to date

        Example::

            %dist_status --stacks
        """
        flags = parse_line("%dist_status", line, switch("--stacks"), switch("--live"))
        if flags.live:
            from nbdist.notebook import dashboard  # ipywidgets is slow to import.

            dashboard.show(self.notebook, flags.stacks)
            return
        statuses = self.notebook.api.status(flags.stacks)
        self.notebook.api.host.say_notices()
        self.notebook.screen.panel().show(status.render(statuses))

    @line_magic
    def dist_restart(self, line: str) -> None:
        """Give ranks fresh kernels in the same group. The others keep their variables.

        Example::

            %dist_restart --ranks 1
        """
        flags = parse_line("%dist_restart", line, flag("--ranks"))
        self.notebook.api.restart(flags.ranks)

    @line_magic
    def dist_remove(self, line: str) -> None:
        """End these ranks, live or gone. The others keep their variables and are numbered again.

        Example::

            %dist_remove 0,2
        """
        flags = parse_line("%dist_remove", line, flag("ranks", nargs="+", metavar="RANKS"))
        self.notebook.api.remove(" ".join(flags.ranks))

    @line_magic
    def dist_shutdown(self, line: str) -> None:
        """End the ranks and free the ports. Remote workers go back to waiting.

        --abandoned PORT  keep this cluster, and end the ranks that a notebook which is gone has
                          left on its machines; %dist_status lists them with their port

        Example::

            %dist_shutdown
        """
        flags = parse_line("%dist_shutdown", line, flag("--abandoned", type=port_number))
        if flags.abandoned:
            self.notebook.api.shutdown(abandoned=flags.abandoned)
        elif self.notebook.cluster:
            self.notebook.api.replay.recall_before_shutdown()
            self.notebook.api.shutdown()
            self.notebook.screen.say("The cluster is shut down.")
        else:
            self.notebook.screen.say("There is no cluster to shut down; %dist_init starts one.")
