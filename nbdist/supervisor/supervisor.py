"""Runs an agent for each notebook, on that notebook's own nbdist.

An agent ends by itself once it has neither a notebook nor ranks. Whenever a notebook has no agent,
it is given a new one. So that one rule starts agents, replaces a crashed one, and updates them.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import structs

from nbdist.agent.finding_notebook import NotebookAddress
from nbdist.agent.offer import Offer
from nbdist.errors import NbdistError, describe
from nbdist.machine import own_package
from nbdist.machine.processes import describe_exit
from nbdist.protocol import supervision as s
from nbdist.protocol.updates import CodeOffer, CodeRequest
from nbdist.supervisor import updating
from nbdist.supervisor.agent_process import AgentProcess
from nbdist.wording import notebook_title

_UNNAMED = {"notebook": "", "port": 0, "ranks": 0}
_STOP_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 60


class Supervisor:
    def __init__(
        self, offer: Offer, machine_name: str, say: Callable[[str], None], may_give_up: bool
    ) -> None:
        self._offer, self._machine_name, self._say = offer, machine_name, say
        self._may_give_up = may_give_up  # Until a notebook has let this machine in.
        self._agents: list[AgentProcess] = []  # Replaced, never changed: many threads read it.
        self._lock = threading.Lock()
        self._copies = updating.Copies()
        self._last_good = own_package.ROOT
        self._failure = ""
        self._failures_in_a_row = 0
        self._closed = False

    @property
    def is_idle(self) -> bool:
        return not self._agents

    def serves(self, key: bytes, port: int) -> bool:
        return self._closed or any(
            it.is_for(key, port) and not (it.state and it.state.displaced) for it in self._agents
        )

    def retire(self) -> bool:
        """Starts no more agents, and ends those with no ranks. True once none has any."""
        self._closed = True
        for agent in self._agents:
            if not (agent.state and agent.state.ranks):
                agent.stop(_STOP_SECONDS)
        return not any(it.state and it.state.ranks for it in self._agents)

    def serve(self, notebook: NotebookAddress) -> None:
        agent = AgentProcess(notebook)
        with self._lock:
            self._agents = [*self._agents, agent]
        threading.Thread(target=self._attend, args=[agent], daemon=True).start()

    def check(self) -> None:
        """Raises NbdistError if this machine is of no use to any notebook that it has found."""
        if not self._may_give_up:
            return
        refusals = [it.state.refusal if it.state else "" for it in self._agents]
        if self._failure or (refusals and all(refusals)):
            raise NbdistError(self._failure or refusals[0])

    def close(self) -> None:
        self._closed = True
        for agent in self._agents:
            agent.stop(_STOP_SECONDS)

    def _attend(self, agent: AgentProcess) -> None:
        began = time.monotonic()
        try:
            problem = self._run(agent)
        except ConnectionError:  # It is found again when it is back.
            problem = ""
        except Exception as error:
            problem = describe(error)
        if problem and not agent.state and self._may_give_up:
            self._failure = problem
        elif problem and not self._closed:
            self._say(problem)
        agent.state = None
        self._tell_of_others()
        has_failed_soon = problem and time.monotonic() - began < _LONGEST_PAUSE_SECONDS
        self._failures_in_a_row = self._failures_in_a_row + 1 if has_failed_soon else 0
        time.sleep(min(_LONGEST_PAUSE_SECONDS, max(0, self._failures_in_a_row - 1) ** 2))
        with self._lock:
            self._agents = [it for it in self._agents if it is not agent]

    def _run(self, agent: AgentProcess) -> str:
        """The whole life of an agent. Gives what went wrong, if anything did."""
        copies = self._copies.by_digest()
        offer, package = updating.ask(agent.notebook, CodeRequest(list(copies)))
        if offer is None:  # The agent explains that the releases differ.
            return self._run_from(own_package.ROOT, agent, CodeOffer("", [], ""))
        try:
            root = copies.get(offer.digest) or self._install(offer, package)
        except NbdistError as error:
            problem = str(error)
        else:
            problem = self._run_from(root, agent, offer)
            if agent.state or self._closed or root == own_package.ROOT:
                return problem
            if self._last_good == root:
                self._last_good = own_package.ROOT
            if not any(it.state and it.root == root for it in self._agents):
                updating.remove(root)  # So that the next try starts afresh.
        self._may_give_up = False  # The user mends this from the notebook.
        self._say(f"The notebook's nbdist does not run here, so the old one stays.\n{problem}")
        updating.tell_problem(agent.notebook, offer, problem)
        return self._run_from(
            self._last_good, agent, CodeOffer(s.FAILED_UPDATE, [], offer.notebook)
        )

    def _install(self, offer: CodeOffer, package: bytes) -> Path:
        self._say("The notebook has another nbdist. Installing it beside this one.")
        in_use = [self._last_good, *(it.root for it in self._agents)]
        return self._copies.install(offer, package, in_use)

    def _run_from(self, root: Path, agent: AgentProcess, code: CodeOffer) -> str:
        if self._closed:
            return ""
        address, port, key = agent.notebook
        launch = s.AgentLaunch(
            address=address,
            port=port,
            notebook_key=key.decode(),
            machine_name=self._machine_name,
            notebook=code.notebook,
            digest=code.digest,
            gpus=self._offer.gpus,
            device=self._offer.device,
            first_rank=self._offer.first_rank,
            interface=self._offer.address,
            names_gpus=self._offer.names_gpus,
        )
        updating.note_use(root)
        status = agent.run(root, launch, partial(self._on_report, agent))
        how = describe_exit(status)
        if not agent.state:
            return f"{agent.early_output}An agent could not start ({how})."
        return f"An agent died with {how}, with its ranks. Starting another." if status else ""

    def _on_report(self, agent: AgentProcess, report: s.Report) -> None:
        match report:
            case s.AgentNews(text):
                self._say_for(agent, text)
            case s.AgentState():
                self._last_good = agent.root
                if report.attached:
                    self._may_give_up = False
                if report.refusal and (len(self._agents) > 1 or not self._may_give_up):
                    self._say_for(agent, report.refusal)
                self._tell_of_others()
            case s.EndAbandoned(port):
                for other in self._agents:
                    is_meant = other.is_for(agent.notebook.key, port)
                    if is_meant and other.state and other.state.abandoned:
                        self._say_for(other, "Another notebook has ended these ranks.")
                        other.stop(_STOP_SECONDS)

    def _say_for(self, agent: AgentProcess, text: str) -> None:
        if len(self._agents) > 1 and agent.state:
            text = f"[{notebook_title(agent.state.notebook, agent.state.port)}] {text}"
        self._say(text)

    def _tell_of_others(self) -> None:
        with self._lock:
            states = {agent: state for agent in self._agents if (state := agent.state)}
            for agent in states:
                laptop = agent.notebook.key  # Another's notebooks are not its to see or to end.
                others = [
                    state if it.notebook.key == laptop else structs.replace(state, **_UNNAMED)
                    for it, state in states.items()
                    if it is not agent
                ]
                agent.tell(s.OtherAgents(others))
