"""What the ranks run for the `training` part: two small models that predict Python's own source.

Each step is computed for real, and then held to `hold` seconds, as if a card had taken that long.
"""

import functools
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.utils.data import DataLoader, TensorDataset

import nbdist
from nbdist.features.compress.hook import Leftovers, four_bit_hook

CONTEXT, BATCH, SYMBOLS = 16, 4, 128
_VALIDATION = 1000  # Passages.
_AVERAGING_PERIOD = 50

torch.backends.mkldnn.enabled = False  # Setting it up costs more than so small a convolution.


class _Block(nn.Module):
    """torch's own layer costs twice the time at this size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.queries, self.mix = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        norm = functools.partial(nn.functional.layer_norm, normalized_shape=x.shape[-1:])
        heads = self.queries(norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.down(self.up(norm(x)).relu())


class Transformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.Sequential(_Block(width), _Block(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.symbols(text) + self.places.weight))


class Convolutional(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, width)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.ConstantPad1d((2, 0), 0),
                nn.Conv1d(width, width, 3),
                nn.BatchNorm1d(width),
                nn.ReLU(),
            )
            for _ in range(2)
        )
        self.head = nn.Conv1d(width, SYMBOLS, 1)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.symbols(text).transpose(1, 2)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x).transpose(1, 2)


# The rates are the best of a few tried on one PC. Every contender gets the same.
TASKS: dict[str, tuple[Callable[..., nn.Module], Callable[..., torch.optim.Optimizer]]] = {
    "transformer": (Transformer, functools.partial(torch.optim.AdamW, lr=0.005, fused=True)),
    "convolutional": (
        Convolutional,
        functools.partial(torch.optim.SGD, lr=0.18, momentum=0.9, fused=True),
    ),
}


@functools.cache
def passages() -> torch.Tensor:
    """Pieces of the standard library that do not overlap, in one shuffled order."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(file.read_bytes() for file in files))
    symbols = torch.frombuffer(text, dtype=torch.uint8).clamp(max=SYMBOLS - 1)
    pieces = symbols.unfold(0, CONTEXT + 1, CONTEXT + 1)
    return pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))].long()


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


class Training:
    """`batches` are to be shared by `steps` steps of the schedule, which falls to zero."""

    def __init__(self, task: str, seed: int, batches: int, steps: int = 0, **size: int) -> None:
        torch.manual_seed(seed)
        build, optimize = TASKS[task]
        self.model = build(**size)
        self.optimizer = optimize(self.model.parameters())
        total = steps or batches
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / (total / 20), 1 - step / total)
        )
        data = TensorDataset(passages()[_VALIDATION : _VALIDATION + batches * BATCH])
        self.loader = DataLoader(data, BATCH, shuffle=True)

    def step(self, batch: torch.Tensor, hold: float = 0, model: nn.Module | None = None) -> None:
        began = time.perf_counter()
        self.optimizer.zero_grad()
        loss_of(model or self.model, batch).backward()
        self.optimizer.step()
        self.scheduler.step()
        time.sleep(max(0, began + hold - time.perf_counter()))

    def validation_loss(self) -> float:
        with torch.no_grad():
            return loss_of(self.model.eval(), passages()[:_VALIDATION]).item()


def _measured(training: Training, work: Callable[[], object]) -> dict[str, float]:
    sent, began = psutil.net_io_counters(pernic=True), time.perf_counter()
    work()
    seconds, now = time.perf_counter() - began, psutil.net_io_counters(pernic=True)
    return {
        "seconds": seconds,
        "bytes": sum(now[name].bytes_sent - sent[name].bytes_sent for name in now if name != "lo"),
        "loss": training.validation_loss(),
    }


def together(task: str, seed: int, batches: int, hold: float, **size: int) -> dict[str, float]:
    """On one rank it is the plain loop."""
    it = Training(task, seed, batches, **size)

    def work() -> None:
        for (batch,) in nbdist.together(it.loader, it.model, it.optimizer, it.scheduler):
            it.step(batch, hold)

    return _measured(it, work)


def alone(task: str, seed: int, batches: int) -> float:
    it = Training(task, seed, batches)
    for (batch,) in it.loader:
        it.step(batch)
    return it.validation_loss()


def in_lockstep(kind: str, task: str, seed: int, steps: int, hold: float) -> dict[str, float]:
    """Ranks 0 and 1, under DDP with some hook or under torch's periodic averaging."""
    group = dist.new_group([0, 1], use_local_synchronization=True)
    it = Training(task, seed, 2 * steps, steps)
    averager = model = None
    if kind == "post-local SGD":
        averager = PeriodicModelAverager(_AVERAGING_PERIOD, _AVERAGING_PERIOD - 1, group)
    else:
        model = nn.parallel.DistributedDataParallel(it.model, process_group=group)
        if kind == "DDP, float16":
            model.register_comm_hook(group, default_hooks.fp16_compress_hook)
        elif kind == "DDP, PowerSGD":
            state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif kind == "DDP, --compress":
            model.register_comm_hook(Leftovers(group, lambda: True), four_bit_hook)
    batches = [batch for (batch,) in it.loader][dist.get_rank() :: 2]

    def work(share: list[torch.Tensor]) -> None:
        for batch in share:
            # The exchange would overlap a card's backward pass at best, so it does here.
            it.step(batch, hold, model)
            if averager:
                averager.average_parameters(it.model.parameters())

    work(batches[:3])  # DDP orders its buckets, and PowerSGD starts.
    found = _measured(it, functools.partial(work, batches[3:]))
    dist.destroy_process_group(group)
    return found | {name: found[name] / (steps - 3) for name in ("seconds", "bytes")}


def at_size(millions: int, batches: int, hold: float) -> dict[str, float]:
    """The cost of a pass alone: a stack of layers whose weights only drift."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(millions)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    process = psutil.Process()
    peak = before = process.memory_info().rss
    began = time.perf_counter()
    for _ in nbdist.together(DataLoader(range(batches)), model, optimizer):
        due = time.perf_counter() + hold
        optimizer.step()
        peak = max(peak, process.memory_info().rss)
        time.sleep(max(0, due - time.perf_counter()))
    return {"seconds": time.perf_counter() - began, "bytes": peak - before}
