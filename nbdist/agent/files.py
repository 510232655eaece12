from nbdist.wire.loop import Loop
from nbdist.wire.packets import Switchboard


def install(loop: Loop, board: Switchboard) -> None:
    pass
