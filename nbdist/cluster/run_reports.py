"""Filing what the ranks print, show and ask under the run that it belongs to. On the I/O thread."""

from nbdist.cluster.run_table import RunTable
from nbdist.net.dispatcher import Caller, Dispatcher
from nbdist.protocol import messages as m


class RunReports:
    def __init__(self, runs: RunTable, dispatcher: Dispatcher) -> None:
        self._runs = runs
        dispatcher.on(m.Text, self._on_text)
        dispatcher.on(m.Display, self._on_display)
        dispatcher.on(m.Clear, self._on_clear)
        dispatcher.on(m.Prompt, self._on_prompt)
        dispatcher.on(m.Activity, self._on_activity)

    def _on_text(self, text: m.Text, caller: Caller) -> None:
        run = self._runs.run_for(text.cell, caller.rank)
        self._runs.logs.write(caller.rank, run.cell.number if run else 0, text.text)
        if run:
            with run.output.editing(run.number_then(caller.rank)) as transcript:
                transcript.write(text.stream, text.text, text.blocks)

    def _on_display(self, display: m.Display, caller: Caller) -> None:
        if display.update:
            for run in self._runs.kept():
                rank = run.number_then(caller.rank)
                run.output.update(rank, display.data, display.metadata, display.id)
        elif target := self._runs.run_for(display.cell, caller.rank):
            self._runs.logs.write(
                caller.rank, target.cell.number, f"{display.data.get('text/plain')}\n"
            )
            with target.output.editing(target.number_then(caller.rank)) as transcript:
                transcript.display(display.data, display.metadata, display.id)

    def _on_clear(self, clear: m.Clear, caller: Caller) -> None:
        if run := self._runs.find(clear.cell):
            with run.output.editing(run.number_then(caller.rank)) as transcript:
                transcript.clear(clear.wait)

    def _on_prompt(self, prompt: m.Prompt, caller: Caller) -> None:
        run = self._runs.run_on(caller.rank)
        if run is None:
            caller.fail("input() works only while a cell is running.")
            return
        run.prompts.append((prompt, caller))
        run.bell.put(None)

    def _on_activity(self, activity: m.Activity, caller: Caller) -> None:
        if run := self._runs.find(activity.cell):
            run.execution.on_activity(caller.rank, activity)
