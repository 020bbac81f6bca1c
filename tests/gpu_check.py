"""`make gpu-check`: all that needs a GPU, in under eight minutes and in one report.

It runs from a bare checkout, with no network. Each part is a process of its own, since a bad
access spoils a CUDA context, and the run goes on after a part that fails or hangs.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
ROOTS = ("common", "proto", "controlplane", "dataplane", "kernels", "tests")
TESTS = "tests/kernels/cuda"
BUDGET_S = 465
TAIL_LINES = 120

NO_GPU = "torch sees no GPU"
DESCRIBE = f"""
import sys
from concurrent.futures import ThreadPoolExecutor
import torch
if "--rehearse" not in sys.argv and not torch.cuda.is_available():
    sys.exit("{NO_GPU}. Check the driver and torch's build, or add ARGS=--rehearse.")
import cupy
from kvplane.kernels.cuda import compiler, device, launch
print("Python", sys.version.split()[0], "torch", torch.__version__, "CuPy", cupy.__version__)
print("NVRTC", compiler.nvrtc_version())
if "--rehearse" not in sys.argv:
    gpu = device.Gpu(torch.device("cuda"))
    print(gpu.name, "with", gpu.multiprocessors, "multiprocessors")
    list(ThreadPoolExecutor().map(lambda v: compiler.cubin(v, gpu.architecture), launch.VARIANTS))
    for variant in launch.VARIANTS:
        gpu.load(variant)
    print("All variants compile and load.")
"""

SANITIZED = "(mixed_batch and (bfloat16-128 or float16-64)) or several_warps or swap_space"
"""Small cases that reach every kernel without a graph."""

OUR_KERNELS = (
    "decode_attention|merge_pieces|prefill_attention|embed|activate|add_and_normalise|"
    "rotate_and_cache|copy_blocks"
)

FOR_THE_NODE = {"msgspec": "msgspec", "protobuf": "google", "psutil": "psutil"}
"""The packages that the last part needs besides, with their modules."""


@dataclass(frozen=True)
class Part:
    name: str
    limit_s: float
    command: tuple[str, ...]
    lacks: str = ""  # why it cannot run here
    exact_allocations: bool = False


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    seconds: float = 0
    output: str = ""

    @property
    def failed(self):
        return self.outcome != "passed" and not self.outcome.startswith("skipped")


def parts(rehearse):
    """The most telling first, in case time runs out."""
    python, flag = sys.executable, ("--rehearse",) * rehearse
    marks = "not gpu and not system" if rehearse else "gpu"

    def pytest(*files, only=""):
        options = f"--confcutdir={TESTS}", "-pno:cacheprovider", "--tb=short", "-q", "-m", marks
        paths = (f"{TESTS}/test_{name}.py" for name in files)
        return python, "-m", "pytest", *options, "-k", only, *paths

    def benchmark(what, limit_s):
        return Part(f"{what} benchmark", limit_s, (python, "benchmarks/gpu.py", what, *flag))

    def sanitizer(tool):
        folders = (
            f"{os.environ.get('PATH', '')}:{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
        )
        program = None if rehearse else shutil.which("compute-sanitizer", path=folders)
        options = "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
        options += "--launch-timeout", "0"  # or it may give up while Python still imports torch
        tests = pytest("paged_attention", "programs", only=SANITIZED)
        command = program, *options, "--kernel-name", f"regex={OUR_KERNELS}", *tests
        return Part(tool, 75, command, "" if program else "compute-sanitizer and a GPU", True)

    missing = [package for package, module in FOR_THE_NODE.items() if not find_spec(module)]
    return [
        Part("machine", 90, (python, "-c", DESCRIBE, *flag)),
        Part("kernels", 120, pytest("paged_attention", only="block_size" * rehearse)),
        Part("models", 90, pytest("programs", only="random_model" * rehearse)),
        benchmark("decode", 45),
        benchmark("prefill", 45),
        benchmark("step", 60),
        sanitizer("memcheck"),
        sanitizer("racecheck"),
        Part(
            "node", 90, pytest("serving", "sampling", only="engine" * rehearse), ", ".join(missing)
        ),
    ]


def run(part, left_s):
    if part.lacks:
        return Result(part.name, f"skipped: needs {part.lacks}")
    if left_s <= 0:
        return Result(part.name, "NOT RUN: no time was left")
    began, limit_s = time.monotonic(), min(part.limit_s, left_s)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            status = _wait_for(part, log, limit_s)
            outcome = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"TIMED OUT after {limit_s:.0f} s"
        except OSError as error:
            outcome = f"FAILED to start: {error}"
        log.seek(0)
        output = "".join(log.readlines()[-TAIL_LINES:])
    return Result(part.name, outcome, time.monotonic() - began, output.strip())


def _wait_for(part, log, limit_s):
    paths = [*(str(REPOSITORY / root) for root in ROOTS), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if part.exact_allocations:  # or an overrun would land in the rest of torch's cached block
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    process = subprocess.Popen(
        part.command, stdout=log, stderr=log, cwd=REPOSITORY, env=environment, process_group=0
    )
    try:
        return process.wait(limit_s)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def report(results, title):
    rows = "".join(f"| {r.name} | {r.outcome} | {r.seconds:.0f} |\n" for r in results)
    logs = "".join(f"\n## {r.name}\n\n```\n{r.output}\n```\n" for r in results if r.output)
    return f"# {title}\n\n| Part | Outcome | Seconds |\n|---|---|---|\n{rows}{logs}"


def check(chosen, path, title, budget_s=BUDGET_S):
    """Return the exit status. The report is whole after each part, in case this is killed."""
    results, deadline = [], time.monotonic() + budget_s
    for part in chosen:
        results.append(result := run(part, deadline - time.monotonic()))
        path.write_text(report(results, title))
        shown = result.output if result.failed or "benchmark" in part.name else ""
        print(f"{part.name}: {result.outcome}\n{shown}".strip(), flush=True)
        if NO_GPU in result.output:
            break  # The tests would skip, and seem to pass.
    print(f"The report is in {path}")
    return int(any(result.failed for result in results))


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), metavar="FILE")
    parser.add_argument("--only", nargs="+", default=[], metavar="PART", help="such as prefill")
    parser.add_argument("--rehearse", action="store_true", help="run a little on the emulator")
    args = parser.parse_args()
    by_name = {part.name.split()[0]: part for part in parts(args.rehearse)}
    if unknown := [name for name in args.only if name not in by_name]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(by_name)}")
    try:
        args.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report ({error}); name another file with --report")
    chosen = [by_name[name] for name in dict.fromkeys(["machine", *(args.only or by_name)])]
    if not args.rehearse:
        return check(chosen, args.report, "GPU check")
    # The limits are for a GPU machine. The emulator may have a slow core, and share it.
    patient = [replace(part, limit_s=BUDGET_S) for part in chosen]
    title = "Rehearsal on the emulator: the times mean nothing"
    return check(patient, args.report, title, budget_s=len(chosen) * BUDGET_S)


if __name__ == "__main__":
    sys.exit(main())
