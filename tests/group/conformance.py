"""Runs inside the ranks: seeded calls of every operation, checked against local arithmetic.

Every rank draws the same case, and can make every other rank's input, so it knows what to expect.
"""

import functools
import random

import torch
import torch.distributed as dist

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
MOVABLE = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.float8_e4m3fn, torch.uint16]
REDUCTIONS = {
    "SUM": (torch.add, [*FLOATS, *INTEGERS, torch.bool, torch.complex64]),
    "AVG": (torch.add, [*FLOATS, torch.complex128]),
    "PREMUL_SUM": (torch.add, FLOATS),
    "PRODUCT": (torch.mul, FLOATS + INTEGERS),
    "MIN": (torch.minimum, FLOATS + INTEGERS),
    "MAX": (torch.maximum, [*FLOATS, *INTEGERS, torch.bool]),
    "BAND": (torch.bitwise_and, [*INTEGERS, torch.bool]),
    "BOR": (torch.bitwise_or, [*INTEGERS, torch.bool]),
    "BXOR": (torch.bitwise_xor, INTEGERS),
}
SMALL_SHAPES = [(), (0,), (1,), (7,), (3, 0), (2, 3), (2, 1, 5), (1000,)]
LARGE_SHAPES = [(70_001,), (301, 257)]  # Too large to ride inside the check, in any dtype.
UNTOUCHED = 7


class Case:
    def __init__(self, seed, device, group, reducing):
        self.draw = draw = random.Random(seed)
        self.seed, self.device, self.group = seed, device, group
        self.me, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.members = range(self.size)
        self.root = draw.randrange(self.size)
        self.global_root = dist.get_process_group_ranks(group or dist.group.WORLD)[self.root]
        self.reduction = draw.choice(list(REDUCTIONS))
        dtypes = REDUCTIONS[self.reduction][1] if reducing else MOVABLE
        if torch.device(device).type == "mps":
            dtypes = [at for at in dtypes if at in (torch.float32, torch.int32, torch.int64)]
        self.dtype = draw.choice(dtypes or [torch.float32])
        self.shape = draw.choice(LARGE_SHAPES if seed % 2 else SMALL_SHAPES)
        self.own = random.Random(f"{seed} {self.me}")  # Strides and blocking may differ by rank.
        self.gaps = []
        self.value = functools.cache(self._value)  # Nothing changes one: `place` copies it.

    @property
    def op(self):
        if self.reduction == "PREMUL_SUM":
            return dist._make_nccl_premul_sum(0.5)
        return getattr(dist.ReduceOp, self.reduction)

    def _value(self, rank, index=0, shape=None):
        """Small whole numbers, so that any order of adding them gives the same result."""
        generator = torch.Generator().manual_seed(self.seed * 10_000 + rank * 100 + index)
        whole = torch.randint(0, 4, self.shape if shape is None else shape, generator=generator)
        if self.dtype.is_complex:
            return (whole * (1 + 2j)).to(self.dtype)
        return (whole > 1 if self.dtype is torch.bool else whole).to(self.dtype)

    def reduced(self, index=0):
        terms = [self.value(rank, index) for rank in self.members]
        total = functools.reduce(REDUCTIONS[self.reduction][0], terms)
        divisor = {"AVG": self.size, "PREMUL_SUM": 2}.get(self.reduction)
        return total / divisor if divisor else total

    def place(self, value):
        """The same values on the device: contiguous, with gaps, or transposed."""
        style = self.own.choice(["plain", "plain", "gaps", "transposed"])
        if style == "gaps":
            wide = torch.full((*value.shape, 2), UNTOUCHED).to(value.dtype).to(self.device)
            self.gaps.append(wide[..., 0])
            return wide[..., 1].copy_(value)
        if style == "transposed" and value.dim() > 1:
            return value.transpose(0, -1).contiguous().to(self.device).transpose(0, -1).clone()
        return value.to(self.device, copy=True)

    def room(self, shape=None):
        return self.place(torch.full(self.shape if shape is None else shape, 9).to(self.dtype))

    def call(self, function, *arguments, **keywords):
        way = self.own.choice(["block", "wait", "future"])
        work = function(*arguments, group=self.group, async_op=way != "block", **keywords)
        if way == "future" and isinstance(work, dist.Work):
            work.get_future().wait()
            assert work.is_completed()
        elif way != "block":
            work.wait()

    def expect(self, actual, expected):
        if isinstance(actual, list):
            for one, other in zip(actual, expected, strict=True):
                self.expect(one, other)
            return
        assert actual.shape == expected.shape and actual.dtype == expected.dtype
        if not torch.equal(actual := actual.cpu(), expected):  # An average may be rounded.
            wide = torch.complex128 if actual.is_complex() else torch.float64
            assert torch.allclose(actual.to(wide), expected.to(wide), rtol=1e-6, atol=0)


def broadcast(case):
    tensor = case.place(case.value(case.me))
    case.call(dist.broadcast, tensor, case.global_root)
    case.expect(tensor, case.value(case.root))


def all_reduce(case):
    tensor = case.place(case.value(case.me))
    case.call(dist.all_reduce, tensor, case.op)
    case.expect(tensor, case.reduced())


def all_reduce_coalesced(case):
    tensors = [case.place(case.value(case.me, index)) for index in range(2)]
    case.call(dist.all_reduce_coalesced, tensors, case.op)
    case.expect(tensors, [case.reduced(index) for index in range(2)])


def reduce(case):
    tensor = case.place(case.value(case.me))
    case.call(dist.reduce, tensor, case.global_root, case.op)
    case.expect(tensor, case.reduced() if case.me == case.root else case.value(case.me))


def all_gather(case):
    outputs = [case.room() for _ in case.members]
    case.call(dist.all_gather, outputs, case.place(case.value(case.me)))
    case.expect(outputs, [case.value(rank) for rank in case.members])


def all_gather_uneven(case):
    values = [case.value(rank, shape=(rank, *case.shape)) for rank in case.members]
    outputs = [case.room(value.shape) for value in values]
    case.call(dist.all_gather, outputs, case.place(values[case.me]))
    case.expect(outputs, values)


def all_gather_into_tensor(case):
    expected = torch.stack([case.value(rank) for rank in case.members])
    if case.shape and case.draw.random() < 0.5:
        expected = expected.flatten(0, 1)
    output = case.room(expected.shape)
    case.call(dist.all_gather_into_tensor, output, case.place(case.value(case.me)))
    case.expect(output, expected)


def all_gather_coalesced(case):
    outputs = [[case.room(), case.room()] for _ in case.members]
    inputs = [case.place(case.value(case.me, index)) for index in range(2)]
    case.call(dist.all_gather_coalesced, outputs, inputs)
    case.expect(outputs, [[case.value(rank, 0), case.value(rank, 1)] for rank in case.members])


def gather(case):
    outputs = [case.room() for _ in case.members] if case.me == case.root else None
    case.call(dist.gather, case.place(case.value(case.me)), outputs, case.global_root)
    if outputs:
        case.expect(outputs, [case.value(rank) for rank in case.members])


def scatter(case):
    inputs = [case.place(case.value(case.root, rank)) for rank in case.members]
    output = case.room()
    case.call(dist.scatter, output, inputs if case.me == case.root else None, case.global_root)
    case.expect(output, case.value(case.root, case.me))


def reduce_scatter(case):
    inputs = [case.place(case.value(case.me, rank)) for rank in case.members]
    output = case.room()
    case.call(dist.reduce_scatter, output, inputs, case.op)
    case.expect(output, case.reduced(case.me))
    case.expect(inputs, [case.value(case.me, rank) for rank in case.members])


def reduce_scatter_tensor(case):
    stacked = torch.stack([case.value(case.me, rank) for rank in case.members])
    output = case.room()
    case.call(dist.reduce_scatter_tensor, output, case.place(stacked), case.op)
    case.expect(output, case.reduced(case.me))


def all_to_all(case):
    def value(giver, taker):
        return case.value(giver, taker, shape=((giver + 2 * taker) % 3, *case.shape))

    expected = [value(rank, case.me) for rank in case.members]
    outputs = [case.room(tensor.shape) for tensor in expected]
    case.call(dist.all_to_all, outputs, [case.place(value(case.me, rank)) for rank in case.members])
    case.expect(outputs, expected)


def all_to_all_single(case):
    even = case.draw.random() < 0.5

    def value(giver, taker):
        return case.value(giver, taker, shape=(1 if even else (giver + 2 * taker) % 3, *case.shape))

    given = [value(case.me, rank) for rank in case.members]
    taken = [value(rank, case.me) for rank in case.members]
    source = case.place(torch.cat(given))
    output = source if even and case.own.random() < 0.5 else case.room(torch.cat(taken).shape)
    rows = [] if even else [list(map(len, taken)), list(map(len, given))]
    case.call(dist.all_to_all_single, output, source, *rows)
    case.expect(output, torch.cat(taken))


def send_and_recv(case):
    """Two messages round a ring, received in the opposite order by their tags."""
    right, left = (case.me + 1) % case.size, (case.me - 1) % case.size
    group, outputs = case.group, [case.room(), case.room()]
    inputs = [case.place(case.value(case.me, tag)) for tag in (0, 1)]
    sends = [dist.isend(inputs[tag], group=group, tag=tag, group_dst=right) for tag in (0, 1)]
    dist.recv(outputs[1], group=group, tag=1, group_src=left)
    source = dist.recv(outputs[0], group=group, tag=0)
    for work in sends:
        work.wait()
    assert source == dist.get_process_group_ranks(group or dist.group.WORLD)[left]
    case.expect(outputs, [case.value(left, tag) for tag in (0, 1)])


def batch_isend_irecv(case):
    others = [rank for rank in case.members if rank != case.me]
    outputs = [case.room() for _ in others]
    batch = [
        dist.P2POp(function, tensor, group=case.group, group_peer=rank, tag=5)
        for rank, output in zip(others, outputs, strict=True)
        for function, tensor in (
            (dist.irecv, output),
            (dist.isend, case.place(case.value(case.me, rank))),
        )
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    case.expect(outputs, [case.value(rank, case.me) for rank in others])


def sparse_all_reduce(case):
    case.dtype, case.reduction = torch.float32, "SUM"
    case.shape = case.shape if len(case.shape) > 0 else (4,)
    kind = torch.device(case.device).type
    if kind == "cpu" or (kind == "cuda" and torch.backends.cuda.is_built()):  # Not simulated.
        tensor = case.value(case.me).to_sparse(1).to(case.device)
        case.call(dist.all_reduce, tensor)
        case.expect(tensor.to_dense(), case.reduced())


def objects(case):
    def thing(rank):
        return {"rank": rank, "text": "x" * (rank * 70_000 if case.seed % 2 else rank)}

    group, root, is_root = case.group, case.global_root, case.me == case.root
    things = [thing(rank) for rank in case.members]
    everyone, gathered, mine = [None] * case.size, [None] * case.size, [None]
    dist.all_gather_object(everyone, thing(case.me), group)
    dist.gather_object(thing(case.me), gathered if is_root else None, root, group)
    shared = things if is_root else [None] * case.size
    dist.broadcast_object_list(shared, root, group)
    dist.scatter_object_list(mine, things if is_root else None, root, group)
    assert everyone == shared == things and mine == [thing(case.me)]
    assert gathered == (things if is_root else [None] * case.size)
    if case.me == 0:
        dist.send_object_list(things, group=group, group_dst=1)
    elif case.me == 1:
        dist.recv_object_list(gathered, group=group, group_src=0)
        assert gathered == things


def barriers(case):
    case.call(dist.barrier)
    dist.monitored_barrier(case.group)


REDUCING = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor]
CHECKS = [
    *REDUCING,
    *(broadcast, gather, scatter, all_to_all, all_to_all_single),
    *(all_gather, all_gather_uneven, all_gather_into_tensor, all_gather_coalesced),
    *(send_and_recv, batch_isend_irecv, sparse_all_reduce, objects, barriers),
]


def run(seeds, device="cpu", group=None, checks=CHECKS):
    """Returns the number of cases that passed, which is all of them."""
    passed = 0
    for number, check in enumerate(checks):
        for seed in seeds:
            case = Case(seed + 1000 * number, device, group, check in REDUCING)
            try:
                check(case)
                for gap in case.gaps:
                    case.expect(gap, torch.full(gap.shape, UNTOUCHED).to(gap.dtype))
            except Exception as error:
                error.add_note(
                    f"{check.__name__} {seed} {case.reduction} {case.dtype} {case.shape}"
                )
                raise
            passed += 1
    return passed
