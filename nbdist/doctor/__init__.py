"""`nbdist doctor`: why this machine cannot run ranks or reach the notebook, and what mends it."""

from nbdist.doctor.report import run_doctor

__all__ = ["run_doctor"]
