"""The logic of `make gpu-check`, and that it needs no more than `make gpu-wheels` collects."""

import os
import platform
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib import metadata

import pytest
from packaging.utils import canonicalize_name

import gpu_check
import gpu_wheels
from gpu_check import Part
from kvplane.common.errors import UserError
from kvplane.kernels.cuda.attention import ATTENTION_KERNELS
from kvplane.kernels.cuda.elementwise import ELEMENTWISE_KERNELS
from kvplane.kernels.cuda.experts import ROUTER_KERNELS
from kvplane.kernels.cuda.launch import KERNELS
from kvplane.kernels.cuda.recurrence import RECURRENT_KERNELS
from kvplane.kernels.cuda.stacks import EXPERT_KERNELS
from kvplane.kernels.cuda.tiling import FP8_KERNELS, TILE_KERNELS
from kvplane.tools.simulator.cost_file import read_cost_file
from support import needs


def python(name, code, limit_s=60):
    return Part(name, limit_s, (sys.executable, "-c", code))


@pytest.fixture
def check(tmp_path):
    """Runs parts, and gives the exit status and the report."""

    def run(*parts, **options):
        path = tmp_path / "report.md"
        environment = gpu_check.environment_with(tmp_path)
        return gpu_check.check(parts, environment, path, "Title", **options), path.read_text()

    return run


def test_it_goes_on_after_any_failure_and_writes_one_report(check, tmp_path):
    works = python("works", "print('2 + 2 =', 2 + 2)")
    status, report = check(
        python("fails", "raise ValueError('wrong logits')"),
        python("crashes", "import os; os.kill(os.getpid(), 9)"),
        python("hangs", "import time; time.sleep(600)", limit_s=0.2),
        Part("absent", 60, (str(tmp_path / "absent"),)),
        works,
    )
    assert status == 1
    for expected in (
        "| fails | FAILED with status 1 |",
        "ValueError: wrong logits",
        "| crashes | FAILED with status -9 |",
        "| hangs | TIMED OUT",
        "| absent | FAILED to start",
        "| works | passed |",
        "2 + 2 = 4",
    ):
        assert expected in report
    assert check(works)[0] == 0


def test_a_part_that_cannot_run_has_failed(check, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    parts = {part.name: part for part in gpu_check.parts(False, ["msgspec"], tmp_path)}
    status, report = check(parts["node"], parts["memcheck"])
    assert status == 1
    assert "| node | FAILED: needs msgspec; bring what `make gpu-wheels` collects |" in report
    assert "| memcheck | FAILED: needs compute-sanitizer" in report


def test_a_part_whose_tests_all_skip_has_failed(check, tmp_path):
    tests = tmp_path / "test_nothing.py"
    tests.write_text("import pytest\ndef test_it(): pytest.skip('needs a GPU')")
    command = sys.executable, "-m", "pytest", "-q", f"--rootdir={tmp_path}", str(tests)
    status, report = check(Part("tests", 60, command, runs_tests=True))
    assert status == 1
    assert "| tests | FAILED: every test skipped |" in report


def test_the_first_traceback_outlasts_any_number_of_echoes(check):
    code = """
import traceback
print("a figure", "\\nchatter" * 500)
for fault in ["an illegal access", *["an echo"] * 500, "the last echo"]:
    try:
        raise RuntimeError(fault)
    except RuntimeError:
        traceback.print_exc()
"""
    _, report = check(python("noisy", code))
    assert re.search("(?s)a figure.*RuntimeError: an illegal access.*the last echo", report)
    assert report.count("\n") < 320


def test_the_whole_run_keeps_to_its_time(check):
    slow = python("slow", "import time; time.sleep(600)")
    status, report = check(slow, python("late", ""), budget_s=0.3)
    assert status == 1
    assert re.search(r"slow \| TIMED OUT.*\n\| late \| NOT RUN", report)


def test_a_part_in_the_background_runs_beside_the_next_and_counts(check, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reads = python("reads", f"raise SystemExit(open('{tmp_path}/pipe').read())")
    writes = python("writes", f"print('a race', file=open('{tmp_path}/pipe', 'w'), flush=True)")
    status, report = check(replace(reads, in_background=True), writes)
    assert status == 1
    assert re.search(r"(?s)writes \| passed.*reads \| FAILED with status 1.*a race", report)


def test_the_sanitizers_watch_every_kernel():
    of_layers = ATTENTION_KERNELS | RECURRENT_KERNELS | ELEMENTWISE_KERNELS
    of_layers |= ROUTER_KERNELS | EXPERT_KERNELS
    assert sorted(gpu_check.our_kernels()) == sorted(
        KERNELS | of_layers | TILE_KERNELS | FP8_KERNELS
    )


def test_the_wheels_for_this_python_come_before_what_is_installed(check, tmp_path):
    wheels = tmp_path / "wheels"
    ours = f"{sys.version_info.major}.{sys.version_info.minor}-{platform.machine()}"
    for folder, module in (ours, "msgspec"), ("3.0-x86_64", "yaml"):
        (wheels / folder).mkdir(parents=True)
        with zipfile.ZipFile(wheels / folder / "any.whl", "w") as wheel:
            wheel.writestr(f"{module}.py", f"print('{module} from a wheel')")
    gpu_wheels.unpack(tmp_path, wheels)
    status, report = check(python("imports", "import msgspec, yaml"))
    assert status == 0
    assert "msgspec from a wheel" in report
    assert "yaml from a wheel" not in report


@needs.CUDA_EXTRA
def test_the_wheels_leave_the_machine_its_own_model_libraries(tmp_path):
    for name in gpu_wheels.with_dependencies(gpu_wheels.carried()):
        (tmp_path / f"{name.replace('-', '_')}-1-py3-none-any.whl").touch()
    gpu_wheels.drop_base(tmp_path)
    carried = {canonicalize_name(path.name.split("-")[0]) for path in tmp_path.iterdir()}
    assert {"msgspec", "grpcio", "protobuf"} <= carried
    assert not carried & {*gpu_wheels.BASE, "huggingface-hub", "tokenizers", "safetensors"}


def command(tmp_path, *arguments, **environment):
    report = tmp_path / "report.md"
    ran = subprocess.run(
        [sys.executable, gpu_check.__file__, "--report", report, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return ran.returncode, ran.stderr + (report.read_text() if report.exists() else "")


def test_an_unknown_part_is_named(tmp_path):
    status, said = command(tmp_path, "--only", "speed")
    assert status == 2
    assert "no part speed; choose from machine, " in said


@pytest.mark.system
def test_without_a_gpu_nothing_seems_to_pass(tmp_path):
    status, said = command(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 1
    assert gpu_check.NO_GPU in said
    assert "passed" not in said


@pytest.mark.system
def test_a_rehearsal_passes_with_every_other_package_blocked(tmp_path):
    there = [*gpu_wheels.BASE, *gpu_wheels.WITH_TORCH_FOR_CUDA, *gpu_wheels.carried()]
    allowed = gpu_wheels.with_dependencies(there) | {"kvplane"}
    blocked = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners))
    ]
    assert {"hypothesis", "scipy", "openai"} <= set(blocked)
    hook = f"import sys\nsys.modules.update(dict.fromkeys({blocked}))"
    (tmp_path / "sitecustomize.py").write_text(hook)
    status, said = command(tmp_path, "--rehearse", PYTHONPATH=str(tmp_path))
    assert status == 0, said
    assert said.count("| passed |") == len(gpu_check.parts(True, [], tmp_path))
    assert all(target in said for target in ("90%", "300 TFLOP/s", "1.3 times", "75%", "0.6 ms"))
    assert re.search(r"Running .* cuda kernels \(emulated\)", said)
    context = re.search(r"kvplane serve, batch 3, context (\d+)", said)[1]
    assert int(context) >= 8 + 2  # each client has got tokens beyond its prompt
    assert read_cost_file(tmp_path / "report-cost.json").pool_tokens == 64 * 16


@pytest.mark.system
def test_the_server_part_never_times_the_reference_kernels(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(gpu_check.REPOSITORY / "benchmarks")
    import gpu_server

    path = gpu_check.environment_with(tmp_path)["PYTHONPATH"]
    monkeypatch.setenv("PYTHONPATH", f"{gpu_server.EMULATED_NODE}{os.pathsep}{path}")
    bench = gpu_server.open_bench(rehearse=True)
    load = replace(gpu_server.REHEARSAL, flags=("--dtype=float32",))
    with pytest.raises(UserError, match=r"do not compute in float32.*choose --kernels reference"):
        gpu_server.measure(bench, load, tmp_path, tmp_path / "cost.json", tmp_path / "log")
