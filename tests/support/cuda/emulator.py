"""A stand-in for a GPU: it runs the kernels' own source on the CPU, from the same launches."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvplane.kernels.cpu.compiler import cache_folder
from kvplane.kernels.cuda import compiler
from support import needs
from support.cuda.late import Stream, poisoned

HERE = Path(__file__).parent
FLAGS = "-std=c++20 -O2 -fno-strict-aliasing -fcf-protection=none -shared -fPIC -fvisibility=hidden"
FORWARD, REVERSE, SHUFFLED = ORDERS = range(3)


class KernelFault(Exception):
    """What a GPU would answer with a crash, a hang or silent damage."""


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "parameters", "regions")),
        *((name, ctypes.c_int) for name in ("region_count", "order", "grid_x", "grid_y")),
        *((name, ctypes.c_int) for name in ("threads", "shared_bytes")),
        ("bytes_read", ctypes.c_uint64),
        ("error", ctypes.c_char_p),
    )


def built(text, flags):
    """What g++ makes of the text. It is kept between runs."""
    path = cache_folder() / f"test-{hashlib.sha256(f'{flags}{text}'.encode()).hexdigest()[:24]}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = [needs.program("g++"), *flags, "-x", "c++", "-", "-o", f"{folder}/built"]
            subprocess.run(command, input=text, text=True, check=True)
            Path(folder, "built").replace(path)
    return path


@functools.cache
def library_of(text):
    """PyDLL keeps the GIL, since the emulator's state is global."""
    return ctypes.PyDLL(built((HERE / "fibers.h").read_text() + text, FLAGS.split()))


def entry(kernel, struct):
    """A function that takes the launch's bytes. It compiles only if g++ agrees on their layout."""
    offsets = "".join(
        f"static_assert(offsetof({struct.name}, {field}) == {offset});\n"
        for field, (_, offset) in struct.dtype.fields.items()
    )
    return f"{offsets}EXPORTED void enter_{kernel}(const {struct.name} *p) {{ {kernel}(*p); }}\n"


@functools.cache
def libraries_of(modules):
    """For modules of one dtype. They are built as one, since g++ is slow to read the headers."""
    text = f"#define BFLOAT16 {modules[0].constants['BFLOAT16']}\n"
    text += (HERE / "instructions.h").read_text()
    for index, module in enumerate(modules):
        entries = "".join(map(entry, module.kernels, module.kernels.values()))
        own = compiler.source(module, Path(os.devnull)) + entries.replace("enter_", f"m{index}_")
        text += f"namespace m{index} {{\n{own}}}\n"
        text += "".join(f"#undef {name}\n" for name in module.constants)
    whole = ctypes.PyDLL(built((HERE / "fibers.h").read_text() + text, [*FLAGS.split(), "-Og"]))
    return {
        module: SimpleNamespace(
            emulate=whole.emulate, **{f"enter_{k}": whole[f"m{index}_{k}"] for k in module.kernels}
        )
        for index, module in enumerate(modules)
    }


def execute(library, launch, grid, order=FORWARD):
    """Return the bytes that the kernel read from global memory."""
    regions = np.array([(t.data_ptr(), t.data_ptr() + t.nbytes) for t in launch.tensors], "u8")
    kernel = ctypes.cast(getattr(library, f"enter_{launch.kernel}"), ctypes.c_void_p)
    described = _Launch(
        kernel=kernel,
        parameters=launch.parameters.ctypes.data,
        regions=regions.ctypes.data,
        region_count=len(regions),
        order=order,
        grid_x=grid[0],
        grid_y=grid[1],
        threads=launch.threads,
        shared_bytes=launch.shared_bytes,
    )
    library.emulate(ctypes.byref(described))
    if described.error:
        raise KernelFault(f"{launch.kernel}: {described.error.decode()}")
    return described.bytes_read


class Emulator:
    """Within `queue.running_late()`, its work waits until the host waits for it.

    `edit` changes the source, to plant a fault.
    """

    where = torch.device("cpu")
    name = "emulated"
    architecture = 90
    shared_bytes = 228 * 1024

    def __init__(self, order=FORWARD, multiprocessors=4, edit=lambda text: text):
        self.order = order
        self.multiprocessors = multiprocessors
        self.queue = Stream()
        self.launches = Counter()  # by kernel
        self.executed = Counter()  # those of the launches that have run
        self.bytes_read = Counter()  # by kernel
        self._edit = edit
        self._libraries = {}
        self._recording = None

    def load(self, variant):
        if variant in self._libraries:
            return
        text = self._edit(compiler.source(variant, HERE / "instructions.h"))
        entries = "".join(map(entry, variant.kernels, variant.kernels.values()))
        self._libraries[variant] = library_of(text + entries)

    def load_together(self, modules):
        self._libraries |= libraries_of(modules)

    def stream(self):
        return contextlib.nullcontext()

    def launch(self, launch, grid):
        assert all(grid), "CuPy would run a block of an empty grid"
        if self._recording is not None:
            self._recording.append(functools.partial(self.launch, launch, grid))
            return
        self.launches[launch.kernel] += 1
        self.queue.put(functools.partial(self._execute, launch, grid), launch.tensors)

    def _execute(self, launch, grid):
        self.executed[launch.kernel] += 1
        library = self._libraries[launch.variant]
        self.bytes_read[launch.kernel] += execute(library, launch, grid, self.order)

    def capture(self, run):
        """As on a GPU, a replay runs none of `run`'s Python: sizes and addresses are frozen."""
        run()
        self._recording = recorded = []
        with _Recorder(recorded):
            run()
        self._recording = None
        return lambda: [step() for step in recorded]

    def fence(self):
        return self.queue.fence()

    def staging(self, count, dtype=torch.int32):
        return self.queue.pin(poisoned(torch.empty(count, dtype=dtype)))

    def pinned(self, shape, dtype):
        return self.queue.pin(torch.full(shape, torch.nan, dtype=dtype))


class _Recorder(TorchDispatchMode):
    def __init__(self, recorded):
        super().__init__()
        self._recorded = recorded

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.is_view:
            return operator(*args, **kwargs)
        assert operator._schema.is_mutable, f"{operator} allocates or waits while capturing"
        self._recorded.append(functools.partial(operator, *args, **kwargs))
        return kwargs.get("out", args[0])
