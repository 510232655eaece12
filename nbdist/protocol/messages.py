"""The core's messages: those that start ranks, form their group and run cells."""

from typing import Any

from msgspec import Struct, field

from nbdist.protocol.encoding import Message, Request
from nbdist.protocol.reports import Cell, GroupReport, Outcome, Peer, Recovery, Transport, Wait
from nbdist.protocol.supervision import AgentState

# The notebook to an agent.

# The reason for a refusal on which the agent ends its kernels.
REMOVED = "The notebook removed this machine's ranks. Waiting for the next %dist_init."


class Start(Request[None], tag="agent.start"):
    """Run just these slots' kernels, and the `fresh` ones anew. Answered when all are up."""

    ranks: tuple[int, ...]
    env: dict[str, str]
    fresh: tuple[int, ...] = ()
    slots: tuple[int, ...] = ()  # One for each rank.
    gpus: list[int] | None = None  # The cards for slots beyond those that the agent offered.


class Shutdown(Request[None], tag="agent.shut_down"):
    pass


class Load(Struct):
    memory: int = 0
    gpu_percent: int | None = None
    gpu_memory: int = 0
    gpu_capacity: int = 0
    errand: str = ""
    broken_cuda: bool = False
    card_shared: bool = False  # With another notebook's ranks.
    abandoned: tuple[AgentState, ...] = ()  # What notebooks that are gone have left on its machine.


class GetLoad(Request[dict[int, Load]], tag="agent.get_load"):
    """Answered with each slot's `Load`, even when the ranks are too busy to speak."""


class EndOtherRanks(Request[None], tag="agent.end_other_ranks"):
    """Those of the notebook that is gone from this port. Answered once they have ended."""

    port: int


class Shown(Message, tag="agent.shown"):
    """The user has seen this background cell's end, so its record can go."""

    cell: int


# An agent to the notebook.


class Died(Message, tag="rank.died"):
    how: str
    last_output: str
    crashed: bool = False  # It ended unasked, and its worker did not.


# An agent to its ranks, and back.


class NewNotebook(Message, tag="rank.new_notebook"):
    """The notebook restarted, so calls to it will never be answered."""


class Ready(Message, tag="rank.ready"):
    pid: int


class HoldsVariables(Message, tag="rank.holds_variables"):
    """Although it has run no cell, so it must not be replaced as an unused kernel."""


class InterruptSeen(Message, tag="cell.interrupt_seen"):
    pass


class MayBegin(Message, tag="cell.may_begin"):
    """A queued cell's turn has come."""

    cell: int


class Begin(Message, tag="cell.begin"):
    """The answer, once the last cell's output has been passed on. The notebook hears it too."""

    cell: Cell


class Errand(Message, tag="rank.errand"):
    """The user's code that the rank has begun to run outside a cell. Empty once it has ended."""

    name: str


class BrokenCuda(Message, tag="rank.broken_cuda"):
    """Every CUDA call of this process will fail, as after a device-side assert."""


class MayPrint(Request[None], tag="output.may_print"):
    """Answered once the notebook has caught up, or is away."""


# The notebook to a rank.


class Form(Request[list[str]], tag="group.form"):
    """Answered with the variables that were made for an earlier group, and refuse this one."""

    transport: Transport
    generation: str
    plain: bool
    master_address: str
    master_port: int


class Seated(Struct):
    peer: Peer
    torch: str
    device: str
    device_name: str
    gloo_problem: str
    has_nccl: bool
    warning: str
    free_port: int
    formed: Form | None
    known_keys: dict[int, bytes] = {}  # By rank: the kernel that it last met there.


class Seat(Request[Seated], tag="group.seat"):
    """Take this place in the group, keeping the variables."""

    rank: int
    size: int
    host: str
    address: str
    device: str
    env: dict[str, str]
    reset: bool = False
    machine: int = 0  # Its agent's place among the agents, in the order of their ranks.
    machines: int = 1
    local_rank: int = 0
    local_size: int = 1
    switches: frozenset[str] = frozenset()  # Features' flags that are on.


class SetEnvironment(Message, tag="rank.set_environment"):
    variables: dict[str, str]


class Connect(Request[list[int]], tag="group.connect"):
    """Answered with the ranks that could not be dialled."""

    peers: list[Peer]
    timeout: float


class Execute(Message, tag="cell.execute"):
    cell: Cell
    code: str = ""
    job: bytes = b""  # A packed `Job`, to run in place of code.
    solo: bool = False
    # For each of `cell.after`, the ranks that are still in it.
    awaited: dict[int, tuple[int, ...]] = field(default_factory=dict)


class Drop(Message, tag="cell.drop"):
    """Take a cell out of the queue. If it has just begun, it is stopped."""

    cell: int
    why: str


class Interrupt(Message, tag="cell.interrupt"):
    cell: int


class StopErrand(Request[str], tag="rank.stop_errand"):
    """Answered with the name of the errand that was running, if one was."""

    calls: tuple[int, int] = 0, 0  # A range of calls, whose errands must not begin any more.


class PeerDied(Message, tag="group.peer_died"):
    rank: int
    why: str


class Recover(Request[Recovery], tag="group.recover"):
    """Bring models back after a fault."""

    repairs: dict[str, bool] | None = None  # From `models_to_repair`. None stands for every model.


class GetStack(Request[str], tag="rank.get_stack"):
    """Answered with the main thread's stack, as text."""


# A rank to another.


class AskEnd(Message, tag="cell.ask_end"):
    """The sender has a cell queued behind that one."""

    cell: int


class TellEnd(Message, tag="cell.tell_end"):
    """That cell has ended on the sender: well, unless there is `trouble`."""

    cell: int
    trouble: str
    lost: tuple[int, ...] = ()  # The ranks that it went on without, if that is all the trouble.


# A rank to the notebook.


class Text(Message, tag="output.text", array_like=True):
    cell: int
    stream: str
    text: str
    blocks: tuple[tuple[int, int], ...] = ()  # The stretches with several lines from one write.
    position: int = 0  # Where it ends in its rank's PrintBuffer, if it is in that.


class Display(Message, tag="output.display"):
    cell: int
    data: dict[str, Any]
    metadata: dict[str, Any]
    id: str = ""
    update: bool = False


class Clear(Message, tag="output.clear"):
    cell: int
    wait: bool


class Prompt(Request[str], tag="cell.prompt"):
    """Answered with the line that the user types."""

    text: str
    password: bool


class Activity(Message, tag="cell.activity"):
    cell: int
    wait: Wait | None
    lost: list[int]


class CellFault(Struct, frozen=True):
    name: str
    message: str
    traceback: str
    missing: str = ""  # The variable, module or file that was not found.


class CellEnd(Message, tag="cell.end"):
    cell: int
    outcome: Outcome
    fault: CellFault | None = None
    group: GroupReport = GroupReport()
    lost: list[int] = field(default_factory=list)
    lingering: bool = False  # It left threads or tasks that may print later.
    broken_cuda: bool = False
    result: bytes = b""  # What its job returned, encoded.
    dropped: str = ""  # Why it never began.

    def trouble(self, number: int, counts_losses: bool = True) -> str:
        """Why the cells that are queued behind it must not run, or ""."""
        if self.dropped:
            return self.dropped
        if self.fault or self.group.error:
            return f"cell {number} {'was stopped' if self.outcome == 'stopped' else 'failed'}"
        if self.group.left_behind and counts_losses:
            return f"cell {number} lost a rank"
        if any(use.state.startswith("cut") for use in self.group.models):  # It needs a repair.
            return f"cell {number} left a model in the middle of a step"
        return ""

    @property
    def is_cause(self) -> bool:
        """Whether the rank failed by itself, and not through Stop or another rank's fault."""
        if (fault := self.fault) is None or self.outcome == "stopped":
            return False
        # DDP and torch's C++ hand our exception on as a RuntimeError.
        wrapped = fault.name == "RuntimeError" and "CollectiveAbandoned" in fault.message
        return not (self.group.released and (wrapped or fault.name == "CollectiveAbandoned"))


def dropped(cell: int, why: str) -> CellEnd:
    text = f"The cell never began there, as {why}."
    fault = CellFault("NbdistError", text, f"NbdistError: {text}")
    return CellEnd(cell, "raised", fault, dropped=why)


class Unshown(Message, tag="cell.unshown"):
    """From an agent to a new notebook: a background cell ended, and the user has yet to see it."""

    cell: Cell
    rank: int
    end: CellEnd | Died


class StoreCall(Request[list[bytes] | None], tag="group.store"):
    operation: str
    keys: list[str]
    values: list[bytes]
    timeout: float = 0
