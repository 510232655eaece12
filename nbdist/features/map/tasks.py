"""The notebook's side of a round's tasks: most go ahead as a file, and the rest on request."""

from collections.abc import Sequence
from typing import Any

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.disk.copying import describe_file, explained
from nbdist.errors import NbdistError
from nbdist.features.map import folders, records
from nbdist.features.map import messages as m
from nbdist.features.map.sweep import Sweep
from nbdist.packing.payload import Packed
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.transfer.copying import copy, new_transfer
from nbdist.transfer.files import FileSource
from nbdist.transfer.progress import ProgressPanel
from nbdist.wording import brief_size, counted

# What every machine takes ahead. No work begins before that has arrived, so a map that the user
# waits for takes less.
AHEAD_BYTES = 32 * 2**20
BACKGROUND_BYTES = 2**30


class Tasks:
    def __init__(
        self, items: Sequence[Any], wanted: list[int], batch: int | None, function: Packed | None
    ) -> None:
        self._items, self._wanted, self._batch, self._function = items, wanted, batch, function
        self.count = len(range(0, len(wanted), batch or 1))

    def send_ahead(
        self, host: ClusterHost, sweep: Sweep, ranks: Sequence[int], background: bool
    ) -> None:
        name = folders.tasks_name(sweep.ticket.rounds)
        is_all = self._write(sweep, name, BACKGROUND_BYTES if background else AHEAD_BYTES)
        if background and not is_all:
            raise NbdistError(
                f"The function and the items come to over {brief_size(BACKGROUND_BYTES)}, the most "
                "that a machine takes ahead. Send the data with %dist_upload or %dist_push and map "
                "over file names or indexes, or leave out --background."
            )
        members = {it.id: it for it in map(host.membership.member_of, ranks) if not it.local}
        if not members:
            return
        sweep.ticket.machines |= {it.key.hex(): it.host.name for it in members.values()}
        sweep.save()
        with ProgressPanel(host.screen, "Sending the items", "No item was begun.") as progress:
            file = describe_file(sweep.folder, name, progress.advance)
            source = FileSource(sweep.folder, [file])
            progress.total = source.size * len(members)
            for agent in map(host.messenger.to_agent, members.values()):
                with new_transfer(agent) as transfer:
                    agent.ask(m.ExpectTasks(transfer, sweep.id, file))
                    copy(transfer, source, agent, source.size, progress.advance)
        progress.finish_if_shown(f"Sent the items to {counted(len(members), 'machine')}.")
        if not is_all:
            host.screen.say(
                f"The machines took {brief_size(AHEAD_BYTES)} ahead, and need the laptop awake for "
                f"the rest. With --background they take {brief_size(BACKGROUND_BYTES)}."
            )

    def _write(self, sweep: Sweep, name: str, limit: int) -> bool:
        """Whether all of them fitted."""
        tasks, offsets = range(m.FUNCTION if self._function else 0, self.count), {}
        folders.remove_tasks(sweep.folder)
        with explained("write", sweep.folder / name):
            sweep.folder.mkdir(exist_ok=True)
            with open(sweep.folder / name, "wb") as file:
                file.write(records.FIRST_LINE)
                for task in tasks:
                    items, packed = self._pack(task)
                    if (offset := file.tell()) + packed.layout.size <= limit:
                        offsets[task] = offset
                        records.write(file, records.Header("task", items), packed)
                    elif task != m.FUNCTION:
                        break
                records.write_index(file, offsets)
        return len(offsets) == len(tasks)

    def for_request(self, tasks: list[int]) -> tuple[list[m.SentTask], Packed | None]:
        """As many as make one message, and the last one's value if that is large."""
        sent, size = list[m.SentTask](), 0
        for task in tasks:
            items, packed = self._pack(task)
            if (own := packed.layout.size) > CHUNK_BYTES:
                return [*sent, m.SentTask(items, packed.layout, b"")], packed
            sent.append(m.SentTask(items, packed.layout, bytes(packed.read(0, own))))
            if (size := size + own) > CHUNK_BYTES:
                break
        return sent, None

    def _pack(self, task: int) -> tuple[list[int], Packed]:
        if self._function and task == m.FUNCTION:
            return [], self._function
        if self._batch is None:
            item = self._wanted[task]
            return [item], Packed({f"items[{item}]": self._items[item]})
        items = self._wanted[task * self._batch : (task + 1) * self._batch]
        try:
            return items, Packed({"batch": [self._items[item] for item in items]})
        except NbdistError:
            for item in items:  # So that the error names the item.
                Packed({f"items[{item}]": self._items[item]})
            raise
