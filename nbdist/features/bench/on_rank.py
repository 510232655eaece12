"""`%dist_bench`'s measurements. Every rank runs them together, as a cell."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
import torch.distributed as dist

from nbdist.features.bench.messages import Measure, Measured, PairSpeed, Timing
from nbdist.rank.rank_host import RankHost

_SIZES = [1 << power for power in range(10, 27, 2)]  # 1 KiB to 64 MiB.
_PAIR_SIZES = _SIZES[3:-1]
# Sizes stop growing once one takes this long, so that Wi-Fi is measured as soon as a cable.
_LONG_SECONDS, _LONG_PAIR_SECONDS = 0.5, 0.2
_SECONDS_PER_SIZE = 0.1
_MAX_REPEATS = 15
_TAG = 0x6E62_6469  # So that an irecv which the user left pending takes no ping.


def install(host: RankHost) -> None:
    host.serve_job(Measure, lambda job: measure(job.pairs, host.device))


def measure(pairs: Sequence[tuple[int, int]], device: torch.device) -> Measured:
    """A pair's speed is reported by its first rank."""
    rank, speeds = dist.get_rank(), []
    for pair in pairs:  # One at a time, since they may share a cable.
        # A group of their own: send and recv do not use the transport that collectives do.
        group = None if dist.get_world_size() == 2 else dist.new_group(list(pair))
        if rank in pair:
            try:
                speeds.append(_measure_pair(pair, group, device))
            finally:
                if group is not None:
                    dist.destroy_process_group(group)
        dist.barrier()
    timings = _by_size(dist.all_reduce, _SIZES, _LONG_SECONDS, None, device)
    return Measured([speed for speed in speeds if speed.ranks[0] == rank], timings)


def _measure_pair(
    pair: tuple[int, int], group: dist.ProcessGroup | None, device: torch.device
) -> PairSpeed:
    def there_and_back(tensor: torch.Tensor) -> None:
        for source in pair:
            dist.broadcast(tensor, source, group)

    # Not two broadcasts: under the guard each of those crosses the link in both directions.
    def ping(tensor: torch.Tensor) -> None:
        first, second = pair
        if dist.get_rank() == first:
            dist.send(tensor, second, group, _TAG)
            dist.recv(tensor, second, group, _TAG)
        else:
            dist.recv(tensor, first, group, _TAG)
            dist.send(tensor, first, group, _TAG)

    round_trip = _by_size(ping, [4], _LONG_PAIR_SECONDS, group, device)[0].seconds
    largest = _by_size(there_and_back, _PAIR_SIZES, _LONG_PAIR_SECONDS, group, device)[-1]
    return PairSpeed(pair, round_trip, 2 * largest.nbytes / largest.seconds)


def _by_size(
    operation: Callable[[torch.Tensor], object],
    sizes: Sequence[int],
    long_seconds: float,
    group: dist.ProcessGroup | None,
    device: torch.device,
) -> list[Timing]:
    def slowest(seconds: float) -> float:
        """The same on every member, so that they all repeat and stop alike."""
        agreed = torch.tensor([seconds], device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
        return agreed.item()

    timings = []
    for nbytes in sizes:
        once = partial(
            _time, operation, torch.zeros(nbytes // 4, dtype=torch.float32, device=device)
        )
        warm_up = slowest(once())  # It may allocate buffers, or connect.
        repeats = min(max(2, int(_SECONDS_PER_SIZE / warm_up)), _MAX_REPEATS)
        timings.append(Timing(nbytes, slowest(median(once() for _ in range(repeats)))))
        if timings[-1].seconds > long_seconds:
            break
    return timings


def _time(operation: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> float:
    started = time.perf_counter()
    operation(tensor)
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    return time.perf_counter() - started
