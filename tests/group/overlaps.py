"""Collectives whose inputs and outputs are random, overlapping views of one buffer.

The right result is plain Gloo's: all inputs are read, and then the outputs are written in order.
"""

import random

import torch
import torch.distributed as dist

from nbdist.group.call_queue import INLINE_SHARE

_LONGEST_INLINE = INLINE_SHARE // 4
LENGTHS = (3, _LONGEST_INLINE, _LONGEST_INLINE + 1, 150_000)  # The last is more than one chunk.


def _cases(size, root):
    """A rank's input and output lengths, in shares; the call; its outputs, from all inputs."""
    one, each, whole = [1], [1] * size, [size]

    def total(tensors):
        return torch.stack(list(tensors)).sum(0)

    return {
        "all_gather": (
            lambda rank: (one, each),
            lambda ins, outs: dist.all_gather(outs, ins[0]),
            lambda rank, given: [ins[0] for ins in given],
        ),
        "all_gather_into_tensor": (
            lambda rank: (one, whole),
            lambda ins, outs: dist.all_gather_into_tensor(outs[0], ins[0]),
            lambda rank, given: [torch.cat([ins[0] for ins in given])],
        ),
        "all_gather_coalesced": (
            lambda rank: ([1, 1], each * 2),
            lambda ins, outs: dist.all_gather_coalesced(
                [outs[at : at + 2] for at in range(0, 2 * size, 2)], ins
            ),
            lambda rank, given: [tensor for ins in given for tensor in ins],
        ),
        "gather": (
            lambda rank: (one, each if rank == root else []),
            lambda ins, outs: dist.gather(ins[0], outs or None, root),
            lambda rank, given: [ins[0] for ins in given] if rank == root else [],
        ),
        "scatter": (
            lambda rank: (each if rank == root else [], one),
            lambda ins, outs: dist.scatter(outs[0], ins or None, root),
            lambda rank, given: [given[root][rank]],
        ),
        "reduce_scatter": (
            lambda rank: (each, one),
            lambda ins, outs: dist.reduce_scatter(outs[0], ins),
            lambda rank, given: [total(ins[rank] for ins in given)],
        ),
        "reduce_scatter_tensor": (
            lambda rank: (whole, one),
            lambda ins, outs: dist.reduce_scatter_tensor(outs[0], ins[0]),
            lambda rank, given: [total(ins[0].chunk(size)[rank] for ins in given)],
        ),
        "all_to_all": (
            lambda rank: (each, each),
            lambda ins, outs: dist.all_to_all(outs, ins),
            lambda rank, given: [ins[rank] for ins in given],
        ),
        "all_to_all_single": (
            lambda rank: (whole, whole),
            lambda ins, outs: dist.all_to_all_single(outs[0], ins[0]),
            lambda rank, given: [torch.cat([ins[0].chunk(size)[rank] for ins in given])],
        ),
        "all_reduce_coalesced": (
            lambda rank: ([1, 1], None),  # In place.
            lambda ins, outs: dist.all_reduce_coalesced(ins, dist.ReduceOp.AVG),
            lambda rank, given: [total(column) / size for column in zip(*given, strict=True)],
        ),
    }


def _views(draw, buffer, shares, length):
    def view(count):
        step = 2 if draw.random() < 0.15 and 2 * count <= len(buffer) else 1
        last = len(buffer) - count * step
        start = draw.randint(0, last)
        if draw.random() < 0.6:  # Most views that people take begin at some rank's share.
            start -= start % length
        return buffer[start : start + count * step : step]

    return [view(share * length) for share in shares]


def run(seeds):
    """Returns the number of calls, and those that left a wrong buffer."""
    me, size = dist.get_rank(), dist.get_world_size()
    count, wrong = 0, []
    for seed in seeds:
        length = LENGTHS[seed % len(LENGTHS)]
        for name, (shares, call, outputs_of) in _cases(size, root=seed // 4 % size).items():

            def arguments(rank, seed=seed, length=length, name=name, shares=shares):
                draw = random.Random(f"{seed} {name} {rank}")
                buffer = torch.arange((size + 1.0) * length) + rank * 2.0**20
                inputs, outputs = shares(rank)
                ins = _views(draw, buffer, inputs, length)
                return (
                    buffer,
                    ins,
                    ins if outputs is None else _views(draw, buffer, outputs, length),
                )

            expected, _, outs = arguments(me)
            results = outputs_of(me, [arguments(rank)[1] for rank in range(size)])
            for output, result in zip(outs, results, strict=True):
                output.copy_(result)
            buffer, ins, outs = arguments(me)
            call(ins, outs)
            count += 1
            if not torch.equal(buffer, expected):
                wrong.append([name, length, seed])
    return count, wrong
