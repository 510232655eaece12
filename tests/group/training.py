"""Runs inside the ranks: training on all of them, beside one process on the combined batch."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    """With small buckets, its gradients make both inline and large all_reduces."""

    def __init__(self, spare=False, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(50, 16, sparse=sparse)
        self.layers = nn.Sequential(
            nn.Linear(16, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 1)
        )
        self.spare = nn.Linear(3, 3) if spare else None
        self.register_buffer("scale", torch.ones(1))

    def forward(self, words):
        return self.layers(self.words(words)) * self.scale


def batch(step, rank, device="cpu"):
    generator = torch.Generator().manual_seed(step * 100 + rank)
    return torch.randint(0, 50, (4,), generator=generator).to(device)


def loss(model, words):
    return (model(words).float().squeeze(1) - words / 50).square().mean()


class Training:
    def __init__(self, style="plain", device="cpu"):
        self.style, self.device = style, device
        net = Net(spare=style == "unused", sparse=style == "sparse").to(device)
        self.alone = copy.deepcopy(net)
        if style == "fsdp":
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
            fully_shard(net.layers, mesh=mesh)
            self.model = fully_shard(net, mesh=mesh)
        else:
            self.model = DistributedDataParallel(
                net,
                bucket_cap_mb=None if style == "compiled" else 0.01,
                find_unused_parameters=style == "unused",
                static_graph=style == "static",
                gradient_as_bucket_view=style == "views",
            )
        if style == "compiled":
            self.model = torch.compile(self.model, backend="aot_eager")
        if style == "hook":
            self.model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        self.optimizers = [
            torch.optim.SGD(at.parameters(), 0.05) for at in (self.model, self.alone)
        ]

    def step(self, number, midway=lambda: None):
        rank, size = dist.get_rank(), dist.get_world_size()
        pieces = [number, number + 50] if self.style == "no_sync" else [number]
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        for piece in pieces:
            syncing = contextlib.nullcontext() if piece == pieces[-1] else self.model.no_sync()
            kind, mixed = torch.device(self.device).type, self.style == "amp"
            with syncing:
                with torch.autocast(kind, enabled=mixed):
                    mine = loss(self.model, batch(piece, rank, self.device))
                midway()
                mine.backward()
            combined = torch.cat([batch(piece, other, self.device) for other in range(size)])
            loss(self.alone, combined).backward()
        for optimizer in self.optimizers:
            optimizer.step()

    def difference(self):
        """The largest gap to the single process, as a fraction of how far training has moved."""
        start = Net(spare=self.style == "unused").to(self.device)
        gap = moved = 0.0
        for mine, alone, first in zip(
            self.model.parameters(), self.alone.parameters(), start.parameters(), strict=True
        ):
            whole = mine.full_tensor() if self.style == "fsdp" else mine
            gap = max(gap, (whole - alone).abs().max().item())
            moved = max(moved, (alone - first).abs().max().item())
        return gap / moved


TOLERANCES = {
    **dict.fromkeys(["plain", "no_sync", "unused", "static", "views", "sparse", "fsdp"], 1e-4),
    "hook": 1e-2,
    "amp": 1e-1,
}


def train(style="plain", device="cpu"):
    training = Training(style, device)
    for number in range(4):
        training.step(number)
    return training.difference()
