"""Small cases of benchmarks/draft_lengths.py: the engine measures, and the policy chooses."""

from importlib import import_module

import pytest

from kvplane.controlplane.policy import decide
from support import needs


@pytest.mark.parametrize(
    ("drafter", "acceptance", "clients", "best_length"),
    [("ngram", 0.85, 2, 5), ("draft_model", 0.6, 2, 2), ("draft_model", 0.3, 12, 0)],
)
def test_the_chosen_lengths_keep_up_with_the_best_fixed_one(
    monkeypatch, drafter, acceptance, clients, best_length
):
    monkeypatch.syspath_prepend(needs.REPOSITORY / "benchmarks")
    benchmark = import_module("draft_lengths")
    case = benchmark.Case("cpu", drafter, (acceptance,), clients, requests=4)
    length, best = benchmark.best_fixed(case, start=best_length)
    assert length == pytest.approx(best_length, abs=1)
    assert benchmark.throughput(case, decide) >= benchmark.TARGET * best
