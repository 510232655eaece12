"""What a supervisor and its agents tell each other, as lines of JSON on standard input and output.

The two may be of different releases. So this is frozen, except for new fields with defaults.
"""

from msgspec import Struct

AGENT_MAIN = "nbdist.mains.agent_main"
FAILED_UPDATE = "old"  # The digest of an agent that stands in for code that would not run.


class AgentState(Struct, frozen=True, tag="state"):
    """An agent sends its first once it is up, and then one at each change."""

    notebook: str = ""
    port: int = 0
    ranks: int = 0
    gpus: tuple[int, ...] = ()
    shares: tuple[tuple[str, str], ...] = ()  # A folder, and the laptop's copy that it follows.
    running: bool = False  # A cell.
    attached: bool = False
    displaced: bool = False  # What now listens at its port needs an agent of its own.
    refusal: str = ""  # Why the notebook has never let it in.
    protocol: str = ""  # That of its link.

    @property
    def abandoned(self) -> bool:
        return bool(self.ranks) and not self.attached


# A supervisor to its agent.


class AgentLaunch(Struct, tag="launch"):
    address: str
    port: int
    notebook_key: str
    machine_name: str  # Such as mac.local, if the worker was given one.
    notebook: str  # These two as in the notebook's `CodeOffer`.
    digest: str
    gpus: tuple[int | None, ...]  # These five as in `Offer`.
    device: str
    first_rank: int | None
    interface: str | None
    names_gpus: bool


class OtherAgents(Struct, tag="others"):
    states: list[AgentState]


class StopAgent(Struct, tag="stop"):
    pass


# An agent to its supervisor.


class AgentNews(Struct, tag="news"):
    text: str


class EndAbandoned(Struct, tag="end_abandoned"):
    port: int


Order = AgentLaunch | OtherAgents | StopAgent
Report = AgentState | AgentNews | EndAbandoned
