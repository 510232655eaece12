import pytest

from nbdist.cluster.server import Server
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError
from nbdist.protocol.encoding import pack
from nbdist.protocol.messages import GetStack


def test_a_call_to_a_member_that_was_replaced_a_moment_before_fails_at_once():
    server = Server(Settings.checked(1))
    server.start()
    try:
        answer = server.dispatcher.expect(1, (b"replaced", 0), str)
        server.send({b"replaced": pack(GetStack(), (0,), 1)})

        with pytest.raises(NbdistError, match="gone"):
            answer.result(30)
    finally:
        server.close()
