"""The magics that notebooks written for nbdistributed use."""

from IPython.core.magic import cell_magic, line_magic, magics_class

from nbdist.errors import NbdistError
from nbdist.frontend.arguments import magic_parser, parse_line, split_line, switch
from nbdist.notebook.state import NotebookMagics
from nbdist.ranks import name_ranks


@magics_class
class NbdistributedMagics(NotebookMagics):
    @cell_magic
    def rank(self, line: str, cell: str) -> None:
        """Run this cell on some of the ranks, as `%%distributed --ranks` does.

        Example::

            %%rank [0,1]
            print(rank)
        """
        if not (ranks := line.partition("#")[0].strip()):
            raise NbdistError("Name the ranks, as in `%%rank [0,1]`.")
        self.notebook.api.run(cell, ranks)

    @line_magic
    def sync(self, line: str) -> None:
        """Run a barrier on all ranks.

        Example::

            %sync
        """
        parse_line("%sync", line)
        cluster = self.notebook.api
        cluster.run("__import__('torch').distributed.barrier()")
        self.notebook.screen.say(f"Synchronized {name_ranks(range(cluster.world_size))}.")

    @line_magic
    def dist_mode(self, line: str) -> None:
        """Switch automatic mode, in which plain cells run on all ranks. Alone, say which is on.

        Cells that begin with % or ! stay in the notebook.

        -e, --enable   plain cells go to the ranks, until the cluster is shut down
        -d, --disable  plain cells run in the notebook

        Example::

            %dist_mode --enable
        """
        parser = magic_parser("%dist_mode")
        choice = parser.add_mutually_exclusive_group()
        choice.add_argument("-e", "--enable", action="store_true")
        choice.add_argument("-d", "--disable", action="store_true")
        flags = parser.parse_args(split_line(line))
        if flags.enable:
            self.notebook.api.host.check_open()
        if flags.enable or flags.disable:
            self.notebook.automatic = flags.enable
        self.notebook.screen.say(
            "Automatic mode is on: plain cells run on all ranks, until `%dist_mode --disable`."
            if self.notebook.automatic
            else "Automatic mode is off: plain cells run in the notebook."
        )

    @line_magic
    def dist_reset(self, line: str) -> None:
        """End this notebook's ranks, even stuck ones, and leave automatic mode.

        No other process is touched. To keep the cluster and empty the ranks, use %dist_restart.

        Example::

            %dist_reset
        """
        parse_line("%dist_reset", line, switch("-n", "--nuclear"))  # nbdistributed ignores it too.
        if self.notebook.cluster:
            self.notebook.api.shutdown()
        self.notebook.screen.say("Reset: no ranks are running. %dist_init starts afresh.")
