"""Print constraints that hold each of kvplane's dependencies at its declared lower bound."""

import sys
import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
for requirement in map(Requirement, chain(project["dependencies"], *extras)):
    if requirement.name == project["name"]:
        continue
    bounds = [each.version for each in requirement.specifier if each.operator == ">="]
    if not bounds:
        sys.exit(f"{requirement} has no lower bound. Give it one in pyproject.toml, with >=.")
    print(f"{requirement.name}=={bounds[0]}")
