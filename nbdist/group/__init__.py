"""The guarded process group: torch.distributed that explains a mistake instead of hanging."""
