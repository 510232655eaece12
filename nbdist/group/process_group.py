"""The ProcessGroup that torch.distributed calls: it turns each method's arguments into a plan."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.errors import CollectiveError
from nbdist.group import torch_internals
from nbdist.group.call_queue import CallQueue, fits_inline
from nbdist.group.coordinator import Coordinator
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.operations import Plan, check_dense, validate
from nbdist.group.point_to_point import PointToPoint
from nbdist.group.rules.calls import Call
from nbdist.group.torch_internals import reduction_of
from nbdist.group.transport.reductions import SCALED
from nbdist.group.transport.staging import is_direct
from nbdist.group.work import Work

Tensors = list[Tensor]


@torch_internals.hidden_from_dynamo
class GuardedGroup(torch_internals.PythonGroup):
    """No native backend is registered with it, so nothing can go round the guard."""

    def __init__(
        self,
        coordinator: Coordinator,
        point_to_point: PointToPoint,
        identity: str,
        members: tuple[int, ...],
    ) -> None:
        super().__init__(members.index(coordinator.rank), len(members))
        self.members = members
        self.unusable = ""  # Why, once it is.
        self.cell_queue = CallQueue(coordinator, identity, members)
        self._thread_queue = CallQueue(coordinator, f"{identity}/threads", members)
        self._coordinator = coordinator
        self._point_to_point = point_to_point
        self._identity = identity
        self._me = members.index(coordinator.rank)

    def restart_threads(self, era: str) -> None:
        """Count calls from threads afresh, under a name that all members agree on."""
        name = f"{self._identity}/threads/{era}"
        if name != self._thread_queue.name:
            self._thread_queue = CallQueue(self._coordinator, name, self.members)

    def shutdown(self) -> None:
        """Free the Gloo groups. A later call would build new ones."""
        self.cell_queue.gloo = self._thread_queue.gloo = None

    abort = shutdown

    def _start(self, plan: Plan, options: Any, result: Sequence[Tensor] | None = None) -> Work:
        if self.unusable:
            raise CollectiveError(self.unusable)
        validate(plan, len(self.members))
        call, variables = self._coordinator.new_call(plan.kind, self.members)
        call.asynchronous = torch_internals.is_asynchronous(options)
        call.reduction = plan.reduction
        call.root = None if plan.root is None else self.members[plan.root]
        call.result = plan.outputs if result is None else result
        with held_interrupts:
            self._queue_of(call).start(call, plan, variables)
        return self._handle(call)

    def _queue_of(self, call: Call) -> CallQueue:
        return self.cell_queue if call.cell else self._thread_queue

    def _handle(self, call: Call) -> Work:
        if call.fault and not call.asynchronous:
            call.seen = True
            raise call.error()
        return Work(self._coordinator, call, self.members)

    def _reducing(self, kind: str, inputs: Tensors, outputs: Tensors, options: Any) -> Work:
        reduction, factor = reduction_of(options)
        return self._start(Plan(kind, inputs, outputs, None, reduction, factor), options)

    def barrier(self, opts: Any = None) -> Work:
        seconds = opts.timeout.total_seconds() if opts else 0
        return self._start(Plan("barrier", [], [], timeout=max(seconds, 0)), opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = timeout.total_seconds() if timeout else None
        self._start(Plan("monitored_barrier", [], [], timeout=seconds), False)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors, root = _listed(tensors), _root(opts)
        inputs = tensors if root == self._me else []
        return self._start(Plan("broadcast", inputs, tensors, root), opts)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors = _listed(tensors)
        if len(tensors) == 1 and (work := self._all_reduce_now(tensors[0], opts)):
            return work
        if len(tensors) != 1 or not tensors[0].is_sparse:
            return self._reducing("all_reduce", tensors, tensors, opts)
        if reduction_of(opts)[0] != "SUM":
            raise RuntimeError("A sparse all_reduce supports only ReduceOp.SUM.")
        merged = tensors[0].detach().coalesce()
        inputs = [merged.indices(), merged.values()]
        return self._start(
            Plan("all_reduce", inputs, [], None, "SUM", sparse=tensors[0]), opts, tensors
        )

    def _all_reduce_now(self, tensor: Tensor, options: Any) -> Work | None:
        """None if the queue's shortcut does not apply."""
        coordinator = self._coordinator
        if torch_internals.is_asynchronous(options) or coordinator.recorder.samples_left > 0:
            return None
        if (
            self.unusable
            or not is_direct(tensor)
            or not fits_inline(tensor.nbytes, len(self.members))
        ):
            return None
        reduction, _ = reduction_of(options)
        if reduction in SCALED:
            return None
        call, _ = coordinator.new_call("all_reduce", self.members)
        call.reduction, call.result = reduction, [tensor]
        with held_interrupts:
            done = self._queue_of(call).all_reduce_now(call, tensor)
        return self._handle(call) if done else None

    def reduce(self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None) -> Work:
        tensors, root = _listed(tensors), _root(opts)
        reduction, factor = reduction_of(op if isinstance(opts, int) else opts)
        outputs = tensors if root == self._me else []
        return self._start(Plan("reduce", tensors, outputs, root, reduction, factor), opts, tensors)

    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None) -> Work:
        return self._start(Plan("all_gather", _listed(inputs), _flat(outputs)), opts)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._start(Plan("all_gather_into_tensor", _listed(input), _listed(output)), opts)

    def gather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None) -> Work:
        return self._start(Plan("gather", _listed(inputs), _flat(outputs), _root(opts)), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root, size = _root(opts), len(self.members)
        if root != self._me:
            return self._start(Plan("gather", [input], [], root), opts)
        if output.numel() != size * input.numel():
            raise RuntimeError(
                f"gather_single: the output needs {size} x {input.numel()} elements, "
                f"not {output.numel()}."
            )
        pieces = output.detach().view(size, *input.shape).unbind()
        return self._start(Plan("gather", [input], pieces, root), opts, [output])

    def scatter(self, outputs: Tensors | Tensor, inputs: Any, opts: Any = None) -> Work:
        return self._start(Plan("scatter", _flat(inputs), _listed(outputs), _root(opts)), opts)

    def reduce_scatter(self, outputs: Tensors | Tensor, inputs: Any, opts: Any = None) -> Work:
        return self._reducing("reduce_scatter", _flat(inputs), _listed(outputs), opts)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._reducing("reduce_scatter_tensor", _listed(input), _listed(output), opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(Plan("all_to_all", list(inputs), list(outputs)), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        plan = Plan("all_to_all_single", [input], [output])
        plan.input_rows, plan.output_rows = list(map(int, input_rows)), list(map(int, output_rows))
        return self._start(plan, opts)

    # The coalesced forms, and the names that older versions of torch use.
    allreduce_coalesced = allreduce
    allgather_coalesced = allgather
    all_gather_single_coalesced = all_gather_single
    allgather_into_tensor_coalesced = _allgather_base = all_gather_single
    reduce_scatter_single_coalesced = reduce_scatter_single
    reduce_scatter_tensor_coalesced = _reduce_scatter_base = reduce_scatter_single
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        return self._post("send", tensors, [destination], tag)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        return self._post("recv", tensors, [source], tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        others = [member for member in range(len(self.members)) if member != self._me]
        return self._post("recv", tensors, others or [self._me], tag)

    def _post(self, kind: str, tensors: Tensors, partners: list[int], tag: int) -> Work:
        if self.unusable:
            raise CollectiveError(self.unusable)
        (tensor,) = tensors
        check_dense(kind, tensor)
        if not 0 <= tag < 1 << 31:
            raise RuntimeError(f"{kind}: the tag must be nonnegative and fit 32 bits, not {tag}.")
        if partners[0] == self._me or not 0 <= partners[0] < len(self.members):
            raise RuntimeError(
                f"{kind}: invalid rank {partners[0]}: name another of the group's "
                f"{len(self.members)} ranks."
            )
        ranks = tuple(self.members[partner] for partner in partners)
        with held_interrupts:
            return self._point_to_point.start(
                kind, tensor, ranks, int(tag), self._identity, self.members
            )


def _listed(tensors: Sequence[Tensor] | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _flat(nested: Sequence[Sequence[Tensor] | Tensor]) -> Tensors:
    return [tensor for tensors in nested for tensor in _listed(tensors)]


def _root(options: "dist.BroadcastOptions | int | None") -> int:
    return options if isinstance(options, int) else options.rootRank if options else 0
