"""Compiles a variant with NVRTC, which needs neither a GPU nor a toolkit, and caches the result.

CI compiles through this module too, so the machine code that it judges is the code that runs.
"""

import hashlib
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvplane.kernels.cpu.compiler import cache_folder
from kvplane.kernels.cuda.launch import Module
from kvplane.kernels.interface import KernelError

SOURCE_FOLDER = Path(__file__).parent
OPTIONS = ("--std=c++17", "--ftz=true", "--device-as-default-execution-space", "-lineinfo")
DIGEST_BYTES = hashlib.sha256().digest_size
INSTALL = 'in the kvplane checkout, run pip install ".[cuda]"'


def source(variant: Module, instructions: Path | None = None) -> str:
    """One translation unit. `instructions` stands in for ptx.cuh."""

    def included(path: Path) -> str:
        return f'#line 1 "{path.name}"\n{path.read_text()}'

    return "".join(
        [
            *(f"#define {name} {value}\n" for name, value in variant.constants.items()),
            included(instructions or SOURCE_FOLDER / "ptx.cuh"),
            included(SOURCE_FOLDER / "common.cuh"),
            *(struct.declaration() for struct in variant.structs),
            *(included(SOURCE_FOLDER / name) for name in variant.files),
        ]
    )


def nvrtc_version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def cubin(variant: Module, architecture: int) -> bytes:
    """Machine code for an architecture such as 90, from the cache if it is there."""
    text = source(variant)
    key = hashlib.sha256(f"{nvrtc_version()}{OPTIONS}{text}".encode()).hexdigest()[:24]
    name = f"{variant}-sm_{architecture}-{key}.cubin"
    with suppress(OSError, RuntimeError):  # no home, or not built yet
        kept = (cache_folder() / name).read_bytes()
        code = kept[:-DIGEST_BYTES]
        # The driver may crash on a damaged file.
        if hashlib.sha256(code).digest() == kept[-DIGEST_BYTES:]:
            return code
    code, _, _ = compile_source(text, architecture)
    with suppress(OSError, RuntimeError):  # a read-only cache costs only time
        _keep(cache_folder() / name, code + hashlib.sha256(code).digest())
    return code


def compile_source(
    text: str, architecture: int, options: Sequence[str] = ()
) -> tuple[bytes, str, str]:
    """The machine code, the PTX and the compiler's log."""
    flags = [flag.encode() for flag in (f"-arch=sm_{architecture}", *OPTIONS, *options)]
    (program,) = _call("nvrtcCreateProgram", text.encode(), b"kvplane.cu", 0, [], [])

    def output(kind: str) -> bytes:
        content = bytearray(*_call(f"nvrtcGet{kind}Size", program))
        _call(f"nvrtcGet{kind}", program, content)
        return bytes(content)

    def text_of(kind: str) -> str:
        return output(kind).decode(errors="replace").rstrip("\0")

    try:
        _call("nvrtcCompileProgram", program, len(flags), flags)
        return output("CUBIN"), text_of("PTX"), text_of("ProgramLog")
    except KernelError as error:
        raise KernelError(
            f"NVRTC {nvrtc_version()} cannot compile for sm_{architecture} "
            f"({text_of('ProgramLog').strip()[:1500]}); a new GPU may need a newer NVRTC"
        ) from error
    finally:
        _call("nvrtcDestroyProgram", program)


def _call(function: str, *arguments: Any) -> list[Any]:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*arguments)
    except (ImportError, RuntimeError) as error:
        raise KernelError(f"NVRTC does not load ({error}); {INSTALL}") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise KernelError(f"{function} failed with {status.name}")
    return list(results)


def _keep(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Written aside and renamed, since several workers compile at once.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_bytes(content)
        Path(folder, path.name).replace(path)
