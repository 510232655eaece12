"""What torch's private APIs tell about a backward pass, and the modes that govern one."""

import sys
import threading
from collections.abc import Callable

import torch


def _signature(thread: int) -> str:
    return f"nbdist thread {thread}"


def sign_backward_passes() -> None:
    """Let autograd's device threads tell which backward passes the calling thread started."""
    # torch carries its own thread-local state over to them, which it does not do for Python's.
    # The key says it all, because torch does not promise to keep the value alive.
    key = _signature(threading.get_ident())
    if not torch._C._is_key_in_tls(key):
        torch._C._stash_obj_in_tls(key, None)


def backward_pass_id() -> int:
    """A pass that runs inside another, as for a reentrant checkpoint, has its own."""
    return torch._C._current_graph_task_id()


def _in_backward() -> bool:
    return backward_pass_id() != -1


def is_waiting_for_backward(thread: int) -> bool:
    """Whether this is one of autograd's device threads, working for `thread`."""
    return _in_backward() and torch._C._is_key_in_tls(_signature(thread))


def ddp_is_asking() -> bool:
    """Whether the caller's caller is DDP's reducer, or one of torch's own communication hooks."""
    if not _in_backward():
        return False
    asker = sys._getframe(1).f_back
    return (
        asker is None
        or asker.f_code.co_name == "_engine_run_backward"
        or asker.f_globals.get("__name__", "").endswith("ddp_comm_hooks.default_hooks")
    )


def another_hook_is_asking() -> bool:
    """Whether the caller's caller is a communication hook whose callbacks may communicate too."""
    asker = sys._getframe(1).f_back
    while asker and asker.f_globals.get("__name__", "").endswith("ddp_comm_hooks.default_hooks"):
        asker = asker.f_back
    if asker is None or asker.f_code.co_name == "_engine_run_backward":
        return False
    # Under `join`, torch also runs hooks outside a backward pass.
    return _in_backward() or ".ddp_comm_hooks." in asker.f_globals.get("__name__", "")


def after_backward(action: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)  # type: ignore[arg-type]


def save_modes(device: torch.device) -> Callable[[], None]:
    """Returns what restores them. Stop can fall in the exit of `no_grad` or `autocast`."""
    has_grad, has_autocast = torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)
    depth = _autocast_depth()

    def restore() -> None:
        torch.set_grad_enabled(has_grad)
        torch.set_autocast_enabled(device.type, has_autocast)
        for _ in range(_autocast_depth() - depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()  # Its copies of the weights would outlast their next step.

    return restore


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
