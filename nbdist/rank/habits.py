"""What people expect of a notebook's kernel, on a rank."""

from nbdist.features.completion import on_rank as completion
from nbdist.features.debugger.on_rank import Debugging
from nbdist.features.spawning import on_rank as spawning
from nbdist.features.widgets.on_rank import Widgets
from nbdist.rank.rank_host import Parts


def install(parts: Parts) -> None:
    completion.install(parts)
    spawning.install()
    Debugging(parts)
    Widgets(parts)
