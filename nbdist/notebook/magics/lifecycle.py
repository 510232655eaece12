"""The magics that start, inspect and end a cluster."""

import argparse

from IPython.core.magic import line_magic, magics_class

from nbdist.cluster import status
from nbdist.cluster.settings import Settings
from nbdist.frontend.arguments import magic_parser, parse_line, split_line
from nbdist.net import keys
from nbdist.notebook.state import NotebookMagics
from nbdist.options import BACKENDS, DEVICES, gpu_list, port_number, seconds
from nbdist.protocol.frames import DEFAULT_PORT


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


@magics_class
class LifecycleMagics(NotebookMagics):
    @line_magic
    def dist_init(self, line: str) -> None:
        """Start the cluster. Run again unchanged, it keeps it or re-attaches to its workers.

        -n N              ranks on this machine (2, if no rank is asked for)
        --remote N        ranks on other machines; shows the line to type on each
        -g 0,1            this machine's GPUs to use
        --device D        auto, cpu, cuda or mps
        --address IP      the one address to listen on and to show
        --port P          12356 by default; the next port is used too
        --timeout S       give up waiting for machines after S seconds
        --backend B       auto, gloo, zmq or nccl
        --env NAME=VALUE  set in each rank's environment; may be repeated
        --plain           torch's own group, without nbdist's checks
        --forget          unpair every machine; alone, it starts nothing

        Example::

            %dist_init -n 1 --remote 2
        """
        parser = magic_parser("%dist_init")
        parser.add_argument("-n", "--num-processes", dest="n", type=int)
        parser.add_argument("--remote", type=int, default=0)
        parser.add_argument("-g", "--gpus", "--gpu-ids", type=gpu_list)
        parser.add_argument("--device", choices=DEVICES, default="auto")
        parser.add_argument("--address")
        parser.add_argument("--port", type=port_number, default=DEFAULT_PORT)
        parser.add_argument("--timeout", type=seconds)
        parser.add_argument("--backend", choices=BACKENDS, default="auto")
        parser.add_argument("--env", type=_variable, action="extend", nargs="+", default=[])
        parser.add_argument("--plain", action="store_true")
        parser.add_argument("--forget", action="store_true")
        flags = vars(parse_line(parser, line))
        timeout, forget = flags.pop("timeout"), flags.pop("forget")
        settings = Settings.checked(env=dict(flags.pop("env")), **flags)
        if forget:
            count = keys.forget_workers()
            self.notebook.screen.say(f"Unpaired {count} machine{'' if count == 1 else 's'}.")
        if split_line(line) != ["--forget"]:
            self.notebook.start(settings, timeout)

    @line_magic
    def dist_status(self, line: str) -> None:
        """Show each rank's machine, device, memory, link delay and what it is doing.

        --stacks  also show where the busy ranks are
        --live    a dashboard that keeps itself up to date

        Example::

            %dist_status --stacks
        """
        parser = magic_parser("%dist_status")
        parser.add_argument("--stacks", action="store_true")
        parser.add_argument("--live", action="store_true")
        flags = parse_line(parser, line)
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
        parser = magic_parser("%dist_restart")
        parser.add_argument("--ranks")
        flags = parse_line(parser, line)
        self.notebook.api.restart(flags.ranks)

    @line_magic
    def dist_shutdown(self, line: str) -> None:
        """End the ranks and free the ports. Remote workers go back to waiting.

        Example::

            %dist_shutdown
        """
        parse_line(magic_parser("%dist_shutdown"), line)
        if self.notebook.cluster:
            self.notebook.api.shutdown()
            self.notebook.screen.say("The cluster is shut down.")
        else:
            self.notebook.screen.say("There is no cluster to shut down; %dist_init starts one.")
