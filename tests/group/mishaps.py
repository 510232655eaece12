"""Runs inside the ranks: models as people have them, and faults at chosen instants."""

import contextlib
import copy
import itertools
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from tests.group.training import batch

DDP_STYLES = [
    "plain",
    "frozen",
    "tied",
    "copy",
    "hook",
    "accumulation",
    "views",
    "static",
    "unused",
]
FSDP_STYLES = ["fsdp", "fsdp frozen", "fsdp accumulation"]
FAULTS = ["stop", "forward", "backward", "step", "memory"]


class Chain(nn.Module):
    """Its layers are alike, so that gradients in the wrong bucket pass every check of shapes."""

    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(50, 48)
        self.layers = nn.Sequential(*(nn.Linear(48, 48) for _ in range(3)))
        self.head = nn.Linear(48, 50, bias=False)
        self.register_buffer("scale", torch.ones(1))
        if tied:
            self.head.weight = self.words.weight

    def forward(self, words):
        hidden = self.words(words)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden) * self.scale


def loss(model, words):
    return (model(words) - words[:, None] / 50).square().mean()


def shard(net, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in net.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Trial:
    def __init__(self, style, device):
        self.style, self.device = style, device
        self.is_sharded = style.startswith("fsdp")
        self.pieces = 2 if "accumulation" in style else 1
        self.net = Chain(tied=style == "tied").to(device)
        if self.is_sharded:
            self.net.layers[1].requires_grad_("frozen" not in style)
            self.model = shard(self.net, device)
        else:
            self.model = self._wrap()
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.05)

    def _wrap(self):
        model = DistributedDataParallel(
            self.net,
            bucket_cap_mb=None if self.style == "compiled" else 0.005,
            find_unused_parameters=self.style == "unused",
            static_graph=self.style == "static",
            gradient_as_bucket_view=self.style == "views",
        )
        if self.style in ("frozen", "unused"):
            self.net.layers[1].requires_grad_(False)
        if self.style == "copy":
            self.original, model = model, copy.deepcopy(model)
            self.net = model.module
        if self.style == "hook":
            model.register_comm_hook(None, default_hooks.allreduce_hook)
        if self.style == "compiled" and hasattr(torch.cuda, "simulated"):
            # The compiler saves the card's generator, and a simulated card uses the CPU's.
            torch.cuda.get_rng_state = lambda device="cuda": torch.get_rng_state()
            torch.cuda.set_rng_state = lambda state, device="cuda": None
        return torch.compile(model, backend="aot_eager") if self.style == "compiled" else model

    def _syncing(self, syncs):
        if self.is_sharded:
            self.model.set_requires_gradient_sync(syncs)
        return contextlib.nullcontext() if syncs or self.is_sharded else self.model.no_sync()

    def backward(self, number):
        self.optimizer.zero_grad()
        for piece in range(self.pieces):
            with self._syncing(piece == self.pieces - 1):
                words = batch(number * 2 + piece, dist.get_rank(), self.device)
                loss(self.model, words).backward()

    def step(self, number):
        self.backward(number)
        self.optimizer.step()

    def gradient_error(self, number):
        """The largest gap to one process's gradients on the combined batch, relative to those."""
        self.backward(number)
        alone = Chain(tied=self.style == "tied").to(self.device)
        pairs = list(zip(self.net.parameters(), alone.parameters(), strict=True))
        with torch.no_grad():
            for mine, other in pairs:
                other.copy_(whole(mine))
        for piece in range(self.pieces):
            ranks = range(dist.get_world_size())
            words = torch.cat([batch(number * 2 + piece, rank, self.device) for rank in ranks])
            loss(alone, words).backward()
        gaps = [
            (whole(mine.grad) - other.grad).abs().max() / other.grad.abs().max()
            for mine, other in pairs
            if mine.requires_grad
        ]
        self.optimizer.step()
        return torch.stack(gaps).nan_to_num(1e9).max().item()

    def train_into(self, fault, step, instant):
        """Three steps, with the fault in one of them. `instant` is a fraction of that step."""
        for number in range(3):
            with (
                getattr(self, f"_{fault}")(instant) if number == step else contextlib.nullcontext()
            ):
                self.step(number)

    def _stop(self, instant):
        return self._at_call(instant, lambda: signal.raise_signal(signal.SIGINT))

    @contextlib.contextmanager
    def _at_call(self, instant, action):
        """Python takes an interrupt as a function begins, so this reaches nearly every place."""
        calls_in_a_step = 5000 * self.pieces if self.is_sharded else 450 + 200 * self.pieces
        calls, chosen = itertools.count(), int(instant * calls_in_a_step)

        def on_event(frame, event, _):
            if event == "call" and next(calls) == chosen:
                action()

        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _layer(self, instant):
        return self.net.layers[int(instant * 3)]

    def _forward(self, instant):
        return self._layer(instant).register_forward_hook(fail)

    def _backward(self, instant):
        if self.style == "compiled":  # A new hook on a module would not be compiled in.
            return self._layer(instant).weight.register_hook(fail)

        def spoil(layer, inputs, output):
            output.register_hook(fail)

        return self._layer(instant).register_forward_hook(spoil)

    def _step(self, instant):
        before, after = (
            self.optimizer.register_step_pre_hook,
            self.optimizer.register_step_post_hook,
        )
        return (before if instant < 0.5 else after)(fail)

    @contextlib.contextmanager
    def _memory(self, instant):
        card = getattr(torch.cuda, "simulated", None)
        if card is None:
            with self._layer(instant).register_forward_pre_hook(run_out_of_memory):
                yield
            return
        self.optimizer.zero_grad()
        card.limit_bytes(card.used_bytes() + int(instant * 60_000))
        yield  # The card stays full until the next cell, through the recovery.


def fail(*_):
    raise ZeroDivisionError("a mistake")


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


def free_the_card():
    if card := getattr(torch.cuda, "simulated", None):
        card.limit_bytes()
