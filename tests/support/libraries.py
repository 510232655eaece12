"""Importing the large training libraries cheaply. It runs on the ranks."""

import functools
import gc
import importlib


@functools.cache
def preload(*modules):
    """Hides all that exists by then from the collector, so call it before making any model.

    A collection that searches transformers takes half a second, and Trainer and `nbdist.spread`
    each ask for one at every start.
    """
    gc.collect()
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
