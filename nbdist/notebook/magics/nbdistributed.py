"""nbdistributed's magics, and the wiring of completion, the debugger and widgets."""

from IPython.core.magic import cell_magic, line_magic, magics_class

from nbdist.cluster.session import Session
from nbdist.errors import NbdistError
from nbdist.features.debugger.on_notebook import DebuggerClaims, send_post_mortems_to_ranks
from nbdist.notebook.jupyter_screen import NotebookScreen
from nbdist.notebook.magics.arguments import magic_parser, parse_line
from nbdist.notebook.routing import is_plain, with_spaced_rank
from nbdist.notebook.state import Notebook, NotebookMagics
from nbdist.ranks import name_ranks


@magics_class
class HabitMagics(NotebookMagics):
    def __init__(self, notebook: Notebook) -> None:
        super().__init__(notebook)
        self._automatic = False
        self._has_had_session = False
        notebook.shell.input_transformers_cleanup.append(self._route)
        notebook.on_session.append(self._on_session)

    def _on_session(self, session: Session) -> None:
        # Imported here to keep %load_ext quick.
        from nbdist.features.completion.on_notebook import RankCompletion
        from nbdist.features.widgets.on_notebook import WidgetRelay

        if not self._has_had_session:
            self._has_had_session = True
            RankCompletion(self.notebook, lambda: self._automatic)
            send_post_mortems_to_ranks(self.notebook)
        DebuggerClaims(session)
        if isinstance(self.notebook.screen, NotebookScreen):
            WidgetRelay(session, self.notebook.screen)
        session.on_close.append(lambda: setattr(self, "_automatic", False))

    def _route(self, lines: list[str]) -> list[str]:
        if self._automatic and is_plain("".join(lines)) and self._is_the_users():
            return ["%%distributed\n", *lines]
        return [with_spaced_rank(lines[0]), *lines[1:]] if lines else lines

    def _is_the_users(self) -> bool:
        """Editors run code of their own in the kernel, for instance to list its variables."""
        kernel = getattr(self.notebook.shell, "kernel", None)
        request = kernel.get_parent("shell").get("content", {}) if kernel else {}
        return not request.get("silent") and request.get("store_history", True)

    @cell_magic
    def rank(self, line: str, cell: str) -> None:
        """Run this cell on some of the ranks, as `%%distributed --ranks` does.

        Example::

            %%rank [0,1]
            print(rank)
        """
        if not (ranks := line.partition("#")[0].strip()):
            raise NbdistError("Name the ranks, as in `%%rank [0,1]`.")
        self.notebook.cluster.run(cell, ranks)

    @line_magic
    def sync(self, line: str) -> None:
        """Run a barrier on all ranks.

        Example::

            %sync
        """
        parse_line(magic_parser("%sync"), line)
        cluster = self.notebook.cluster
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
        flags = parse_line(parser, line)
        if flags.enable:
            self.notebook.session.hub.check_open()
        if flags.enable or flags.disable:
            self._automatic = flags.enable
        self.notebook.screen.say(
            "Automatic mode is on: plain cells run on all ranks, until `%dist_mode --disable`."
            if self._automatic
            else "Automatic mode is off: plain cells run in the notebook."
        )

    @line_magic
    def dist_reset(self, line: str) -> None:
        """End this notebook's ranks, even stuck ones, and leave automatic mode.

        No other process is touched. To keep the cluster and empty the ranks, use %dist_restart.

        Example::

            %dist_reset
        """
        parser = magic_parser("%dist_reset")
        parser.add_argument("-n", "--nuclear", action="store_true")  # nbdistributed ignores it too.
        parse_line(parser, line)
        if self.notebook.has_cluster:
            self.notebook.cluster.shutdown()
        self.notebook.screen.say("Reset: no ranks are running. %dist_init starts afresh.")
