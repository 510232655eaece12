from IPython.core.magic import magics_class

from nbdist.notebook.state import NotebookMagics


@magics_class
class HabitMagics(NotebookMagics):
    pass
