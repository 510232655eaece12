"""An ordinary torchrun script that times DDP steps of a model with 10 million parameters."""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--float16", action="store_true")
arguments = parser.parse_args()

dist.init_process_group("gloo")
layers = [layer for _ in range(10) for layer in (torch.nn.Linear(1000, 1000), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
if arguments.float16:
    model.register_comm_hook(None, fp16_compress_hook)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
batch = torch.randn(64, 1000)

times = []
for _ in range(3 + arguments.steps):
    started = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    times.append(time.perf_counter() - started)
if dist.get_rank() == 0:
    print("seconds", statistics.median(times[3:]))
dist.destroy_process_group()
