"""The magics that run code on the ranks."""

import argparse
import ast
import contextlib
import re
from functools import cache
from typing import Any

from IPython.core.magic import line_cell_magic, line_magic, magics_class, no_var_expand

from nbdist.errors import NbdistError
from nbdist.features.map.on_cluster import UnknownFunction
from nbdist.frontend.arguments import (
    flag,
    magic_parser,
    parse_line,
    split_line,
    split_statement,
    split_words,
    switch,
)
from nbdist.notebook.state import NotebookMagics
from nbdist.options import Parser, seconds

_SWITCHES = ("--together", "--solo", "--show", "--background")
_MAP_SWITCHES = ("--rest", "--keep-going", "--background")


@cache  # Building it would be a noticeable part of a small cell's time.
def _cell_parser(name: str) -> Parser:
    switches = map(switch, _SWITCHES)
    return magic_parser(name, flag("--ranks"), flag("--timeout", type=seconds), *switches)


@magics_class
class RunningMagics(NotebookMagics):
    @no_var_expand  # Braces and dollars in a statement belong to the ranks.
    @line_cell_magic
    def distributed(self, line: str, cell: str | None = None) -> None:
        """Run this cell, or the rest of this line, on the ranks.

        Each has torch, dist, rank, local_rank, world_size and device.

        --ranks RANKS  all (the default), 0, 0,2-3 or [0, 1]
        --timeout S    stop the cell after S seconds
        --together     run a cell written for one GPU on all ranks, as one computer
        --solo         make each rank a world of one, to run a trial of its own
        --show         draw the cell's collectives
        --background   return at once, queued behind other such cells; %dist_wait follows them

        Example::

            %%distributed --ranks all
            total = torch.tensor([rank + 1.0], device=device)
            dist.all_reduce(total)
            total
        """
        name = "%distributed" if cell is None else "%%distributed"
        if cell is None:
            line, cell = split_statement(line, switches=_SWITCHES)
            if not cell:
                raise NbdistError("Give a statement to run, as in `%distributed print(rank)`.")
        flags = _cell_parser(name).parse_args(split_line(self.notebook.shell.var_expand(line)))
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

    @no_var_expand  # Braces in the items are Python's.
    @line_magic
    def dist_map(self, line: str) -> None:
        """Call a function on each of the notebook's items, on whichever rank is free, solo.

        The function is a name on the ranks, or else in the notebook. The results are a list, in
        the items' order. After an error or Stop, it has None for those that were not finished.

        --ranks RANKS  all (the default), 0, 0,2-3 or [0, 1]
        --as NAME      what to call the list; by default, results
        --rest         run only the items that the last map into that list did not finish
        --keep-going   an item that fails does not stop the others
        --batch N      the function takes a list of up to N items, and returns as many results
        --background   return at once; %dist_wait sets the list, also after a restart

        Example::

            %dist_map trial [0.1, 0.01, 0.001]
            %dist_map trial learning_rates --as scores --keep-going --background
            %dist_map embed texts --as vectors --batch 64
        """
        name, items, options = _parts_of_map(line)
        flags = parse_line(
            "%dist_map",
            self.notebook.shell.var_expand(options),
            flag("--ranks"),
            flag("--as", dest="name", metavar="NAME", default="results"),
            flag("--batch", type=int),
            *map(switch, _MAP_SWITCHES),
        )
        flags._line = _line_of_map(name, items, flags)
        cluster = self.notebook.api
        listed = self._evaluate(items, "set it in a plain cell first")
        try:
            cluster.map(name, listed, **vars(flags))
            return
        except UnknownFunction:
            function = self._evaluate(name, "define it in a %%distributed cell, or a plain one")
        if not callable(function):
            raise NbdistError(f"{name} is not a function: name one first.")
        cluster.map(function, listed, **vars(flags))

    def _evaluate(self, expression: str, remedy: str) -> Any:
        try:
            return self.notebook.shell.ev(expression)
        except NameError as error:
            raise NbdistError(f"The notebook has no variable {error.name}: {remedy}.") from None

    @line_magic
    def dist_wait(self, line: str) -> None:
        """Follow the background cells in order, and any found running on re-attach, to their end.

        It sets the variable of each map, also of one whose results wait on the disks.

        Example::

            %dist_wait
        """
        parse_line("%dist_wait", line)
        self.notebook.api.wait()

    @line_magic
    def dist_interrupt(self, line: str) -> None:
        """Empty the queue of background cells, and stop those that run. Variables are kept.

        Example::

            %dist_interrupt
        """
        parse_line("%dist_interrupt", line)
        self.notebook.api.interrupt()

    @line_magic
    def dist_resync(self, line: str) -> None:
        """Copy variables from one rank to the others, and create them on ranks that lack them.

        It takes models, their optimizers, functions and plain values.

        --from R  the source; otherwise the lowest rank that has them

        Example::

            %dist_resync model optimizer --from 0
        """
        flags = parse_line(
            "%dist_resync",
            line,
            flag("names", nargs="+", metavar="NAME"),
            flag("--from", dest="source", type=int),
        )
        self.notebook.api.resync(*flags.names, source=flags.source)


def _parts_of_map(line: str) -> tuple[str, str, str]:
    """The function's name, the expression for the items, and the flags before and after them."""
    leading, rest = split_statement(line, switches=_MAP_SWITCHES)
    name, _, rest = rest.partition(" ")
    # The first flag that follows a whole expression, since a string may hold one too.
    for end in re.finditer(r"\s--[a-z]|$", rest):
        with contextlib.suppress(SyntaxError):
            ast.parse(items := rest[: end.start()].strip(), mode="eval")
            return name, items, f"{leading} {rest[end.start() :]}"
    raise NbdistError("Give a function's name and its items, as in `%dist_map trial [0.1, 0.01]`.")


def _line_of_map(name: str, items: str, flags: argparse.Namespace) -> str:
    """The line again, without a comment, so that --as and --rest can follow."""
    words = [name, ast.get_source_segment(items, ast.parse(items, mode="eval").body) or items]
    words += [f"--ranks {flags.ranks}"] if flags.ranks else []
    words += [f"--batch {flags.batch}"] if flags.batch else []
    words += ["--keep-going"] * flags.keep_going + ["--background"] * flags.background
    return " ".join(["%dist_map", *words])
