"""The magic that installs packages."""

from IPython.core.magic import line_magic, magics_class

from nbdist.features.install.reading import join_words
from nbdist.frontend.arguments import flag, magic_parser, split_words
from nbdist.notebook.state import NotebookMagics


@magics_class
class InstallingMagics(NotebookMagics):
    @line_magic
    def dist_install(self, line: str) -> None:
        """Install packages on every machine. Alone, it lists libraries whose versions differ.

        A package that the notebook has, and its dependencies, come at the notebook's versions,
        unless you name others. Each machine keeps its own torch, and the ranks their variables.

        -r FILE  also install what this requirements file on the laptop lists; may be repeated

        Example::

            %dist_install peft transformers "datasets>=3"
            %dist_install -r requirements.txt
        """
        files = flag("-r", "--requirement", action="append", default=[], metavar="FILE")
        parser = magic_parser(
            "%dist_install", flag("packages", nargs="*", metavar="PACKAGE"), files
        )
        flags = parser.parse_intermixed_args(split_words(line))
        self.notebook.api.install(*join_words(flags.packages), requirements=flags.requirement)
