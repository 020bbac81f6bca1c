import json
import re

import pytest

from kvplane.app.cli import main
from support import needs

EXAMPLE = needs.REPOSITORY / "examples/eviction.json"


@pytest.fixture
def run(tmp_path, capsys):
    def run_scenario(content):
        path = tmp_path / "scenario.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main.run(["scenario", str(path), "--json"]), "".join(capsys.readouterr())

    return run_scenario


def test_the_example_runs_as_the_manual_shows(capsys):
    manual = (needs.REPOSITORY / "docs/scheduling.md").read_text()
    [shown] = re.findall(r"\$ kvplane scenario examples/eviction.json\n(.+?)```", manual, re.DOTALL)
    assert main.run(["scenario", str(EXAMPLE)]) == 0
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize(("windows", "end"), [([4, 0], "length"), ([0, 0], "refused")])
def test_a_request_that_fits_only_thanks_to_its_window_runs(run, windows, end):
    settings = {"block_size": 4, "kv_blocks": 13, "max_num_seqs": 1, "max_num_batched_tokens": 4}
    requests = [
        {"id": "fits", "prompt_tokens": 38, "max_tokens": 2},  # 10 blocks, and 3 for the window
        {"id": "never", "prompt_tokens": 39, "max_tokens": 2},
    ]
    _, output = run(
        json.dumps({"settings": settings | {"layer_windows": windows}, "requests": requests})
    )
    ends = [json.loads(line)["ended"].items() for line in output.splitlines()]
    assert dict(pair for step in ends for pair in step) == {"fits": end, "never": "refused"}


def test_idle_steps_count_and_ends_without_a_verdict_get_a_line(run):
    requests = [
        {"id": "A", "step": 5, "prompt_tokens": 2, "max_tokens": 2, "stops_after": 2},
        {"id": "B", "step": 9, "prompt_tokens": 2, "max_tokens": 1, "abort_step": 9},
        {"id": "C", "step": 9, "prompt_tokens": 16, "max_tokens": 1, "abort_step": 12},
    ]
    _, output = run(json.dumps(json.loads(EXAMPLE.read_text()) | {"requests": requests}))
    lines = [json.loads(line) for line in output.splitlines()]
    assert [(line["step"], line["granted"], line["ended"]) for line in lines] == [
        (5, {"A": 2}, {}),
        (6, {"A": 1}, {"A": "stop"}),
        (9, {}, {"B": "aborted", "C": "refused"}),
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("kv_blocks", "KV-Blocks").replace('": "priority', '": "Priority'),
        lambda text: text.replace('"block_size": 4', '"block_size": "4"'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_result(run, save):
    text = EXAMPLE.read_text()
    assert save(text) != text
    status, output = run(save(text))
    assert (status, len(output.splitlines())) == (0, 6)
    assert output == run(text)[1]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"kv_blocks"', '"kv_block"', "no setting 'kv_block'. Did you mean 'kv_blocks'?"),
        ('"block_size": 4', '"block_size": 0', "block_size is 0. Expected `int` >= 1"),
        ('"block_size": 4', '"block_size": 4, "block_size": 8', "stands twice"),
        ('"block_size": 4,', "", "missing required field `block_size`"),
        ('"block_size": 4,', '"block_size": 4', "line 6"),
        ('": "priority', '": "lifo', "Choose from priority, fcfs"),
        ('"step": 3', '"step": 3, "images": [{"start": 5, "tokens": 9}]', "image 1: it must lie"),
        ('"urgent"', '"background"', "2 requests have the id"),
        ('"step": 3', '"step": 3, "abort_step": 2', "request 2: it is aborted at step 2, before"),
    ],
)
def test_a_mistake_in_the_file_is_named(run, old, new, complaint):
    status, message = run(EXAMPLE.read_text().replace(old, new))
    assert status == 2
    assert complaint in message
