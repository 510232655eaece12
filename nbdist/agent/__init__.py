"""The process on each machine that dials the notebook and looks after the ranks."""
