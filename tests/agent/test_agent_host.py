from nbdist.agent.agent_host import AgentHost
from nbdist.net.dispatcher import Dispatcher
from nbdist.protocol.encoding import pack, unpack
from nbdist.protocol.messages import Text


def test_every_feature_that_overhears_is_told():
    host, heard = AgentHost(Dispatcher()), []
    host.overhear(lambda slot, packet: heard.append(slot))
    host.overhear(lambda slot, packet: heard.append(packet.read(Text).text))

    host.tell_listeners(3, unpack(pack(Text(1, "stdout", "hello"))))

    assert heard == [3, "hello"]
