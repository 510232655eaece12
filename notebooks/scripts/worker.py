"""Join the notebook's store and gather a tensor from every rank. Plain torch, with no nbdist.

Run `%dist_store` in the notebook, then on each PC, each with its own rank:

    python worker.py --address 192.168.1.20 --world-size 2 --rank 0

MASTER_ADDR, MASTER_PORT, WORLD_SIZE and RANK stand in for the flags.
"""

import argparse
import os
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--address", default=os.getenv("MASTER_ADDR"), help="the notebook's")
    parser.add_argument("--port", type=int, default=os.getenv("MASTER_PORT", "12355"))
    parser.add_argument("--world-size", type=int, default=os.getenv("WORLD_SIZE", "2"))
    parser.add_argument("--rank", type=int, default=os.getenv("RANK"))
    parser.add_argument("--interface", help="the adapter for Gloo, such as Ethernet or eth0")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for others")
    arguments = parser.parse_args()
    if arguments.address is None or arguments.rank is None:
        parser.error("give --address and --rank, or set MASTER_ADDR and RANK")
    if not 0 <= arguments.rank < arguments.world_size:
        parser.error(f"--rank must be from 0 to {arguments.world_size - 1}")
    return arguments


def wait_for_store(address: str, port: int, seconds: float) -> None:
    """TCPStore retries too, but says nothing useful meanwhile, and ignores Ctrl+C."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((address, port), timeout=3).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"No store at {address}:{port}. Run %dist_store in the notebook.")
            print(f"Waiting for the store at {address}:{port} ({error})", flush=True)
            time.sleep(2)


def main() -> None:
    arguments = parse_arguments()
    rank, world_size = arguments.rank, arguments.world_size
    timeout = timedelta(seconds=arguments.timeout)
    if arguments.interface:
        # Otherwise Gloo offers whatever this PC's name resolves to, which may be loopback.
        os.environ["GLOO_SOCKET_IFNAME"] = arguments.interface

    wait_for_store(arguments.address, arguments.port, arguments.timeout)
    store = dist.TCPStore(
        arguments.address,
        arguments.port,
        world_size,
        is_master=False,
        timeout=timeout,
        use_libuv=torch.__version__ >= "2.16",  # Earlier Windows builds have no libuv.
    )
    print(f"[rank {rank}] connected; waiting for the other ranks", flush=True)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)

    mine = torch.tensor([rank * 100, rank * 100 + 10, rank * 100 + 20])
    everyone = [torch.zeros_like(mine) for _ in range(world_size)]
    dist.all_gather(everyone, mine)
    print(f"[rank {rank}] gathered={[tensor.tolist() for tensor in everyone]}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
