import pytest

from tests.support.windows import windows_python
from tests.support.workers import init_line, joined

DEFINITIONS = """
import dataclasses, torch
from torch.utils.data import DataLoader, Dataset

SCALE, offset = torch.tensor(10), 0

class Scaled(Dataset):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return self.transform(index) * SCALE + offset

@dataclasses.dataclass
class Batch:
    values: torch.Tensor

def collate(items):
    return Batch(torch.stack(items))

def set_offset(worker):
    global offset
    offset = 1
"""
LOADING = """
loader = DataLoader(
    Scaled(lambda index: index**2), batch_size=2, collate_fn=collate, num_workers=1,
    worker_init_fn=set_offset, multiprocessing_context={context!r},
)
print([(type(batch) is Batch, batch.values.tolist()) for batch in loader])
"""
BATCHES = "[(True, [1, 11]), (True, [41, 91])]"


def load_from_cells(notebook, context):
    notebook.on_ranks(DEFINITIONS, "--ranks 0")
    return notebook.on_ranks(LOADING.format(context=context), "--ranks 0").lines[-1]


def load_from_a_script(notebook, context):
    script = notebook.folder / "loads.py"
    script.write_text(DEFINITIONS + LOADING.format(context=context))
    return notebook.run("%dist_run loads.py").lines[-1]


def test_spawned_workers_load_what_cells_define(local):
    assert load_from_cells(local, "spawn") == f"[rank 0] {BATCHES}"


@pytest.mark.slow
def test_spawned_workers_load_what_a_script_defines(remote):
    (remote.workers[0].folder / "loads.py").write_text("raise SystemExit('a stale copy ran')")

    assert load_from_a_script(remote, "spawn") == f"[ranks 0-1] {BATCHES}"


@pytest.mark.slow
def test_loaders_work_on_windows(notebook, tmp_path):
    pc = {"python": windows_python()}
    with joined(notebook, init_line(1, "--device cpu"), tmp_path, pc) as (_, started):
        assert "Windows" in started.text

        assert load_from_cells(notebook, None) == f"[rank 0] {BATCHES}"
        assert load_from_a_script(notebook, None) == f"[rank 0] {BATCHES}"
