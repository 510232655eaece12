"""The ranks of a group bring their machines' copies into step, with no word from the notebook.

The first rank in each working folder speaks for it. All make the same collective calls, whatever
goes wrong on one disk, so that an error reaches them together.
"""

import itertools
import sys
import threading
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from msgspec import Struct

from nbdist.errors import NbdistError, describe
from nbdist.features.share import messages as m
from nbdist.features.share.replica import Replica
from nbdist.features.share.rule import Rename
from nbdist.features.share.syncing import OneWaySync
from nbdist.transfer.channel import BlockingChannel
from nbdist.transfer.messages import DropTransfer, ReadChunk
from nbdist.transfer.over_group import GroupCarrier

_TAG = 2**31 - 77
_ROUNDS = 4  # Each spreads what the receivers themselves changed in the one before.
_SERVED = m.SourceRequest | ReadChunk | DropTransfer

Heard = dict[str, int]  # By the name of another copy: the serial up to which this one is in step.


class _CopySerial(Struct, array_like=True):
    copy: str
    serial: int
    heard: Heard
    renames: list[Rename]


class _RankState(Struct, array_like=True):
    serials: list[_CopySerial]  # By share. Empty from a rank that speaks for nobody.
    problem: str
    has_news: bool


class GroupSync:
    def __init__(
        self,
        group: dist.ProcessGroup,
        members: Sequence[int],
        device: torch.device,
        replicas: list[tuple[Replica, Heard]],
        who: str,
    ) -> None:
        self._replicas, self._who, self._me = replicas, who, members[group.rank()]
        # A checkpoint that is saved by a thread may sync during a barrier's sync.
        tag = _TAG + (threading.current_thread() is threading.main_thread())
        self._carrier = GroupCarrier(group, members, device, tag)
        self._problem, self._has_news = "", False

    def run(self) -> None:
        try:
            for replica, _ in self._replicas:
                replica(m.Scan("", amid_writes=False))  # The agent tells what is left out.
        except (NbdistError, OSError) as error:
            self._problem = describe(error)
        states = self._exchange_states()
        for _ in range(_ROUNDS):
            self._has_news = False
            due = _syncs_due(states)
            if not due:
                return
            for share, source, target in due:
                if self._me == source:
                    self._carrier.serve(target, _SERVED, self._replicas[share][0])
                elif self._me == target:
                    self._fetch(share, source, states)
            states = self._exchange_states()
            if not any(state.has_news for state in states.values()):
                return

    def _exchange_states(self) -> dict[int, _RankState]:
        serials = [
            _CopySerial(
                replica.copy.ledger.copy, replica.copy.ledger.serial, heard, replica.copy.renames()
            )
            for replica, heard in self._replicas
        ]
        problem = f"{self._who}: {self._problem}" if self._problem else ""
        states = self._carrier.gather(_RankState(serials, problem, self._has_news))
        if problems := [state.problem for state in states.values() if state.problem]:
            raise NbdistError(
                "\n".join(["The shared folders are not the same on all machines.", *problems])
            )
        return states

    def _fetch(self, share: int, source: int, states: dict[int, _RankState]) -> None:
        copy = states[source].serials[share].copy
        copies = [it.serials[share] for it in states.values() if it.serials]
        replica, heard = self._replicas[share]
        remote = BlockingChannel(partial(self._carrier.ask, source))
        sync = OneWaySync("", remote, BlockingChannel(replica), GroupCarrier.CHUNK_BYTES)
        sync.renames = [it for each in copies for it in each.renames]
        try:
            heard[copy] = sync.run(heard.get(copy, 0))
        except (NbdistError, OSError) as error:
            self._problem = describe(error)
        finally:
            replica.receiver.close()
        self._carrier.hang_up(source)
        for note in sync.notes:
            print(note, file=sys.stderr)
        self._has_news |= sync.has_news
        if sync.lacks_files:
            self._problem = next(iter(sync.problems.values()))


def _syncs_due(states: dict[int, _RankState]) -> list[tuple[int, int, int]]:
    """Each share, source and target between which there is news, in an order that all agree on."""
    speakers = {rank: state.serials for rank, state in states.items() if state.serials}
    return [
        (share, source, target)
        for source, target in itertools.permutations(speakers, 2)
        for share, (theirs, mine) in enumerate(zip(speakers[source], speakers[target], strict=True))
        if theirs.copy != mine.copy and mine.heard.get(theirs.copy, 0) < theirs.serial
    ]
