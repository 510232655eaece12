"""Facts about this computer. Nothing here imports torch or IPython."""
