"""Brings DDP and FSDP2 models back after a fault.

Each rank reports what a cell did with its models, the notebook compares the reports, and all ranks
repair the same models. A repair is local: it needs no collective, and no memory on the card.
"""
