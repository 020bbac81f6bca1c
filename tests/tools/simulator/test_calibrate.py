import json
from types import SimpleNamespace

import pytest

from kvplane.app.cli import main
from kvplane.contract.cost import Work
from kvplane.tools.simulator.cost_file import read_cost_file
from kvplane.tools.simulator.step_timing import (
    decode_sample,
    fit_mean_cost,
    outside_steps_ns,
    prefill_sample,
)

MS = 1_000_000


def stream(prompt_tokens, sent_ms, *token_ms):
    times_ns = [round(ms * MS) for ms in token_ms]
    return SimpleNamespace(
        prompt_tokens=prompt_tokens, sent_ns=sent_ms * MS, token_times_ns=times_ns
    )


FIRST = stream(100, 0, 50, 60, 70, 150, 162, 174, 186)
SECOND = stream(200, 65, 150.2, 162.2, 174.2, 186.2)


def test_a_lone_prefill_is_timed_from_its_request():
    assert prefill_sample([], FIRST) == (Work(100, 1, 0, 5050), 50 * MS)


def test_time_outside_steps_is_told_from_a_prompt_of_one_token_and_is_no_part_of_a_prefill():
    assert outside_steps_ns(stream(1, 100, 114, 123, 134)) == 4 * MS
    assert prefill_sample([], FIRST, request_ns=4 * MS) == (Work(100, 1, 0, 5050), 46 * MS)


@pytest.mark.parametrize(("slow_ms", "mean_ms"), [(18, 12), (10_000, 12.5)])
def test_slow_steps_count_in_the_cost_but_an_accident_only_as_a_double_step(slow_ms, mean_ms):
    work = Work(1, 1, 0, 0)
    cost = fit_mean_cost([(work, ms * MS) for ms in (10, 10, 10, slow_ms)])
    assert cost.step_ns(work) == pytest.approx(mean_ms * MS, rel=0.001)


def test_a_prefill_beside_decodes_is_the_gap_that_it_makes_in_their_tokens():
    assert prefill_sample([FIRST], SECOND) == (Work(201, 2, 103, 20_100), 80 * MS)


def test_decodes_are_timed_by_their_mean_gap():
    assert decode_sample([FIRST, SECOND], first=3) == (Work(2, 2, 105 + 202, 0), 12 * MS)


def test_calibrate_writes_what_simulate_reads(tiny_model, tmp_path, capsys):
    output = tmp_path / "cost.json"
    assert main.run(["calibrate", str(tiny_model), "--duration=1", f"--output={output}"]) == 0
    assert "at the median" in capsys.readouterr().out
    file = read_cost_file(output)
    assert file.pool_tokens >= file.max_model_len == 32768
    assert file.cost.step_ns(Work(256, 1, 0, 32_896)) > 0


def test_a_mistake_comes_back_in_the_words_of_serve(tmp_path, capsys):
    assert main.run(["calibrate", str(tmp_path), f"--output={tmp_path}/cost.json"]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.count("kvplane: ") == 1
    assert "config.json" in message
    assert not (tmp_path / "cost.json").exists()


@pytest.mark.system
def test_a_drafter_is_timed_apart_from_its_model(tiny_model, tmp_path, capsys):
    output = tmp_path / "cost.json"
    drafter = "--speculative-config", json.dumps({"model": str(tiny_model)})
    command = ["calibrate", str(tiny_model), "--duration=1", f"--output={output}", *drafter]
    assert main.run(command) == 0
    assert "Drafting takes" in capsys.readouterr().out
    cost = read_cost_file(output).cost
    assert cost.drafter_ps(Work(0, 0, 0, 0, draft_passes=2, draft_tokens=2)) > 0
    assert cost.encode_ps == 0
