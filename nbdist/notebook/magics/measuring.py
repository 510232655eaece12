"""The magics that show what the ranks' communication does, and what it costs."""

import argparse
import re

from IPython.core.magic import line_magic, magics_class

from nbdist.frontend.arguments import flag, parse_line
from nbdist.notebook.state import NotebookMagics

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def parameter_count(text: str) -> int:
    plain = re.sub("[,_]", "", text).lower()
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?(?:e[0-9])?)([kmb]?)", plain)
    count = round(float(match[1]) * _SUFFIXES[match[2]]) if match else 0
    if count < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 85000, 25M or 1.5B")
    return count


@magics_class
class MeasuringMagics(NotebookMagics):
    @line_magic
    def dist_timeline(self, line: str) -> None:
        """Show where the last cell's time went on each rank, and what held it up.

        --save FILE.json  also write a Chrome trace, which Perfetto opens

        Example::

            %dist_timeline --save step.json
        """
        flags = parse_line("%dist_timeline", line, flag("--save"))
        self.notebook.api.timeline(flags.save)

    @line_magic
    def dist_bench(self, line: str) -> None:
        """Measure delay and bandwidth between the machines, and all_reduce's time by size.

        --params N  estimate a DDP step for a model of this size, such as 85000, 25M or 1.5B

        Example::

            %dist_bench --params 25M
        """
        flags = parse_line("%dist_bench", line, flag("--params", type=parameter_count))
        self.notebook.api.bench(flags.params)

    @line_magic
    def dist_explore(self, line: str) -> None:
        """Choose a collective, a reduction, a root and values, and see it run on the ranks.

        The ranks' variables are not touched.

        Example::

            %dist_explore
        """
        from nbdist.notebook.explorer import Explorer  # ipywidgets is slow to import.

        parse_line("%dist_explore", line)
        Explorer(self.notebook.api.host).show()
