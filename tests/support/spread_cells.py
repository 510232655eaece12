"""Cells that run `--together`, with the names of `tests.support.spread`."""

import textwrap

_PRELOAD = "from tests.support.libraries import preload; preload('tests.support.spread')"


class Cells:
    def __init__(self, notebook):
        self.notebook = notebook
        notebook.on_ranks(_PRELOAD)

    def __enter__(self):
        self.notebook.on_ranks("_before = dict(globals())\nfrom tests.support.spread import *")
        return self

    def __exit__(self, *_):
        self.notebook.on_ranks(
            "(lambda names, old: (names.clear(), names.update(old)) and None)(globals(), _before)"
        )

    def begin(self, code, flags="--together"):
        return self.notebook.begin(f"%%distributed {flags}\n{textwrap.dedent(code)}")

    def run(self, code, flags="--together"):
        return self.notebook.on_ranks(textwrap.dedent(code), flags)

    def fail(self, code, flags="--together"):
        return self.notebook.fail(f"%%distributed {flags}\n{textwrap.dedent(code)}")
