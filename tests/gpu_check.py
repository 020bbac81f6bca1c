"""`make gpu-check`: all that needs a GPU, in under eight minutes and in one report.

It runs from a bare checkout, with no network. Each part is a process of its own, since a bad
access spoils a CUDA context, and the run goes on after a part that fails or hangs. No part is
skipped: one that cannot run has failed.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import gpu_wheels
from gpu_wheels import PYPROJECT, REPOSITORY

ROOTS = (*PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["sources"], "tests")
TESTS = "tests/kernels/cuda"
BUDGET_S = 465
LAST_WORDS_S = 3

HEAD_LINES = 40
FAULT_LINES = 150
TAIL_LINES = 100
FAULT = re.compile(
    r"Traceback \(most recent|Fatal Python error|=+ (FAILURES|ERRORS) =|={9} .*(Invalid|Race)"
)
"""How Python, pytest and compute-sanitizer begin to tell of one."""

NO_GPU = "torch sees no GPU"
DESCRIBE = f"""
import sys
from concurrent.futures import ThreadPoolExecutor
import torch
if "--rehearse" not in sys.argv and not torch.cuda.is_available():
    sys.exit("{NO_GPU}. Check the driver and torch's build, or add ARGS=--rehearse.")
import cupy
from kvplane.kernels.cuda import attention, compiler, device, launch, recurrence, stacks, tiling
from support.cuda.steps import GRANITE_4, QWEN_3_5
from support.formats import FORMATS
print("Python", sys.version.split()[0], "torch", torch.__version__, "CuPy", cupy.__version__)
print("NVRTC", compiler.nvrtc_version())
if "--rehearse" not in sys.argv:
    gpu = device.Gpu(torch.device("cuda"))
    print(gpu.name, "with", gpu.multiprocessors, "multiprocessors")
    tilings = [tiling.Tiling(dtype, f) for dtype in launch.DTYPES for f in FORMATS.values()]
    tilings += [stacks.ExpertTiling(each.dtype, each.format) for each in tilings]
    modules = [*launch.VARIANTS, *attention.ATTENTION_VARIANTS, *tilings]
    modules += [recurrence.RecurrentVariant.of(torch.bfloat16, s) for s in (QWEN_3_5, GRANITE_4)]
    list(ThreadPoolExecutor().map(lambda m: compiler.cubin(m, gpu.architecture), modules))
    for module in modules:
        gpu.load(module)
    print("All variants and formats compile and load.")
"""

SANITIZED = " or ".join(
    [
        "(mixed_batch and (bfloat16-128 or float16-64 or 512))",
        "unlike_heads",
        "bidirectional_images",
        "drafts_of_one",
        "states_and_checkpoints",
        "(short_chunks and bfloat16-128 and not fp8)",
        "several_warps",
        "swap_space",
        "(any_size and 8451)",
        "penalties_are",
        "(each_route and Q6_K and bfloat16)",
        "own_scale",
        "embeds",
        "(each_batch_size and (None or MXFP4) and bfloat16)",
        "not_finite",
        "own_column",
        "a_scale_and",
        "mean_square",
    ]
)
"""Small cases that reach every kernel without a graph."""


@dataclass(frozen=True)
class Part:
    name: str
    limit_s: float
    command: tuple[str, ...]
    lacks: str = ""  # why it cannot run here
    environment: dict[str, str] = field(default_factory=dict)
    runs_tests: bool = False  # then one must pass, since pytest exits 0 if all skip
    in_background: bool = False  # so only parts that time nothing may follow


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    seconds: float = 0
    output: str = ""

    @property
    def failed(self):
        return self.outcome != "passed"


def our_kernels():
    """Read from their source, since importing the list would import torch."""
    sources = sorted(REPOSITORY.glob("kernels/kvplane/kernels/cuda/*.cu"))
    text = "".join(path.read_text() for path in sources)
    return re.findall(r"^KERNEL\(.*\)\s+(\w+)\(", text, re.MULTILINE)


def parts(rehearse, missing, report_path):
    """The most telling first, in case time runs out. `missing` names the node's absent packages."""
    flags = ("--rehearse",) if rehearse else ()
    wheels = f"{', '.join(missing)}; bring what `make gpu-wheels` collects" if missing else ""

    def tests(name, limit_s, files, rehearsed, selected=""):
        command = [sys.executable, "-m", "pytest", f"--confcutdir={TESTS}", "-pno:cacheprovider"]
        command += ["--tb=short", "-q", "-m", "not gpu and not system" if rehearse else "gpu"]
        command += ["-k", rehearsed if rehearse else selected]
        command += [f"{TESTS}/test_{file}.py" for file in files]
        return Part(name, limit_s, tuple(command), runs_tests=True)

    def benchmark(name, limit_s):
        return Part(name, limit_s, (sys.executable, "benchmarks/gpu.py", name, *flags))

    def server():
        stem = report_path.absolute().with_suffix("")
        files = f"--cost={stem}-cost.json", f"--log={stem}-node.log"
        command = sys.executable, "benchmarks/gpu_server.py", *files, *flags
        return Part("server", 200, command, lacks=wheels)

    def sanitized(tool):
        rehearsed = f"({SANITIZED}) and swap_space"
        files = ["paged_attention", "programs", "draw", "quantised", "mixtures", "elementwise"]
        files += ["recurrence"]
        part = tests(tool, 120, files, rehearsed, SANITIZED)
        return part if rehearse else under_sanitizer(part)  # the emulator checks each access itself

    return [
        Part("machine", 90, (sys.executable, "-c", DESCRIBE, *flags)),
        server(),
        tests(
            "kernels",
            120,
            ["paged_attention", "recurrence", "draw", "quantised"],
            rehearsed="block_size",
        ),
        benchmark("decode", 45),
        benchmark("prefill", 45),
        benchmark("extend", 30),
        benchmark("products", 45),
        benchmark("experts", 45),
        benchmark("mixers", 30),
        benchmark("step", 60),
        benchmark("mixed", 45),
        replace(benchmark("sampler", 30), lacks=wheels),
        sanitized("memcheck"),
        sanitized("racecheck"),
        tests("models", 120, ["programs", "mixtures", "elementwise"], rehearsed="random_model"),
        replace(
            tests("node", 200, ["serving", "sampling", "families"], rehearsed="engine"),
            lacks=wheels,
        ),
    ]


def under_sanitizer(part):
    """The part's name is that of the tool."""
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH', '')}:{toolkit}/bin")
    if program is None:
        return replace(part, lacks="compute-sanitizer; set CUDA_HOME to a CUDA toolkit")
    options = ["--tool", part.name, "--error-exitcode", "1", "--report-api-errors", "no"]
    options += ["--launch-timeout", "0"]  # or it may give up while Python still imports torch
    options += ["--kernel-name", f"regex={'|'.join(our_kernels())}"]
    # With torch's cache, an overrun would land in the rest of a cached block.
    exact = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = program, *options, *part.command
    return replace(part, command=command, environment=exact, in_background=True)


def environment_with(site):
    paths = [*(REPOSITORY / root for root in ROOTS), site, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }


def run(part, environment, left_s):
    if part.lacks:
        return Result(part.name, f"FAILED: needs {part.lacks}")
    if left_s <= 0:
        return Result(part.name, "NOT RUN: no time was left")
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        outcome = _outcome_of(part, environment, log, min(part.limit_s, left_s))
        log.seek(0)
        output = log.read()
    if outcome == "passed" and part.runs_tests and not re.search(r"\b\d+ passed\b", output):
        outcome = "FAILED: every test skipped"
    return Result(part.name, outcome, time.monotonic() - began, excerpt(output))


def _outcome_of(part, environment, log, limit_s):
    try:
        process = subprocess.Popen(
            part.command,
            stdout=log,
            stderr=log,
            cwd=REPOSITORY,
            env=environment | part.environment,
            process_group=0,
        )
    except OSError as error:
        return f"FAILED to start: {error}"
    try:
        status = process.wait(limit_s)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)  # at which Python says where it hangs
        with suppress(subprocess.TimeoutExpired):
            process.wait(LAST_WORDS_S)
        return f"TIMED OUT after {limit_s:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED with status {status}" if status else "passed"


def excerpt(output):
    """Its start, its first fault and its end. After a CUDA error, later faults are echoes."""
    lines = output.strip().splitlines()
    fault = next((index for index, line in enumerate(lines) if FAULT.search(line)), 0)
    kept = []
    for index, line in enumerate(lines):
        at_an_end = not HEAD_LINES <= index < len(lines) - TAIL_LINES
        if at_an_end or fault <= index < fault + FAULT_LINES:
            kept.append(line)
        elif kept[-1] != "[...]":
            kept.append("[...]")
    return "\n".join(kept)


def table(results):
    rows = "".join(f"| {r.name} | {r.outcome} | {r.seconds:.0f} |\n" for r in results)
    return f"| Part | Outcome | Seconds |\n|---|---|---|\n{rows}"


def report(results, title):
    logs = "".join(f"\n## {r.name}\n\n```\n{r.output}\n```\n" for r in results if r.output)
    return f"# {title}\n\n{table(results)}{logs}"


def check(chosen, environment, path, title, budget_s=BUDGET_S):
    """Return the exit status. The report is whole after each part, in case this is killed."""
    results = []
    deadline = time.monotonic() + budget_s

    def record(part, result):
        results.append(result)
        path.write_text(report(results, title))
        shown = result.output if result.failed or not part.runs_tests else ""
        print(f"{part.name}: {result.outcome}\n{shown}".strip(), flush=True)

    with ThreadPoolExecutor() as threads:
        started = []
        for part in chosen:
            left_s = deadline - time.monotonic()
            if part.in_background:
                started.append((part, threads.submit(run, part, environment, left_s)))
                continue
            record(part, run(part, environment, left_s))
            if NO_GPU in results[-1].output:
                break  # Every other part would fail for that reason.
        for part, running in started:
            record(part, running.result())
    print(f"\n{table(results)}\nThe report is in {path}")
    return int(any(result.failed for result in results))


def main(site):
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), metavar="FILE")
    parser.add_argument("--only", nargs="+", default=[], metavar="PART", help="such as prefill")
    parser.add_argument("--rehearse", action="store_true", help="run a little on the emulator")
    args = parser.parse_args()
    gpu_wheels.unpack(site)
    missing = gpu_wheels.missing(site)
    by_name = {part.name: part for part in parts(args.rehearse, missing, args.report)}
    if unknown := [name for name in args.only if name not in by_name]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(by_name)}")
    try:
        args.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report ({error}); name another file with --report")
    chosen = [
        part for name, part in by_name.items() if name in ("machine", *(args.only or by_name))
    ]
    environment = environment_with(site)
    if not args.rehearse:
        return check(chosen, environment, args.report, "GPU check")
    # The limits are for a GPU machine. The emulator may have a slow core, and share it.
    patient = [replace(part, limit_s=BUDGET_S) for part in chosen]
    title = "Rehearsal on the emulator: the times mean nothing"
    return check(patient, environment, args.report, title, budget_s=len(chosen) * BUDGET_S)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kvplane-") as folder:
        sys.exit(main(Path(folder)))
