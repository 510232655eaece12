"""A loader whose dataset, batch class and functions exist only in a cell or a script."""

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
