"""The magics that run code on the ranks."""

from IPython.core.magic import line_cell_magic, line_magic, magics_class, no_var_expand

from nbdist.errors import NbdistError
from nbdist.frontend.arguments import flag, parse_line, split_statement, split_words, switch
from nbdist.notebook.state import NotebookMagics
from nbdist.options import seconds


@magics_class
class RunningMagics(NotebookMagics):
    @no_var_expand  # Braces and dollars in a statement belong to the ranks.
    @line_cell_magic
    def distributed(self, line: str, cell: str | None = None) -> None:
        """Run this cell, or the rest of this line, on the ranks.

        Each has torch, dist, rank, local_rank, world_size and device.

        --ranks RANKS  all (the default), 0, 0,2-3 or [0, 1]
        --timeout S    stop the cell after S seconds
        --show         draw the cell's collectives
        --background   return at once; %dist_wait follows the cell

        Example::

            %%distributed --ranks all
            total = torch.tensor([rank + 1.0], device=device)
            dist.all_reduce(total)
            total
        """
        name = "%distributed" if cell is None else "%%distributed"
        known = (
            flag("--ranks"),
            flag("--timeout", type=seconds),
            switch("--show"),
            switch("--background"),
        )
        if cell is None:
            line, cell = split_statement(line, switches=("--show", "--background"))
            if not cell:
                raise NbdistError("Give a statement to run, as in `%distributed print(rank)`.")
        flags = parse_line(name, self.notebook.shell.var_expand(line), *known)
        self.notebook.api.run(cell, **vars(flags))

    @line_magic
    def dist_run(self, line: str) -> None:
        """Send a torchrun-style script, and run it on all ranks as __main__.

        Modules and data that it needs go ahead of it with %dist_upload.

        Example::

            %dist_run scripts/train_torchrun.py --steps 20
        """
        if not (words := split_words(line)):
            raise NbdistError("Name the script to run, as in `%dist_run train.py --epochs 3`.")
        self.notebook.api.run_script(words[0].replace("\\", "/"), words[1:])

    @line_magic
    def dist_wait(self, line: str) -> None:
        """Follow a background cell, or one found running on re-attach, to its end.

        Example::

            %dist_wait
        """
        parse_line("%dist_wait", line)
        self.notebook.api.wait()

    @line_magic
    def dist_interrupt(self, line: str) -> None:
        """Stop a background cell, or one found running on re-attach. Variables are kept.

        Example::

            %dist_interrupt
        """
        parse_line("%dist_interrupt", line)
        self.notebook.api.interrupt()

    @line_magic
    def dist_resync(self, line: str) -> None:
        """Copy a model's or an optimizer's state from one rank to the others.

        Example::

            %dist_resync model optimizer --from 0
        """
        flags = parse_line(
            "%dist_resync",
            line,
            flag("names", nargs="+", metavar="NAME"),
            flag("--from", dest="source", type=int, default=0),
        )
        self.notebook.api.resync(*flags.names, source=flags.source)
