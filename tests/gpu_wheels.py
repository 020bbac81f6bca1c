"""`make gpu-wheels`: what `make gpu-check` needs on a GPU machine with no network.

Such a machine has BASE and its dependencies. All else that a node imports travels as wheels.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

REPOSITORY = Path(__file__).resolve().parents[1]
PYPROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
WHEELS = REPOSITORY / "gpu-wheels"
MOST_MIB = 50

BASE = ("torch", "cupy-cuda13x", "numpy", "transformers", "pytest")
WITH_TORCH_FOR_CUDA = ("cuda-bindings", "nvidia-cuda-nvrtc")

GLIBC_MINORS = range(17, 36)
"""Up to the 2.35 of Ubuntu 22.04. pip takes each as an exact name, not as a bound."""


def with_dependencies(requirements):
    """The names of these installed packages, and of all that they need."""
    found = set()
    waiting = [Requirement(str(requirement)) for requirement in requirements]
    while waiting:
        package = waiting.pop()
        name = canonicalize_name(package.name)
        for extra in {"", *package.extras}:
            if (name, extra) not in found:
                found.add((name, extra))
                needed = map(Requirement, metadata.requires(name) or [])
                waiting += [
                    r for r in needed if not r.marker or r.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in found}


def node_requirements():
    extras = PROJECT["optional-dependencies"]
    listed = map(Requirement, PROJECT["dependencies"] + extras["router"] + extras["node"])
    return [requirement for requirement in listed if requirement.name != PROJECT["name"]]


def carried():
    """What to download. The machine keeps its own of the rest, which its transformers pins."""
    there = with_dependencies([*BASE, *WITH_TORCH_FOR_CUDA])
    return [r for r in node_requirements() if canonicalize_name(r.name) not in there]


def unpack(site, wheels=WHEELS):
    """Make `site` a folder to import from, with the wheels for this Python if there are any."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    for path in (wheels / f"{python}-{platform.machine()}").glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site)
    # A node asks for its own version, which a bare checkout has not recorded.
    record = site / f"kvplane-{PROJECT['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: kvplane\nVersion: {PROJECT['version']}\n")


def missing(site):
    """The packages of a node that are neither in `site` nor installed."""
    path = [str(site), *sys.path]
    names = [requirement.name for requirement in node_requirements()]
    return [name for name in names if not any(metadata.distributions(name=name, path=path))]


def download(folder, python, machine):
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python}", f"--dest={folder}"]
    command += [f"--platform={name}_{machine}" for name in platforms]
    command += [f"--constraint={REPOSITORY / 'constraints.txt'}", *map(str, carried())]
    if subprocess.run(command).returncode:
        sys.exit(f"pip cannot collect wheels for Python {python} on {machine}, as it says above.")


def drop_base(folder):
    """gguf brings numpy along, which would hide the one that the machine's torch was built for."""
    for path in Path(folder).glob("*.whl"):
        if parse_wheel_filename(path.name)[0] in BASE:
            path.unlink()


def main():
    parser = argparse.ArgumentParser(prog="make gpu-wheels ARGS=", description=__doc__)
    parser.add_argument("--python", default="3.12", choices=["3.11", "3.12", "3.13", "3.14"])
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    args = parser.parse_args()
    folder = WHEELS / f"{args.python}-{args.machine}"
    with tempfile.TemporaryDirectory(prefix="kvplane-") as fresh:
        download(fresh, args.python, args.machine)
        drop_base(fresh)
        shutil.rmtree(folder, ignore_errors=True)  # or two versions of a package would be mixed
        shutil.copytree(fresh, folder)
    folder.chmod(0o755)  # a temporary folder is its owner's alone
    sizes = [path.stat().st_size / 2**20 for path in folder.iterdir()]
    print(f"{folder} has {len(sizes)} wheels, of {sum(sizes):.1f} MiB in all.")
    if sum(sizes) > MOST_MIB:
        sys.exit(f"That is over {MOST_MIB} MiB. See which dependency has grown.")


if __name__ == "__main__":
    main()
