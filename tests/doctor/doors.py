"""The two ports of a notebook that waits for workers, with no cluster behind them."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from nbdist.net import keys
from nbdist.net.keys import KeyPair
from nbdist.net.loop import Loop
from nbdist.net.pairing import Invitation
from nbdist.net.sockets import ServerSocket
from nbdist.protocol.frames import DEFAULT_PORT


@contextmanager
def waiting_notebook(address: str, port: int) -> Iterator[Invitation]:
    identity = KeyPair.random()
    with (
        closing(Loop()) as loop,
        closing(Invitation(loop, address, port, identity.public)) as invitation,
        closing(ServerSocket(loop, address, port + 1, identity, keys.knows_worker, print)),
    ):
        thread = threading.Thread(target=loop.run)
        thread.start()
        try:
            yield invitation
        finally:
            loop.stop()
            thread.join()


if __name__ == "__main__":
    with waiting_notebook("0.0.0.0", DEFAULT_PORT) as invitation:
        print(invitation.code, flush=True)
        time.sleep(300)
