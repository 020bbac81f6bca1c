"""Compiles the C sources for this host, once, and loads the library."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from kvplane.kernels.host import usable_threads
from kvplane.kernels.interface import KernelError

SOURCE_FOLDER = Path(__file__).parent
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-pthread", "-Wno-psabi")
LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden")
COMPILE_TIMEOUT_S = 300

RECENT_ZEN_FLAGS = ("-DPAIRS", "-DONE_STREAM")
"""Only there are bfloat16 dot products known to do twice the work of float32's in a cycle, and one
stream of weights to come from memory faster than four."""


def sources() -> list[Path]:
    return sorted(SOURCE_FOLDER.glob("*.c"))


def host_flags() -> list[str]:
    """Compilers differ in how they are told to target the host."""
    for flag in ("-march=native", "-mcpu=native"):
        probe = _print_macros(_command([flag]))
        if probe.returncode == 0:
            is_recent_zen = "__AVX512BF16__" in probe.stdout and _is_amd()
            return [flag, *RECENT_ZEN_FLAGS] if is_recent_zen else [flag]
    return []


def _is_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return any("AuthenticAMD" in line for line in islice(lines, 5))
    return False


def load_library(target_flags: Sequence[str] | None = None) -> ctypes.CDLL:
    """Load the kernels from the cache, or build them. `target_flags` replace the host's."""
    command = _command(host_flags() if target_flags is None else target_flags)
    probe = _print_macros(command)
    if probe.returncode != 0:
        raise KernelError(_failure(probe))
    # The predefined macros name the compiler's version and every CPU feature that it may use.
    digest = hashlib.sha256(f"{command}{sorted(probe.stdout.splitlines())}".encode())
    for path in sorted(SOURCE_FOLDER.glob("*.[ch]")):
        digest.update(path.read_bytes())
    name = f"kernels-{digest.hexdigest()[:24]}.so"
    with suppress(OSError, RuntimeError):  # no home, or a cache that is read-only or noexec
        return _load_or_build(command, cache_folder() / name)
    try:
        with tempfile.TemporaryDirectory(prefix="kvplane-") as folder:
            return _load_or_build(command, Path(folder, name))
    except OSError as error:
        raise KernelError(
            f"the library can be neither kept in the cache nor loaded from a temporary folder "
            f"({error}); point XDG_CACHE_HOME at a folder that is writable and allows programs"
        ) from error


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "kvplane"


def _command(target_flags: Sequence[str]) -> list[str]:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    return [*compiler, *FLAGS, *LIBRARY_FLAGS, *target_flags]


def _print_macros(command: list[str]) -> subprocess.CompletedProcess[str]:
    return _run([*command, "-dM", "-E", "-x", "c", os.devnull])


def _load_or_build(command: list[str], library: Path) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(library))
    library.parent.mkdir(parents=True, exist_ok=True)
    # Built aside and renamed, so that no process ever loads half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        _build(command, built)
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(library)
    return ctypes.CDLL(str(library))


def _build(command: list[str], library: Path) -> None:
    """It leaves object files beside the library."""

    def make(target: Path, *arguments: str) -> str:
        result = _run([*command, *arguments, "-o", str(target)])
        if result.returncode != 0:
            raise KernelError(_failure(result))
        return str(target)

    def compile_one(source: Path) -> str:
        return make(library.with_name(f"{source.stem}.o"), "-c", str(source))

    with ThreadPoolExecutor(usable_threads()) as threads:
        objects = list(threads.map(compile_one, sources()))
    make(library, *objects, "-lm")


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=COMPILE_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(
            f"the C compiler {command[0]} does not run ({error}); "
            "install gcc or clang, or name one in CC"
        ) from error


def _failure(result: subprocess.CompletedProcess[str]) -> str:
    said = result.stderr.strip()[-1000:] or f"exit status {result.returncode}"
    return f"the C compiler {result.args[0]} failed ({said}); name a working gcc or clang in CC"
