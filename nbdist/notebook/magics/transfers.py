"""The magics that move values and files between the notebook and the ranks."""

import keyword

from IPython.core.magic import line_magic, magics_class

from nbdist.errors import NbdistError
from nbdist.frontend.arguments import flag, magic_parser, parse_line, split_line, switch
from nbdist.notebook.state import NotebookMagics

_AS_NAME = flag("--as", dest="name", metavar="NAME")


@magics_class
class TransferMagics(NotebookMagics):
    @line_magic
    def dist_push(self, line: str) -> None:
        """Copy the notebook's variables to the ranks. Tensors arrive on the CPU.

        --ranks RANKS  all (the default), 0, 0,2-3 or [0, 1]
        --scatter      give each rank its part of the rows

        Example::

            %dist_push model learning_rate
            %dist_push images labels --scatter
        """
        parser = magic_parser(
            "%dist_push",
            flag("names", nargs="+", metavar="NAME"),
            flag("--ranks"),
            switch("--scatter"),
        )
        flags = parser.parse_intermixed_args(split_line(line))
        cluster, variables = self.notebook.api, self.notebook.shell.user_ns
        names = " ".join(flags.names).replace(",", " ").split()
        if missing := [name for name in names if name not in variables]:
            raise NbdistError(
                f"The notebook has no variable {', '.join(missing)}: set it in a plain cell first."
            )
        cluster.push({name: variables[name] for name in names}, flags.ranks, scatter=flags.scatter)

    @line_magic
    def dist_pull(self, line: str) -> None:
        """Copy a variable from the ranks to the notebook. Tensors arrive on the CPU.

        One rank gives its value; several give a list in rank order.

        --ranks RANKS  all (the default), 0, 0,2-3 or [0, 1]
        --as NAME      what to call it in the notebook

        Example::

            %dist_pull losses
            %dist_pull ddp.module --ranks 0 --as model
        """
        flags = parse_line(
            "%dist_pull",
            line,
            flag("name", metavar="NAME"),
            flag("--ranks"),
            flag("--as", dest="target", metavar="NAME"),
        )
        target = flags.name if flags.target is None else flags.target
        if not target.isidentifier() or keyword.iskeyword(target):
            raise NbdistError(
                f"{target!r} cannot be a variable's name: write `%dist_pull losses`, or "
                "`%dist_pull ddp.module --as model`."
            )
        self.notebook.shell.user_ns[target] = self.notebook.api.pull(flags.name, flags.ranks)

    @line_magic
    def dist_upload(self, line: str) -> None:
        """Copy files and folders from the notebook's folder to every machine's working folder.

        Only what changed is sent, .gitignore is honoured, and changed modules are reloaded.

        hf://ORG/NAME and hf://datasets/ORG/NAME go from the laptop's Hugging Face cache into each
        machine's. The ranks then load them by name, with no token and no internet.

        --as NAME  send one path or pattern from anywhere on the laptop, under this name

        Example::

            %dist_upload helpers.py "my data" configs/*.yaml
            %dist_upload ~/datasets/flowers --as data
            %dist_upload hf://distilbert/distilgpt2
        """
        parser = magic_parser("%dist_upload", flag("paths", nargs="+", metavar="PATH"), _AS_NAME)
        flags = parser.parse_intermixed_args(split_line(line))
        self.notebook.api.upload(*flags.paths, name=flags.name)

    @line_magic
    def dist_share(self, line: str) -> None:
        """Keep folders the same on the laptop and on every machine. Alone, it lists them.

        What a rank writes there is on every machine after a barrier, or when its cell ends. What
        you change on the laptop is there when the next cell starts, and changed modules reload.

        --as NAME  share one folder from anywhere on the laptop, under this name
        --stop     end these shares, or all; every copy stays

        Example::

            %dist_share runs
            %dist_share ~/datasets/flowers --as data
        """
        folders = flag("folders", nargs="*", metavar="FOLDER")
        parser = magic_parser("%dist_share", folders, _AS_NAME, switch("--stop"))
        flags = parser.parse_intermixed_args(split_line(line))
        self.notebook.api.share(*flags.folders, name=flags.name, stop=flags.stop)

    @line_magic
    def dist_download(self, line: str) -> None:
        """Copy a file or folder from a rank's working folder to the notebook's.

        --ranks RANKS  0 by default; several machines' files go into rank0/, rank1/ and so on
        --to FOLDER    put it there instead

        Example::

            %dist_download runs/ckpt.pt
            %dist_download logs --ranks all --to results
        """
        flags = parse_line(
            "%dist_download",
            line,
            flag("path", metavar="PATH"),
            flag("--ranks", default="0"),
            flag("--to", default=".", metavar="FOLDER"),
        )
        self.notebook.api.download(flags.path, flags.ranks, to=flags.to)
