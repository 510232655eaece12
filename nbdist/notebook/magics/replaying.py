"""The magics that look back at a cell."""

from IPython.core.magic import line_magic, magics_class

from nbdist.errors import NbdistError
from nbdist.frontend.arguments import flag, parse_line
from nbdist.notebook.state import NotebookMagics


@magics_class
class ReplayingMagics(NotebookMagics):
    @line_magic
    def dist_output(self, line: str) -> None:
        """Show a cell's output and error again, as after a reload of the page.

        Alone, it shows the last cell that had any. A cell that still runs is followed to its end.

        CELL  the number in the cell's prompt

        Example::

            %dist_output 7
        """
        flags = parse_line("%dist_output", line, flag("cell", nargs="?", type=_cell_number))
        self.notebook.last_api.output(flags.cell)

    @line_magic
    def dist_debug(self, line: str) -> None:
        """Say where the debugger is: IPython's own magic opens it on the rank that failed.

        Example::

            %debug
        """
        raise NbdistError(
            "After a failed cell, %debug opens the debugger on the rank that failed. "
            "`%dist_status --stacks` shows the ranks, and where the busy ones are."
        )


def _cell_number(text: str) -> int:
    if not (digits := text.strip("[]:")).isdecimal():
        raise NbdistError(f"{text!r} is not a cell's number: write it as in `%dist_output 7`.")
    return int(digits)
