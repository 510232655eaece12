"""The messages that start ranks, form their group and run cells."""

from typing import Any

from msgspec import Struct

from nbdist.protocol.reports import Cell, GroupReport, Outcome, Peer, Transport, Wait

# The notebook to an agent.


class Start(Struct):
    """Start whichever kernels are missing, and the `fresh` slots anew. Answered when all are up."""

    ranks: tuple[int, ...]
    env: dict[str, str]
    fresh: tuple[int, ...] = ()


class Shutdown(Struct):
    pass


class GetLoad(Struct):
    """Answered with a `Load` for each slot, even when the ranks are too busy to speak."""


class Load(Struct):
    memory: int = 0
    gpu_percent: int | None = None
    gpu_memory: int = 0
    gpu_capacity: int = 0
    errand: str = ""
    broken_cuda: bool = False


# An agent to the notebook.


class Died(Struct):
    how: str
    last_output: str


# An agent to its ranks, and back.


class NewNotebook(Struct):
    """The notebook restarted, so calls to it will never be answered."""


class Ready(Struct):
    pid: int


class InterruptSeen(Struct):
    pass


class Errand(Struct):
    """The user's code that the rank has begun to run outside a cell. Empty once it has ended."""

    name: str


class BrokenCuda(Struct):
    """Every CUDA call of this process will fail, as after a device-side assert."""


class MayPrint(Struct):
    """Answered once the notebook has caught up, or is away."""


# The notebook to a rank.


class Seat(Struct):
    """Take this place in the group, keeping the variables. Answered with `Seated`."""

    rank: int
    size: int
    host: str
    address: str
    device: str
    env: dict[str, str]
    reset: bool = False


class Seated(Struct):
    peer: Peer
    python: str
    torch: str
    device: str
    device_name: str
    gloo_problem: str
    has_nccl: bool
    warning: str
    free_port: int
    formed: "Form | None"


class Connect(Struct):
    """Answered with the ranks that could not be dialled."""

    peers: list[Peer]
    timeout: float


class Form(Struct, frozen=True):
    transport: Transport
    generation: str
    plain: bool
    master_address: str
    master_port: int


class Execute(Struct):
    cell: Cell
    code: str


class Interrupt(Struct):
    cell: int


class StopErrand(Struct):
    """Answered with the name of the errand that was running, if one was."""


class PeerDied(Struct):
    rank: int
    why: str


class Recover(Struct):
    """Bring models back after a fault. Answered with a `Recovery`."""

    repairs: dict[str, bool] | None = None  # From `models_to_repair`. None stands for every model.


class GetStack(Struct):
    """Answered with the main thread's stack, as text."""


# A rank to the notebook.


class Text(Struct, array_like=True):
    cell: int
    stream: str
    text: str


class Display(Struct):
    cell: int
    data: dict[str, Any]
    metadata: dict[str, Any]
    id: str = ""
    update: bool = False


class Clear(Struct):
    cell: int
    wait: bool


class Prompt(Struct):
    """Answered with the line that the user types."""

    cell: int
    text: str
    password: bool


class Activity(Struct):
    cell: int
    wait: Wait | None
    lost: list[int]


class Fault(Struct, frozen=True):
    name: str
    message: str
    traceback: str
    missing: str = ""  # The variable, module or file that was not found.


class CellEnd(Struct):
    cell: int
    outcome: Outcome
    fault: Fault | None = None
    group: GroupReport = GroupReport()
    lost: list[int] = []
    lingering: bool = False  # It left threads or tasks that may print later.
    broken_cuda: bool = False


class StoreCall(Struct):
    operation: str
    keys: list[str] = []
    values: list[bytes] = []
    timeout: float = 0
