"""What people expect of a notebook's kernel, on a rank."""

from nbdist.runtime import completion, spawning
from nbdist.runtime.debugging import Debugging
from nbdist.runtime.parts import Parts
from nbdist.runtime.widgets import Widgets


def install(parts: Parts) -> None:
    completion.install(parts)
    spawning.install()
    Debugging(parts)
    Widgets(parts)
