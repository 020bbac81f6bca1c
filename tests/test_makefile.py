"""What `make run` and `make install` ask of pip, in either order."""

import os
import re
import shutil
import subprocess

import pytest

from support import needs


@pytest.fixture
def make(tmp_path):
    """Makes a target with programs that do nothing, and gives the extras that it installed."""
    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(needs.REPOSITORY / name, tmp_path)
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)

    def program(name, status=0):
        (programs / name).write_text(f"#!/bin/sh\nexit {status}\n")
        (programs / name).chmod(0o755)

    def run(target, gpu=False):
        program("nvidia-smi", 0 if gpu else 6)
        environment = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        command = [needs.program("make"), target]
        said = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        return re.findall(r'--editable "\.\[(.*)\]"', said)

    program("pip")
    program("kvplane")
    return run


def test_run_installs_cuda_only_for_a_gpu_and_install_adds_the_rest(make):
    assert make("run") == ["node"]
    assert make("run") == []
    assert make("run", gpu=True) == ["cuda"]
    assert make("install") == ["dev"]


@pytest.mark.parametrize("gpu", [False, True])
def test_after_install_run_needs_nothing(make, gpu):
    assert make("install", gpu) == ["dev"]
    assert make("run", gpu) == []
