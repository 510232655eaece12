"""Python runs this at start-up. It gives torch simulated CUDA, if and when torch is imported."""

import ctypes
import importlib.abc
import importlib.machinery
import os
import sys


class TorchFinder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module

        def exec_module(module):
            ctypes.CDLL(os.path.join(module.__path__[0], "lib", "libtorch_cpu.so"))
            # Before torch, which asks only once whether there is a CUDA backend.
            library = ctypes.CDLL(os.environ["SIMULATED_CUDA_LIBRARY"])
            import_torch(module)
            importlib.import_module("simulated_torch_cuda").install(library)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, TorchFinder())
