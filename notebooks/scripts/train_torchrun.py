"""Fit a line with DistributedDataParallel. Runs unchanged under torchrun and under %dist_run.

    %dist_run scripts/train_torchrun.py --steps 100

For torchrun, `%dist_etcd` prints the line for each PC.
"""

import argparse
import os
import socket

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import nbdist


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a line with DistributedDataParallel.")
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)

    # In place of dist.init_process_group("gloo"), whose CUDA all_reduce can crash on Windows.
    nbdist.init_process_group()
    rank, world_size = dist.get_rank(), dist.get_world_size()

    def say(text: str) -> None:
        print(f"[rank {rank}] {text}", flush=True)

    say(f"world_size={world_size} device={device.type} hostname={socket.gethostname()}")
    everyone = [torch.zeros(1, dtype=torch.long, device=device) for _ in range(world_size)]
    dist.all_gather(everyone, torch.tensor([rank], device=device))
    say(f"gathered={[tensor.item() for tensor in everyone]}")

    model = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    truth = torch.tensor([[1.0], [-2.0], [3.0]], device=device)
    torch.manual_seed(rank)  # Each rank sees data of its own.
    for step in range(steps):
        inputs = torch.randn(32, 3, device=device)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs @ truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            say(f"step={step} loss={loss.item():.4f}")
    say(f"weights={[round(weight, 5) for weight in model.module.weight[0].tolist()]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
