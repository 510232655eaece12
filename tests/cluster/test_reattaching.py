"""Who gets the seats after the notebook's kernel restarts."""

import pytest

from tests.support.workers import SUM, init_line, joined

pytestmark = pytest.mark.slow

MODEL = "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))"
STEP = """
model.zero_grad(); model(torch.tensor([rank + 1.0])).backward()
print(model.module.weight.grad.item())
"""


def test_machines_with_variables_get_their_seats_however_late_they_come(notebook, tmp_path):
    init = init_line(3, "--device cpu")
    options = [{"arguments": ["--procs", "1"]}] * 3
    with joined(notebook, init, tmp_path, *options) as (removed, _, last, _):
        notebook.on_ranks(f"was = rank\n{MODEL}")
        notebook.run("%dist_remove 0")
        removed.wait_for_text("removed this machine's ranks")
        init, late = init.replace("--remote 3", "--remote 2"), last.agents[0]

        def assert_all_are_back():
            cell = notebook.on_ranks(f"print(was); {SUM}")
            assert cell.lines[-3:] == ["[rank 0] 1", "[rank 1] 2", "[ranks 0-1] 3"]
            assert notebook.on_ranks(STEP).text == "[ranks 0-1] 1.5"

        def restart_without_the_last():
            late.suspend()
            notebook.restart()
            assert "No variables yet on rank 1" in notebook.run(init).text

        def wait_for_notice(text):
            notebook.pump_until(lambda: text in notebook.run("%dist_status").text, text)

        notebook.restart()
        assert "Re-attached to ranks 0-1" in notebook.run(init).text
        assert_all_are_back()

        restart_without_the_last()
        late.resume()
        wait_for_notice("came back with its variables")
        assert_all_are_back()

        restart_without_the_last()
        notebook.run("pushed = 7\n%dist_push pushed --ranks 1")
        late.resume()
        wait_for_notice("still holds the variables of what was rank 1")
        notebook.run(init.replace("--remote 2", "--remote 3"))
        cell = notebook.on_ranks("print(globals().get('was') or pushed)")
        assert cell.lines == ["[rank 0] 1", "[rank 1] 7", "[rank 2] 2"]
