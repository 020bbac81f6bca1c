"""With this folder on PYTHONPATH, a node's `--kernels cuda` runs on the emulator.

Python imports this into each of the node's processes. It acts only in one that loads a model.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path

BACKEND = "kvplane.dataplane.runner.backend"


def emulate(backend):
    import torch

    from support.cuda.emulator import Emulator

    choose_kernels = backend.choose_kernels
    backend.choose_kernels = lambda name, _, *rest: choose_kernels(
        name, torch.device("cuda"), *rest
    )
    backend.choose_device = lambda *_: Emulator.where
    backend.Gpu = lambda _: Emulator()
    # It would take longer than all the rest, and has tests of its own.
    backend.check_cuda_in_child = lambda *_, **__: None


class Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        emulate(module)


class Finder:
    def find_spec(self, name, path, target=None):
        if name != BACKEND:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder())

# Python imports only the first sitecustomize on the path, so run the one that this hides.
others = [folder for folder in sys.path if folder != str(Path(__file__).parent)]
hidden = PathFinder.find_spec("sitecustomize", others)
if hidden:
    hidden.loader.exec_module(module_from_spec(hidden))
