"""Noticing that a rank can never use its card again."""

import torch


def is_broken() -> bool:
    """After a device-side assert or an illegal access, every CUDA call of the process fails."""
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.current_stream().query()  # Unlike a synchronize, it never waits for the card.
    except RuntimeError:
        return True
    return False
