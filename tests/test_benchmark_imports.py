"""Benchmarks take too long to run here, but what they import from kvplane must be there."""

import ast
import pkgutil
import runpy
from pathlib import Path


def test_every_name_that_a_benchmark_imports_exists():
    names = {
        f"{node.module}.{alias.name}"
        for path in (Path(__file__).parents[1] / "benchmarks").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "kvplane"
        for alias in node.names
    }
    assert len([pkgutil.resolve_name(name) for name in sorted(names)]) > 20


def test_the_overhead_probe_finds_all_that_it_meters():
    """A `sitecustomize` that fails is passed over, so the benchmark would count too little."""
    meters = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/overhead_probe/meters.py"))
    for _, owner, name, _ in meters["CALLS"]:
        assert callable(getattr(pkgutil.resolve_name(owner), name))


def test_rows_of_separate_runs_are_merged_unless_the_machine_differs():
    tables = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/tables.py"))

    def section(machine, *rows):
        return f"{tables['table'](['File', 'Speed'], [row.split() for row in rows])}\n\n{machine}"

    merged = tables["merged"]
    old = section("On A.", "q8 1", "q4 2") + "\n"
    assert merged(old, section("On A.", "q8 3", "q6 4")) == section("On A.", "q8 3", "q4 2", "q6 4")
    assert merged(old, section("On B.", "q8 3")) == section("On B.", "q8 3")
    assert merged("", section("On A.", "q8 3")) == section("On A.", "q8 3")
